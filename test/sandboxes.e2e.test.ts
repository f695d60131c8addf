import { readFileSync } from "node:fs";
import { CommandExitError, Sandbox } from "e2b";
import { afterAll, afterEach, beforeAll, describe, expect, test } from "vitest";
import { eventually, sh } from "./support/guests.ts";
import { vmsOf } from "./support/leftovers.ts";
import { TestServer } from "./support/server.ts";

let server: TestServer;
beforeAll(async () => {
  server = await TestServer.start();
});
afterEach(() => server.killAll());
afterAll(() => server[Symbol.asyncDispose]());

const json = async (response: Response) => ({ status: response.status, body: await response.json() });

describe("with the SDK", () => {
  test("base has its tools, streams output and gives exit codes", async () => {
    const sandbox = await Sandbox.create({ ...server.sdk, envs: { GREETING: "a b" } });
    const tools =
      "python -c 'print(6*7)'; whoami; sudo -n whoami; pwd; echo $GREETING; which python3 git curl ps ip | wc -l";
    expect(await sh(sandbox, tools)).toBe("42\nuser\nroot\n/home/user\na b\n5");

    // The command cannot end until its first line has arrived.
    const onStdout = async (text: string) => void (text.includes("first") && (await sandbox.files.write("go", "")));
    const command = "echo first; until [ -e go ]; do sleep 0.05; done; echo oops >&2; exit 3";
    const failure = await sandbox.commands.run(command, { onStdout }).catch((error) => error);
    expect(failure).toBeInstanceOf(CommandExitError);
    expect(failure).toMatchObject({ exitCode: 3, stdout: "first\n", stderr: "oops\n" });
  });

  test("two sandboxes share one memory device, and not their files", async () => {
    const [a, b] = await Promise.all([Sandbox.create(server.sdk), Sandbox.create(server.sdk)]);
    await Promise.all([a.files.write("dir/a.txt", "from a"), b.files.write("dir/b.txt", "from b")]);
    expect((await a.files.list("dir")).map(({ name }) => name)).toEqual(["a.txt"]);
    expect((await b.files.list("dir")).map(({ name }) => name)).toEqual(["b.txt"]);
    expect(await b.files.read("dir/b.txt")).toBe("from b");

    const mappings = vmsOf(server.directory).map(({ pid }) => {
      const line = readFileSync(`/proc/${pid}/maps`, "utf8")
        .split("\n")
        .find((line) => line.includes(server.directory));
      return line?.split(/\s+/).slice(1).join(" ");
    });
    expect(mappings).toEqual([expect.stringMatching(/^rw-p /), mappings[0]]);
  });

  test("info, connect, timeout and kill", async () => {
    const sandbox = await Sandbox.create({ ...server.sdk, metadata: { task: "1" }, timeoutMs: 600_000 });
    const info = await sandbox.getInfo();
    expect(info).toMatchObject({ state: "running", name: "base", memoryMB: 1024, metadata: { task: "1" } });
    expect(info.endAt.getTime() - info.startedAt.getTime()).toBe(600_000);

    const again = await Sandbox.connect(sandbox.sandboxId, { ...server.sdk, timeoutMs: 1000 });
    expect((await again.getInfo()).endAt).toEqual(info.endAt);
    await again.setTimeout(100_000);
    expect((await again.getInfo()).endAt.getTime()).toBeLessThan(info.endAt.getTime());

    expect([await sandbox.kill(), await sandbox.kill(), await sandbox.isRunning()]).toEqual([true, false, false]);
    expect(vmsOf(server.directory)).toEqual([]);
  });

  test("a sandbox ends at its deadline", async () => {
    await Sandbox.create({ ...server.sdk, timeoutMs: 1000 });
    await eventually(() => expect(vmsOf(server.directory)).toEqual([]));
    expect(await Sandbox.list(server.sdk).nextItems()).toEqual([]);
  });

  test("lists are filtered and paged", async () => {
    const ids: string[] = [];
    for (const value of ["c&d=%41+", "other", "c&d=%41+"]) {
      ids.unshift((await Sandbox.create({ ...server.sdk, metadata: { "a b": value } })).sandboxId);
    }
    await Sandbox.pause(ids[0], server.sdk);
    const all = async (options: Parameters<typeof Sandbox.list>[0]) => {
      const pages = Sandbox.list({ ...server.sdk, ...options });
      const found: string[][] = [];
      while (pages.hasNext) found.push((await pages.nextItems()).map(({ sandboxId }) => sandboxId));
      return found;
    };
    expect(await all({ limit: 2 })).toEqual([[ids[0], ids[1]], [ids[2]]]);
    expect(await all({ query: { metadata: { "a b": "c&d=%41+" } } })).toEqual([[ids[0], ids[2]]]);
    expect(await all({ query: { state: ["paused"] } })).toEqual([[ids[0]]]);
    expect(await all({ query: { state: ["running"], metadata: { "a b": "other" } } })).toEqual([[ids[1]]]);
  });
});

test("the older routes", async () => {
  const created = await json(
    await server.request("POST", "/sandboxes", { templateID: "base", timeout: 600, secure: true }),
  );
  expect(created).toMatchObject({ status: 201, body: { envdVersion: "0.6.13", domain: server.sdk.domain } });
  const path = `/sandboxes/${created.body.sandboxID}`;
  const statusOf = async (method: string, suffix: string, body?: object) =>
    (await server.request(method, path + suffix, body)).status;

  expect((await json(await server.request("GET", "/sandboxes"))).body).toMatchObject([
    { sandboxID: created.body.sandboxID },
  ]);
  expect(await statusOf("POST", "/connect", { timeout: 60 })).toBe(200);
  expect(await statusOf("POST", "/refreshes", { duration: 30 })).toBe(204);
  expect(await statusOf("POST", "/resume", {})).toBe(409);
  expect([await statusOf("POST", "/pause"), await statusOf("POST", "/pause")]).toEqual([204, 409]);
  expect((await json(await server.request("GET", "/sandboxes"))).body).toEqual([]);
  expect(await json(await server.request("POST", `${path}/resume`, { timeout: 600 }))).toEqual(created);
  expect([await statusOf("DELETE", ""), await statusOf("DELETE", ""), await statusOf("GET", "")]).toEqual([
    204, 404, 404,
  ]);
});

test("the command starts, runs in, lists and removes sandboxes", async () => {
  const id = await server.varve("start", "--timeout", "10m", "-e", "A=b=c", "--metadata", "k=v w");
  const result = await server.cli(["exec", id.slice(0, 6), "sh", "-c", 'cat; echo "$A $0"; exit 4', "x y"], {
    input: "in\n",
  });
  expect(result).toEqual({ status: 4, stdout: "in\nb=c x y\n", stderr: "" });
  expect(JSON.parse(await server.varve("ls", "--metadata", "k=v w"))).toMatchObject([
    { sandboxID: id, state: "running" },
  ]);
  expect(await server.varve("ls", "--output", "table")).toMatch(new RegExp(`^ID .*\n${id}  base +running`));

  const removal = await server.cli(["rm", "zzz9", id]);
  expect(removal).toMatchObject({ status: 1, stderr: `varve: The sandbox "zzz9" was not found. See 'varve ls'.\n` });
  expect(vmsOf(server.directory)).toEqual([]);
});

describe("bad input", () => {
  test("an unknown template is named", async () => {
    await expect(Sandbox.create("nope", server.sdk)).rejects.toThrow(/"nope" was not found.*varve pull/);
    for (const name of ["../../etc", "a/b/c", "\u0000"]) {
      expect((await server.request("POST", "/v2/sandboxes", { templateID: name })).status).toBe(404);
    }
    expect(vmsOf(server.directory)).toEqual([]);
  });

  test("a wrong key is refused, and never logged", async () => {
    const apiKey = `e2b_${"0".repeat(40)}`;
    await expect(Sandbox.create({ ...server.sdk, apiKey })).rejects.toThrow(/key is wrong/);
    const { status, stderr } = await server.cli(["ls"], { env: { VARVE_API_KEY: apiKey } });
    expect([status, stderr]).toEqual([1, expect.stringMatching(/^varve: The API key is wrong\.[^\n]*\n$/)]);
    expect((await fetch(`${server.url}/varve/gc`, { method: "POST" })).status).toBe(401);
    expect((await fetch(`${server.url}/health`)).status).toBe(204);
    expect(server.log).not.toMatch(/e2b_/);
  });

  test.each([
    [{}, "templateID"],
    [{ templateID: "base", timeout: -1 }, "timeout"],
    [{ templateID: "base", timeout: 1e30 }, "timeout"],
    [{ templateID: "base", metadata: { a: 1 } }, "metadata.a"],
    [{ templateID: "base", envVars: { "A=B": "c" } }, "envVars"],
    [{ templateID: "base", mcp: {} }, "mcp"],
    [{ templateID: "base", network: { allowOut: ["example.test"] } }, "network.allowOut"],
    [{ templateID: "base", autoPauseMemory: false }, "autoPauseMemory"],
  ])("%j is refused by its field", async (body, field) => {
    const refusal = await json(await server.request("POST", "/v2/sandboxes", body));
    expect(refusal).toEqual({ status: 400, body: { code: 400, message: expect.stringContaining(field) } });
  });

  test("broken and oversized bodies are refused", async () => {
    const headers = { "x-api-key": server.apiKey, "content-type": "application/json" };
    const post = async (body: string) =>
      (await json(await fetch(`${server.url}/v2/sandboxes`, { method: "POST", headers, body }))).body.code;
    expect([await post("{"), await post("[]"), await post(" ".repeat(2 ** 20 + 1))]).toEqual([400, 400, 413]);
  });

  test("a VM that dies is reported, and leaves nothing", async () => {
    const sandbox = await Sandbox.create(server.sdk);
    await expect(sh(sandbox, "echo c | sudo tee /proc/sysrq-trigger")).rejects.toThrow();
    await eventually(async () => {
      const { status, body } = await json(await server.request("GET", `/sandboxes/${sandbox.sandboxId}`));
      expect([status, body.message]).toEqual([404, expect.stringMatching(/was not found.*Kernel panic/)]);
      expect(await server.footprint()).toEqual({ vms: 0, devices: 0, folders: 0 });
    });
    expect(server.log).toContain(`Sandbox ${sandbox.sandboxId} is lost`);
  });
});
