// E2B's other clients, as they are published.
import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, beforeAll, expect, test } from "vitest";
import { python } from "../../../../test/support/python.ts";
import { output, run } from "../../../../test/support/run.ts";
import { TestServer } from "../../../../test/support/server.ts";
import { Terminal } from "../../../../test/support/terminal.ts";

const E2B = join(import.meta.dirname, "../../../../node_modules/.bin/e2b");

const cleanup = new AsyncDisposableStack();
let server: TestServer;
beforeAll(async () => {
  server = cleanup.use(await TestServer.start());
});
afterAll(() => cleanup.disposeAsync());

test.each(["sync", "async"])("the Python SDK's %s client works", { timeout: 600_000 }, async (kind) => {
  expect(await python([join(import.meta.dirname, "sdk_check.py"), kind], { env: server.env })).toBe("passed");
});

test("E2B's command line works", { timeout: 600_000 }, async () => {
  await using home = await mkdtempDisposable(join(tmpdir(), "varve-e2b-cli-"));
  const env = { ...server.env, HOME: home.path, NO_UPDATE_NOTIFIER: "1", NO_COLOR: "1" };
  const e2b = (...args: string[]): Promise<string> => output(E2B, ["sandbox", ...args], { env });
  const [id = ""] = /\b[a-z0-9]{20}\b/.exec(await e2b("create", "--detach", "--timeout", "600")) ?? [];
  const command = ["sandbox", "exec", "-e", "A=b", id, "sh", "-c", "cat; echo $A >&2; exit 3"];
  expect(await run(E2B, command, { env, input: "in" })).toEqual({
    status: 3,
    stdout: "in",
    stderr: "b\nexit status 3\n",
  });
  expect(await e2b("logs", id)).toContain("exit status 3");
  expect(await e2b("metrics", id)).toMatch(/CPU: .*Memory: .*Disk: /);
  expect(await e2b("snapshot", "create", id)).toMatch(/snapshot/i);
  await e2b("pause", id);
  expect(JSON.parse(await e2b("list", "--state", "paused", "--format", "json"))).toMatchObject([{ sandboxId: id }]);

  await using terminal = await Terminal.open(env);
  await terminal.type(`'${E2B}' sandbox connect ${id}; echo "left with $?"`);
  await terminal.sees(/user@\w+:~\$/);
  await terminal.type("stty size; exit");
  await terminal.sees(/50 150.*left with 0/s);
  await e2b("kill", id);
  expect((await server.request("GET", `/sandboxes/${id}`)).status).toBe(404);
});
