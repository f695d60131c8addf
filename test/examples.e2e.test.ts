// The data analysis needs the interpreter's template, and runs in interpreter.e2e.test.ts.
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { Sandbox } from "e2b";
import { afterAll, beforeAll, expect, test } from "vitest";
import { ensureBaseImage } from "../packages/runtime/src/host/base-image.ts";
import { defaultCacheDirectory } from "../packages/runtime/src/host/cache.ts";
import { sh } from "./support/guests.ts";
import { processesOf } from "./support/leftovers.ts";
import { output } from "./support/run.ts";
import { TestServer } from "./support/server.ts";

let server: TestServer;

beforeAll(async () => {
  server = await TestServer.start();
});
afterAll(() => server?.[Symbol.asyncDispose]());

const runExample = (name: string, env = {}): Promise<string> =>
  output(process.execPath, [join(import.meta.dirname, "../examples", name)], { env: { ...server.env, ...env } });

test("the coding agent runs a model's commands until the test passes", async () => {
  const script = ["cat missing.py", "```bash\nsed -i 's/values\\[/sorted(values)[/' stats.py\n```"];
  const heard: string[] = [];
  await using model = createServer(async (request, response) => {
    const { messages } = (await json(request)) as { messages: { content: string }[] };
    heard.push(messages.at(-1)?.content ?? "");
    response.end(JSON.stringify({ choices: [{ message: { content: script.shift() } }] }));
  }).listen(0, "127.0.0.1");
  await once(model, "listening");
  const MODEL_URL = `http://127.0.0.1:${(model.address() as AddressInfo).port}/v1`;

  expect(await runExample("coding-agent.ts", { MODEL_URL, MODEL_NAME: "scripted" })).toContain(
    "return sorted(values)[",
  );
  expect(heard).toEqual([expect.stringContaining("Fix stats.py"), expect.stringMatching(/^Exit code 1\ncat: missing/)]);
  expect(await server.get("/v2/sandboxes")).toEqual([]);
});

test("the rollouts keep the best of eight forks, and nothing else", async () => {
  const report = await runExample("rollouts.ts");
  const valuesOf = (label: string): string[] =>
    Array.from(report.matchAll(new RegExp(`^${label}: (.+)$`, "gm")), ([, value]) => value);
  const scores = valuesOf("rollout").map(Number);
  expect(new Set(scores).size).toBe(8);
  expect(Math.max(...scores)).toBeLessThan(Number(valuesOf("start")[0]));

  const [kept] = valuesOf("kept");
  expect(await server.get("/v2/sandboxes")).toMatchObject([{ sandboxID: kept, state: "paused" }]);
  expect(Number(await sh(await Sandbox.connect(kept, server.sdk), "python task.py score"))).toBe(Math.min(...scores));
});

// Last, as they stop the server.
test("the README's examples do what it says", async () => {
  const cwd = join(import.meta.dirname, "..");
  const blocks = Array.from(
    readFileSync(join(cwd, "README.md"), "utf8").matchAll(/^```\w+\n(.*?)^```/gms),
    ([, code]) => code,
  );
  const [scripts, serve, program, commands, ...others] = blocks;
  // These two ran already: the first to get here, and the second as this file's server.
  expect([scripts, serve, others]).toEqual([
    expect.stringMatching(/^npm run demo .*\nnpm test /),
    expect.stringMatching(/^sudo bin\/varve serve +#/),
    [],
  ]);
  await server.killAll();
  const env = { ...server.env, VARVE_DATA_DIR: server.directory };
  expect(await output(process.execPath, ["--input-type=module", "--eval", program], { cwd, env })).toBe("42");
  // Or the fork's short deadline would decide the count below.
  await server.killAll();

  // Tests reach no public registry, so another image with Python stands in.
  const image = await ensureBaseImage({ directory: defaultCacheDirectory(), report: () => {} });
  const script = commands.replace("python:3.13-slim", `oci:${image}`).replaceAll("sudo ", "");
  expect(await output("sh", ["-ec", script], { cwd, env })).toMatch(/^42\nStopped. Sandboxes paused: 1.$/m);
  expect(processesOf(server.directory)).toEqual([]);
});
