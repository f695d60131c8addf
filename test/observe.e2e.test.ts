import { Sandbox } from "e2b";
import { afterAll, beforeAll, expect, test } from "vitest";
import { eventually } from "./support/guests.ts";
import { vmsOf } from "./support/leftovers.ts";
import { linesOf, probesOf, Scrape } from "./support/metrics.ts";
import { VARVE } from "./support/run.ts";
import { TestServer } from "./support/server.ts";
import { Terminal } from "./support/terminal.ts";

const SECRET = "a-secret-of-the-user";

let server: TestServer;
let sandbox: Sandbox;
beforeAll(async () => {
  server = await TestServer.start({ args: ["--metrics-port", "0", "--log-level", "debug"] });
  sandbox = await Sandbox.create({ ...server.sdk, envs: { TOKEN: SECRET }, metadata: { note: SECRET } });
  await sandbox.commands.run(`echo from-the-console > /dev/console; echo ${SECRET} > /file; sync`, { user: "root" });
});
afterAll(() => server?.[Symbol.asyncDispose]());

test("every operation is timed by stage, and no counter falls when a device goes", async () => {
  const before = await Scrape.of(server);
  expect(before.sum("varve_device_written_bytes_total", { kind: "disk" })).toBeGreaterThan(0);
  await sandbox.pause();
  await expect(sandbox.fork({ count: 1 })).rejects.toThrow("paused");
  await sandbox.connect();
  const [child] = await sandbox.fork({ count: 1 });
  if (child instanceof Error) throw child;
  await child.kill();
  await server.request("GET", "/no/such/route");

  const after = await Scrape.of(server);
  await after.lint();
  const stages = { create: "agent", pause: "memory", resume: "vmm", fork: "children", fork_child: "devices" };
  for (const [operation, stage] of Object.entries(stages)) {
    expect(after.sum("varve_operation_seconds_count", { operation, outcome: "ok" })).toBe(1);
    const seconds = after.sum("varve_stage_seconds_sum", { operation, stage });
    expect(seconds).toBeGreaterThan(0);
    expect(seconds).toBeLessThan(after.sum("varve_operation_seconds_sum", { operation }));
  }
  expect(after.sum("varve_operation_seconds_count", { operation: "fork", outcome: "refused" })).toBe(1);
  expect(after.sum("varve_operation_seconds_count", { outcome: "failed" })).toBe(0);
  for (const name of before.names.filter((name) => name.startsWith("varve_device_"))) {
    expect(after.sum(name), name).toBeGreaterThanOrEqual(before.sum(name));
  }
  expect(after.sum("varve_sandboxes", { state: "running" })).toBe(1);
  expect(after.sum("varve_memory_committed_bytes")).toBe(2 ** 30);
  // The pause was resumed before its upload, and so waits for none.
  expect(after.sum("varve_upload_backlog_snapshots")).toBe(0);
  expect(after.sum("varve_api_requests_total", { route: "POST /sandboxes/{sandboxID}/pause" })).toBe(1);
  expect(after.sum("varve_api_requests_total", { route: "other", status: "404" })).toBe(1);
  expect(after.sum("varve_sandbox_requests_total", { target: "envd", status: "2xx" })).toBeGreaterThan(0);
  expect(after.text).not.toContain(sandbox.sandboxId);
});

test("the probes take no key, and the API's port gives metrics to an admin alone", async () => {
  const statusOf = async (url: string): Promise<number> => (await fetch(url)).status;
  const paths = ["/health", "/ready", "/sandboxes"];
  expect(await Promise.all(paths.map((path) => statusOf(probesOf(server) + path)))).toEqual([200, 200, 404]);
  expect(await statusOf(`${server.url}/metrics`)).toBe(401);
  expect(new Scrape(await (await server.request("GET", "/metrics")).text()).sum("varve_ready")).toBe(1);
});

test("the log names requests and sandboxes, and holds no secret", async () => {
  const path = `/sandboxes/${sandbox.sandboxId}`;
  const idOf = async (given: string): Promise<string | null> => {
    const headers = { "x-api-key": server.apiKey, "x-request-id": given };
    return (await fetch(`${server.url + path}?signature=${SECRET}`, { headers })).headers.get("x-request-id");
  };
  expect(await idOf('not "fit"')).toMatch(/^[\da-f-]{36}$/);
  expect(await idOf("mine-1")).toBe("mine-1");
  const { sandboxId } = sandbox;
  await eventually(async () =>
    expect(linesOf(server)).toContainEqual(
      expect.objectContaining({ requestId: "mine-1", sandboxId, path, status: 200 }),
    ),
  );
  for (const fields of [{ method: "POST", status: 201, requestId: expect.any(String) }, { msg: "Sandbox paused" }]) {
    expect(linesOf(server)).toContainEqual(expect.objectContaining({ level: "info", sandboxId, ...fields }));
  }
  const { envdAccessToken } = await server.get(path);
  for (const secret of [SECRET, server.apiKey, envdAccessToken, "from-the-console"]) {
    expect(server.log).not.toContain(secret);
  }
});

test("'varve top' is JSON in a pipe, and live on a terminal until q", async () => {
  const { nodes, sandboxes } = JSON.parse(await server.varve("top"));
  expect(nodes).toMatchObject([{ sandboxCount: 1 }]);
  expect(sandboxes).toMatchObject([{ sandboxID: sandbox.sandboxId, metrics: { memUsed: expect.any(Number) } }]);

  await using terminal = await Terminal.open(server.env);
  await terminal.type(`${VARVE} top --interval 1s; echo left with $?`);
  await terminal.sees(new RegExp(`ready +1 [^]*${sandbox.sandboxId} +\\d+% of 1`));
  await sandbox.pause();
  await terminal.sees(/No sandbox is running/);
  await terminal.press("q");
  await terminal.sees(/left with 0/);
});

test("a sandbox's log outlasts its pause, the server's crash and its own loss", async () => {
  await sandbox.connect();
  const messages = async (...flags: string[]): Promise<string> =>
    server.varve("logs", sandbox.sandboxId, "--output", "table", ...flags);
  // Reading writes what is still in memory.
  await server.get(`/v2/sandboxes/${sandbox.sandboxId}/logs`);
  await server.crashAndRestart();
  for (const { pid } of vmsOf(server.directory)) process.kill(pid, "SIGKILL");

  const story = ["created", "from-the-console", "paused", "resumed", "forked", "adopted", "ERROR  Sandbox lost"];
  expect(await messages("--follow")).toMatch(new RegExp(story.join("[^]*")));
  expect((await Scrape.of(server)).sum("varve_recently_lost_sandboxes")).toBe(1);
  const headers = { "x-api-key": server.apiKey, "x-team-id": "strangers" };
  const refusal = await fetch(`${server.url}/v2/sandboxes/${sandbox.sandboxId}/logs`, { headers });
  expect([refusal.status, await refusal.text()]).toEqual([404, expect.not.stringContaining("VM")]);
});
