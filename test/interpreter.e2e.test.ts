import { mkdtempDisposable, readFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { type Execution, NotFoundError, type RunCodeOpts, Sandbox, TimeoutError } from "@e2b/code-interpreter";
import { afterAll, beforeAll, expect, test } from "vitest";
import { serverWith } from "./support/built-ins.ts";
import { eventually, forkOf, sh } from "./support/guests.ts";
import { python } from "./support/python.ts";
import { output } from "./support/run.ts";
import type { TestServer } from "./support/server.ts";

const PNG_SIGNATURE = "89504e470d0a1a0a";
const BASH = { language: "bash" } as const;

let server: TestServer;
let sandbox: Sandbox;

beforeAll(async () => {
  server = await serverWith("code-interpreter-v1");
  sandbox = await Sandbox.create({ ...server.sdk, envs: { PLACE: "sandbox" }, timeoutMs: 3600_000 });
}, 900_000);
afterAll(() => server?.[Symbol.asyncDispose]());

type Options = Parameters<Sandbox["runCode"]>[1] & RunCodeOpts;
const run = (code: string, options: Options = {}, on = sandbox): Promise<Execution> =>
  on.runCode(code, { timeoutMs: 0, ...options });
const printed = async (...args: Parameters<typeof run>): Promise<string> => (await run(...args)).logs.stdout.join("");

test("the kernel is warm, and its namespace is empty", async () => {
  const first = await run("import sys; {'pandas', 'matplotlib.pyplot'} <= set(sys.modules), 'pd' in dir()");
  expect([first.text, first.executionCount]).toEqual(["(True, False)", 1]);
});

test("Python and bash keep their state", async () => {
  await run("x = 41");
  expect((await run("x + 1")).text).toBe("42");
  await run("cd /tmp; declare word='b c'\nsecond() { echo \"$word\" 'é\\!'; }", BASH);
  expect(await printed("second; pwd", BASH)).toBe("b c é\\!\n/tmp\n");
});

test("output arrives while the code runs, from subprocesses too", async () => {
  const code = `import os, sys, time
print("first")
while not os.path.exists("/tmp/seen"): time.sleep(0.05)
!echo second
print("warning", file=sys.stderr)`;
  const { logs } = await run(code, { onStdout: () => sandbox.files.write("/tmp/seen", "") });
  expect(logs).toEqual({ stdout: ["first\n", "second\n"], stderr: ["warning\n"] });
});

test("an error has its name, value and traceback", async () => {
  const { error } = await run("def divide(n):\n    return 1 / n\ndivide(0)");
  expect(error).toMatchObject({ name: "ZeroDivisionError", value: "division by zero" });
  expect(error?.traceback).toMatch(/divide\(0\).*return 1 \/ n/s);
  expect((await run("def (")).error?.name).toBe("SyntaxError");
  expect((await run("(exit 3)", BASH)).error).toMatchObject({ name: "ExitStatus", value: "3" });
});

test("a table is a result with its columns", async () => {
  const code = "import pandas as pd; pd.DataFrame({'n': [1.5, None], 'day': pd.to_datetime(['2024-02-29', None])})";
  const [table] = (await run(code)).results;
  expect(table.data).toEqual({ n: [1.5, null], day: ["2024-02-29T00:00:00", null] });
  expect(table).toMatchObject({ isMainResult: true, html: expect.stringContaining("<table") });
});

test.for([
  ["python", "import os; print(os.environ['PLACE'], os.getenv('CALL', ''))"],
  ["bash", "sh -c 'echo \"$PLACE $CALL\"'"],
] as const)("%s sees the sandbox's variables, and a call's for that call", async ([language, code]) => {
  expect(await printed(code, { language, envs: { PLACE: "it's\n$(mine)", CALL: "1" } })).toBe("it's\n$(mine) 1\n");
  expect(await printed(code, { language })).toBe("sandbox \n");
});

test.for([
  ["python", "kept = 7", "print('started')\nwhile True: pass", "print(kept)"],
  ["bash", "kept=7", "spin() { while :; do sleep 600; done; }; echo started; spin; kept=0", "echo $kept"],
] as const)("a timeout interrupts %s, and its variables stay", async ([language, before, endless, after]) => {
  await run(before, { language });
  await expect(run(endless, { language, timeoutMs: 500 })).rejects.toThrow(TimeoutError);
  expect(await printed(after, { language })).toBe("7\n");
});

test("contexts are apart, run side by side, and can be restarted and removed", async () => {
  const context = await sandbox.createCodeContext({ cwd: "/var" });
  expect(await sandbox.listCodeContexts()).toContainEqual({ id: context.id, language: "python", cwd: "/var" });
  expect((await run("import os; own = 1; os.getcwd(), 'x' in dir()", { context })).text).toBe("('/var', False)");

  const started = Promise.withResolvers();
  const blocked = run("print(); import time; time.sleep(600)", { context, onStdout: started.resolve });
  await started.promise;
  expect((await run("x")).text).toBe("41");
  await sandbox.restartCodeContext(context);
  expect((await blocked).error?.value).toBe("The context was restarted.");
  expect((await run("own", { context })).error?.name).toBe("NameError");

  await sandbox.removeCodeContext(context);
  await expect(run("1", { context })).rejects.toThrow(NotFoundError);
});

test("concurrent calls to one context take turns, and each gets its own output", async () => {
  const numbers = [...Array(8).keys()];
  const code = (number: number): string => `import time; mine = ${number}; time.sleep(0.02); print(mine)`;
  expect(await Promise.all(numbers.map((number) => printed(code(number))))).toEqual(numbers.map((n) => `${n}\n`));
});

test("a kernel that dies says so, and the context goes on with a new one", async () => {
  const context = await sandbox.createCodeContext();
  const { error } = await run("import ctypes; ctypes.string_at(0)", { context });
  expect(error).toMatchObject({ name: "DeadKernelError", value: expect.stringContaining("Segmentation fault") });

  const pid = (await run("import os; os.getpid()", { context })).text;
  await sh(sandbox, `sudo kill -9 ${pid}; while [ -e /proc/${pid} ]; do sleep 0.05; done`);
  const next = await run("1 + 1", { context });
  expect([next.text, next.logs.stderr]).toEqual(["2", [expect.stringContaining("Its variables are gone")]]);
  await sandbox.removeCodeContext(context);
});

test("a flood of output waits for its reader, and takes no memory", async () => {
  const peakKiB = async (): Promise<number> =>
    Number(await sh(sandbox, "awk '/VmHWM/ { print $2 }' /proc/$(pgrep -f 'interpreter/[s]erver.py')/status"));
  const before = await peakKiB();
  const leave = new AbortController();
  const response = await fetch(`${server.url}/execute`, {
    method: "POST",
    headers: { "e2b-sandbox-id": sandbox.sandboxId, "e2b-sandbox-port": "49999" },
    body: JSON.stringify({ code: "(echo $BASHPID >/tmp/flooder; exec yes)", ...BASH }),
    signal: leave.signal,
  });
  expect(response.status).toBe(200);
  await eventually(async () => {
    const written = "grep wchar /proc/$(cat /tmp/flooder)/io";
    const [earlier, later] = (await sh(sandbox, `sudo sh -c '${written}; sleep 0.5; ${written}'`)).split("\n");
    expect(Number(earlier.split(" ")[1])).toBeGreaterThan(500_000);
    expect(later).toBe(earlier);
  });
  expect((await peakKiB()) - before).toBeLessThan(8192);
  leave.abort();
  expect(await printed("echo calm", BASH)).toBe("calm\n");
});

test("what cannot be run is refused, with the reason", async () => {
  await expect(run("1", { language: "r" })).rejects.toThrow("This template runs python and bash, not 'r'.");
  await expect(run("1", { envs: { "A=B": "" } })).rejects.toThrow("'A=B' cannot name an environment variable.");
  await expect(sandbox.createCodeContext({ cwd: "/nowhere" })).rejects.toThrow("cwd '/nowhere' is not a directory.");
});

test("variables survive a pause and a fork, and only a chosen seed is shared", async () => {
  await run("import os, random, numpy as np; x = 41; np.random.seed(1)");
  await run("kept=7; : $RANDOM", BASH);
  await sandbox.pause();
  await sandbox.connect({ timeoutMs: 3600_000 });
  const [child] = (await forkOf(sandbox, 1)) as Sandbox[];
  const seen: string[][] = [];
  for (const each of [sandbox, child]) {
    const fromPython = await printed(
      "print(x, os.getenv('E2B_SANDBOX_ID'), np.random.rand(), random.random())",
      {},
      each,
    );
    const fromBash = await printed("echo $kept $RANDOM-$RANDOM-$RANDOM", BASH, each);
    const [x, id, chosen, free, kept, shell] = `${fromPython}${fromBash}`.split(/\s/);
    expect([x, id, chosen, kept]).toEqual(["41", each.sandboxId, "0.417022004702574", "7"]);
    seen.push([free, shell]);
  }
  expect(new Set(seen.flat()).size).toBe(4);
  await child.kill();
});

test("new sandboxes share no random numbers", async () => {
  const numbers: string[] = [];
  for (const _ of [1, 2]) {
    const fresh = await Sandbox.create(server.sdk);
    const code = "import random, numpy; print(random.random(), numpy.random.rand())";
    numbers.push(...(await printed(code, {}, fresh)).trim().split(" "));
    await fresh.kill();
  }
  expect(new Set(numbers).size).toBe(4);
});

test("Python's SDK works", async () => {
  const seen = await python([join(import.meta.dirname, "support/interpreter.py")], { env: server.env });
  expect(JSON.parse(seen)).toEqual({
    table: [{ a: [1.5, null] }, ["data", "html", "text"]],
    lines: ["sandbox call\n"],
    "after timeout": "42",
    bash: ["/tmp\n"],
    restarted: [["unset\n"], "3"],
    contexts: ["python"],
  });
});

test("the data analysis example returns a plot", async () => {
  await using directory = await mkdtempDisposable(join(tmpdir(), "varve-plot-"));
  const [example, plot] = [join(import.meta.dirname, "../examples/data-analysis.ts"), join(directory.path, "plot.png")];
  const [totals] = (await output(process.execPath, [example, plot], { env: server.env })).split("\n");
  expect(JSON.parse(totals)).toEqual({ region: ["north", "south"], units: [41, 37] });
  const png = await readFile(plot);
  expect(png.toString("hex", 0, 8)).toBe(PNG_SIGNATURE);
  expect(png.readUInt32BE(16)).toBeGreaterThan(400);
});
