import { Sandbox } from "e2b";
import { afterAll, afterEach, beforeAll, expect, test, vi } from "vitest";
import { privateBytesOf } from "../packages/runtime/src/density/process-usage.ts";
import { vmsOf } from "./support/leftovers.ts";
import { TestServer } from "./support/server.ts";

const MIB = 2 ** 20;
const PATIENTLY = { timeout: 90_000, interval: 200 };
const LIMITS = ["--memory-limit", "500MiB", "--overcommit", "6.2"];

let server: TestServer;
beforeAll(async () => {
  server = await TestServer.start({ args: [...LIMITS, "--admission-wait", "3"] });
});
afterEach(() => server.killAll());
afterAll(() => server[Symbol.asyncDispose]());

const create = (timeoutMs = 600_000) => Sandbox.create({ ...server.sdk, timeoutMs });
const detail = ({ sandboxId }: Sandbox) => server.get(`/sandboxes/${sandboxId}`);
const fill = (mebibytes: number) => `dd if=/dev/zero bs=1M count=${mebibytes} >> /dev/shm/held`;

test("a create waits for room, and is refused with a retryable error if none comes", async () => {
  const [first] = await Promise.all([create(), create(), create()]);
  const refusal = await server.request("POST", "/v2/sandboxes", { templateID: "base" });
  expect([refusal.status, refusal.headers.has("retry-after")]).toEqual([503, true]);
  expect((await refusal.json()).message).toContain("add up to 3072 MiB, and --overcommit allows 3100");

  const waiting = create();
  await first.pause();
  expect((await (await waiting).commands.run("echo in")).stdout).toBe("in\n");
});

test("memory that a guest frees goes back to the host, and DAMON watches the rest", async () => {
  const sandbox = await create();
  await sandbox.commands.run("true");
  const [{ pid }] = vmsOf(server.directory);
  await sandbox.commands.run(fill(128));
  const filled = privateBytesOf(pid);
  await sandbox.commands.run("rm /dev/shm/held");
  await vi.waitFor(() => expect(filled - privateBytesOf(pid)).toBeGreaterThan(64 * MIB), PATIENTLY);
  const damon = await sandbox.commands.run("cat /sys/kernel/mm/damon/admin/kdamonds/0/state /proc/self/cgroup", {
    user: "root",
  });
  expect(damon.stdout).toBe("on\n0::/sandbox\n");
});

test("a node that runs short pauses the idlest, which keeps its deadline and wakes on use", async () => {
  const idle = await create();
  await idle.commands.run(`${fill(224)}; sleep 1000 >/dev/null 2>&1 & echo $! > pid`);
  const { endAt } = await detail(idle);
  const busy = await create();
  while ((await detail(idle)).state === "running") await busy.commands.run(fill(8));
  await vi.waitFor(() => expect(server.log).toMatch(/Memory is short[\s\S]*is paused until its next use/), PATIENTLY);
  expect(await detail(idle)).toMatchObject({ state: "paused", endAt });
  expect((await detail(busy)).state).toBe("running");
  expect(await idle.isRunning()).toBe(true);
  expect(await server.get("/varve/teams")).toMatchObject([{ running: { sandboxes: 2, memoryMB: 2048 } }]);

  await server.crashAndRestart();
  await busy.kill();
  const woken = await idle.commands.run("kill -0 $(cat pid) && stat -c %s /dev/shm/held");
  expect(woken.stdout).toBe(`${224 * MIB}\n`);
  expect(await detail(idle)).toMatchObject({ state: "running", endAt });
});

test("a sandbox that the node paused still ends at its deadline", async () => {
  const idle = await create();
  await idle.commands.run(fill(224));
  const busy = await create();
  while ((await detail(idle)).state === "running") await busy.commands.run(fill(8));
  await idle.setTimeout(1000);
  await vi.waitFor(() => expect(detail(idle)).rejects.toThrow("was not found"), PATIENTLY);
});
