import { mkdtempDisposable } from "node:fs/promises";
import { Agent, request } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { writeOciLayout } from "@varve/oci-lazy";
import { NotFoundError, Sandbox, Secret } from "e2b";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { eventually, sh } from "../../../../test/support/guests.ts";
import { busybox, layer } from "../../../../test/support/layers.ts";
import { TestServer } from "../../../../test/support/server.ts";
import { type Json, made, type Send, sender, serveOnLoopback } from "./support.ts";

const cleanup = new AsyncDisposableStack();
let server: TestServer;
let send: Send;
let directory: string;
let sandbox: Sandbox;
let path: string;

/** What the extension was told. It answers as a sandbox's parameters ask. */
const hooks: Json[] = [];
const hooksOf = (id: string): Json[] => hooks.filter(({ sandboxId }) => sandboxId === id);
let held = Promise.withResolvers<void>();

beforeAll(async () => {
  directory = cleanup.use(await mkdtempDisposable(join(tmpdir(), "varve-routes-"))).path;
  const extension = cleanup.use(
    await serveOnLoopback(async (request, response) => {
      const body: Json = await json(request);
      hooks.push({ hook: request.url?.replace("/sandbox-hook/", ""), ...body });
      const { status = 200, hold } = body.patch ?? body.customExtensionParams ?? {};
      if (hold) await held.promise;
      const reply = { extraBootArgs: "hook.says=hello", customExtensionParams: { patched: body.patch } };
      response.writeHead(status).end(status === 200 ? JSON.stringify(reply) : "not today");
    }),
  );
  const args = ["--extension-url", `http://${extension.host}`, "--allow-boot-arg", "demo."];
  server = cleanup.use(await TestServer.start({ args }));
  send = sender(server, server.apiKey);
  sandbox = await Sandbox.create({ ...server.sdk, timeoutMs: 3_600_000, metadata: { "a b": "c&d=%41" } });
  path = `/sandboxes/${sandbox.sandboxId}`;
});
afterAll(() => cleanup.disposeAsync());

const create = (fields: object = {}, headers?: Record<string, string>) =>
  send("POST /v2/sandboxes", { templateID: "base", ...fields }, headers);

test("lists filter, page in either order, and count what runs", async () => {
  const { sandboxID: second } = await made(create({ metadata: { kind: "second" } }));
  await made(send(`POST /sandboxes/${second}/pause`));
  const first = sandbox.sandboxId;
  const ids = async (query: string) => (await made(send(`GET ${query}`))).map(({ sandboxID }: Json) => sandboxID);
  const { startedAt } = await made(send(`GET /sandboxes/${second}`));

  expect(await ids("/sandboxes")).toEqual([first]);
  expect(await ids("/v2/sandboxes?order=asc&template=BASE:default")).toEqual([first, second]);
  expect(await ids("/v2/sandboxes?state=paused&state=running")).toEqual([second, first]);
  for (const filter of [
    "state=paused",
    "metadata=kind%3Dsecond",
    `startedAfter=${startedAt}`,
    `idPrefix=${second.slice(0, 9)}`,
  ]) {
    expect(await ids(`/v2/sandboxes?${filter}`), filter).toEqual([second]);
  }
  expect(await ids("/v2/sandboxes?template=other")).toEqual([]);
  const found = await Sandbox.list({ ...server.sdk, query: { metadata: { "a b": "c&d=%41" } } }).nextItems();
  expect(found.map(({ sandboxId }) => sandboxId)).toEqual([first]);

  const page = await send("GET /v2/sandboxes?limit=1");
  expect([page.body.length, page.headers.get("x-total-running")]).toEqual([1, "1"]);
  const last = await send(`GET /v2/sandboxes?limit=1&nextToken=${page.headers.get("x-next-token")}`);
  expect([last.body[0].sandboxID, last.headers.get("x-next-token")]).toEqual([first, null]);
  await made(send(`DELETE /sandboxes/${second}`));
});

test("each state gives E2B's statuses, and the extension hears of each start and stop", async () => {
  const created = await send("POST /sandboxes", { templateID: "base", timeout: 600, customExtensionParams: { a: 1 } });
  const { sandboxID: id, envdAccessToken } = created.body;
  expect([created.status, created.headers.get("x-agentenv-sandbox-id"), envdAccessToken]).toEqual([201, id, undefined]);
  const params = `/sandboxes/${id}/custom-extension-params`;
  expect(await made(send(`GET ${params}`))).toEqual({ a: 1 });
  expect(await made(send(`PATCH ${params}`, { b: 2 }))).toEqual({ patched: { b: 2 } });
  expect((await send(`PATCH ${params}`, { status: 400 })).body).toMatchObject({
    code: 400,
    message: expect.stringContaining("not today"),
  });

  const statuses = async (...steps: string[]) => {
    const seen: number[] = [];
    for (const step of steps) {
      const [method, suffix = ""] = step.split(" ");
      const { status, body } = await send(
        `${method} /sandboxes/${id}${suffix}`,
        method === "GET" ? undefined : { timeout: 600 },
      );
      seen.push(status >= 400 ? body.code : status);
    }
    return seen;
  };
  const whileRunning = ["POST /timeout", "POST /refreshes", "PUT /network", "POST /pause"];
  expect(await statuses("POST /connect", "POST /resume", ...whileRunning)).toEqual([200, 409, 204, 204, 204, 204]);
  expect(await statuses(...whileRunning, "POST /fork", "POST /snapshots")).toEqual([404, 404, 409, 409, 409, 404]);
  await expect(Sandbox.setTimeout(id, 1000, server.sdk)).rejects.toThrow(NotFoundError);
  expect(await statuses("GET", "GET /logs", "GET /metrics")).toEqual([200, 200, 200]);
  expect((await send(`POST /sandboxes/${id}/resume`, { timeout: 600, autoPause: true })).status).toBe(201);
  expect((await made(send(`GET /sandboxes/${id}`))).lifecycle).toEqual({ onTimeout: "pause", autoResume: false });
  expect(await statuses("DELETE", "DELETE", "GET", "POST /connect")).toEqual([204, 404, 404, 404]);

  const life = await eventually(() => {
    const heard = hooksOf(id).filter(({ hook }) => hook !== "patch-params");
    expect(heard.map(({ hook }) => hook)).toEqual(["start-resume", "stop", "start-resume", "stop"]);
    return heard;
  });
  const [one, , two] = life.map(({ sandboxInstanceId }) => sandboxInstanceId);
  expect(life.map(({ sandboxInstanceId }) => sandboxInstanceId)).toEqual([one, one, two, two]);
  expect(one).not.toBe(two);
  expect(life[2]).toMatchObject({
    customExtensionParams: { patched: { b: 2 } },
    networkNamespacePath: expect.stringMatching(/^\//),
  });
});

test("a hook that fails ends the create, and tells the SDK not to retry", async () => {
  const { status, headers, body } = await create({ customExtensionParams: { status: 500 } });
  expect([status, headers.get("should-retry"), body.message]).toEqual([
    502,
    "false",
    expect.stringMatching(/answered 500/),
  ]);
  await eventually(async () => expect((await server.footprint()).vms).toBe(1));
});

test("metrics and logs come in E2B's shapes", async () => {
  const [sample] = (await sandbox.getMetrics()).slice(-1);
  const { cpuCount, memoryMB } = await sandbox.getInfo();
  expect(sample.cpuCount).toBe(cpuCount);
  expect(sample.memTotal / 2 ** 20 / memoryMB).toBeCloseTo(0.95, 0.5);
  expect(sample.diskUsed).toBeLessThan(sample.diskTotal);
  expect(await made(send(`GET ${path}/metrics?end=1`))).toEqual([]);
  const { sandboxes } = await made(send(`GET /sandboxes/metrics?sandbox_ids=${sandbox.sandboxId},gone`));
  expect(Object.keys(sandboxes)).toEqual([sandbox.sandboxId]);

  await sandbox.updateNetwork({});
  const { logs, logEntries } = await made(send(`GET ${path}/logs`));
  expect(logs.map(({ line }: Json) => JSON.parse(line).level)).toEqual(logEntries.map(({ level }: Json) => level));
  const newest = logEntries.at(-1);
  expect(newest.message).toMatch(/^Network/);
  expect((await made(send(`GET ${path}/logs?start=${Date.parse(newest.timestamp)}`))).logEntries).toEqual([newest]);
  const search = async (query: string) => (await made(send(`GET /v2${path}/logs?${query}`))).logs;
  expect(await search("direction=backward")).toEqual(logEntries.toReversed());
  expect([await search("search=Network"), await search("level=error"), await search("limit=0")]).toEqual([
    [newest],
    [],
    [],
  ]);
});

test("network settings and limits show as given, and an update clears only the rules that it omits", async () => {
  const proxy = { allowPublicTraffic: false, maskRequestHost: `localhost:\${PORT}`, httpsPorts: [8443] };
  const network = { ...proxy, allowOut: ["*.example.test"], denyOut: ["0.0.0.0/0"], dnsServers: [] };
  const limits = { egressBytesPerSecond: 1e6, diskOperationsPerSecond: 5000 };
  const { sandboxID: id } = await made(create({ network, limits, allow_internet_access: false }));
  const described = async () => {
    const { network, limits, allowInternetAccess } = await made(send(`GET /sandboxes/${id}`));
    return { network, limits, allowInternetAccess };
  };
  expect(await described()).toEqual({ network, limits, allowInternetAccess: false });
  await made(send(`PUT /sandboxes/${id}/network`, { denyOut: ["192.0.2.1"], allowOut: null }));
  expect(await described()).toEqual({
    network: { ...proxy, denyOut: ["192.0.2.1"] },
    limits,
    allowInternetAccess: null,
  });
  await made(send(`DELETE /sandboxes/${id}`));
});

test("a pause is kept for its retention, which starts again when it is changed", async () => {
  const { sandboxID: id } = await made(create({ pausedRetentionSeconds: 7200 }));
  const retention = async () => {
    const { pausedRetentionSeconds, expiresAt, endAt } = await made(send(`GET /sandboxes/${id}`));
    return [pausedRetentionSeconds, expiresAt && (Date.parse(expiresAt) - Date.parse(endAt)) / 1000];
  };
  const set = (pausedRetentionSeconds: number | null) =>
    send(`PUT /sandboxes/${id}/paused-retention`, { pausedRetentionSeconds });
  expect(await retention()).toEqual([7200, null]);
  await made(send(`POST /sandboxes/${id}/pause`));
  expect(await retention()).toEqual([7200, 7200]);
  expect([(await set(3599)).status, (await set(3600)).status, await retention()]).toEqual([400, 204, [3600, 3600]]);
  expect([(await set(null)).status, await retention()]).toEqual([204, [null, null]]);
  await made(send(`DELETE /sandboxes/${id}`));
});

test("a cold start has its shape, drives and kernel arguments", async () => {
  const image = async (name: string, files: ReturnType<typeof layer>) => {
    await writeOciLayout(join(directory, name), { layers: [files], config: { env: ["PATH=/bin"], user: "root" } });
    return `oci:${join(directory, name)}`;
  };
  const source = { image: await image("data", layer({ "inner/note": "from the drive" })) };
  const { sandboxID: id } = await made(
    send("POST /sandboxes-cold", {
      image: await image("root", busybox()),
      timeout: 600,
      memoryMB: 256,
      diskSizeMB: 2048,
      extraBootArgs: "demo.mode=on",
      attachedDrives: [
        { driveID: "data", source },
        { driveID: "scratch", source, readOnly: false, mountPath: "/srv/work", subPath: "inner" },
      ],
    }),
  );
  expect(await made(send(`GET /sandboxes/${id}`))).toMatchObject({
    memoryMB: 256,
    diskSizeMB: 2048,
    lifecycle: { onTimeout: "pause" },
  });
  const script =
    "busybox cat /mnt/data/inner/note /srv/work/note /proc/cmdline; echo >/srv/work/new && echo wrote; echo >/mnt/data/new";
  const { stdout, stderr } = await server.cli(["exec", id, "sh", "-c", script]);
  expect(stdout).toMatch(/^(from the drive){2}.*demo\.mode=on.*\nwrote\n$/);
  expect([stdout, stderr]).toEqual([expect.stringContaining("hook.says=hello"), expect.stringMatching(/Read-only/)]);
  expect(hooksOf(id)[0].hook).toBe("start-fresh");
  await made(send(`DELETE /sandboxes/${id}`));
});

test("the node reports itself", async () => {
  const [node] = await made(send("GET /nodes"));
  const { cpuCount, memoryMB } = await sandbox.getInfo();
  expect(node).toMatchObject({ status: "ready", sandboxCount: 1, sandboxPausedCount: 0 });
  expect(node.metrics).toMatchObject({ allocatedCPU: cpuCount, allocatedMemoryBytes: memoryMB * 2 ** 20 });
  expect(server.directory.startsWith(node.metrics.disks[0].mountPoint)).toBe(true);
  expect((await made(send(`GET /nodes/${node.id}`))).serviceInstanceID).toBe(node.serviceInstanceID);
  expect((await send("GET /nodes/other")).status).toBe(404);
});

describe("bad input", () => {
  test.each([
    [{ iam: { tokens: { aws: { audience: "a", tokenType: "b" } } } }, /^iam.*does not support/],
    [{ mcp: { exa: {} } }, /^mcp.*does not support/],
    [{ network: { egressProxy: { address: "proxy.test:1080" } } }, /^network.egressProxy.*does not support/],
    [{ network: { rules: { "example.test": [] } } }, /^network.rules.*does not support/],
    [{ network: { denyOut: ["example.test"] } }, /^network.denyOut.0/],
    [{ network: { maskRequestHost: "a\r\nb: c" } }, /^network.maskRequestHost/],
    [{ network: { httpsPorts: [49983] } }, /^network.httpsPorts.0/],
    [{ limits: { bandwith: 1 } }, /^limits.*bandwith/],
    [{ customExtensionParams: { a: "x".repeat(70_000) } }, /^customExtensionParams/],
  ])("a create is refused by its field: %#", async (fields, message) => {
    expect((await create(fields)).body).toEqual({ code: 400, message: expect.stringMatching(message) });
  });

  test("so are the other requests", async () => {
    const message = async (route: string, body?: unknown, headers?: Record<string, string>) => {
      const answer = await send(route, body, headers);
      expect(answer.status, route).toBe(400);
      return answer.body.message;
    };
    await expect(Secret.create("token", "value", server.sdk)).rejects.toThrow(/secrets: .*does not support/);
    expect(await message(`PUT ${path}/network`, { rules: { "example.test": [] } })).toMatch(/^rules/);
    expect(await message(`POST ${path}/refreshes`, { duration: 3601 })).toMatch(/^duration/);
    expect(await message(`GET ${path}/metrics?start=2&end=1`)).toMatch(/^start/);
    expect(await message("GET /v2/sandboxes?state=asleep")).toMatch(/^state/);
    expect(await message("GET /v2/sandboxes?metadata=%25")).toMatch(/^metadata/);
    expect(await message("GET /sandboxes/%ff")).toMatch(/path/);
    expect(await message("POST /sandboxes", { templateID: "base" }, { "idempotency-key": "A" })).toMatch(
      /^idempotency-key/,
    );
    expect(await message("POST /sandboxes-cold", { image: `oci:${directory}/root`, extraBootArgs: "init=/x" })).toMatch(
      /init=/,
    );
    expect(await message("POST /sandboxes", '{"envVars": {"KEY": hunter2}}')).not.toContain("hunter2");
  });

  test("a client that offers HTTP/2 is served in HTTP/1.1", async () => {
    const headers = { "x-api-key": server.apiKey, connection: "Upgrade", upgrade: "h2c" };
    const status = await new Promise((resolve, reject) => {
      request(server.url + path, { headers, agent: new Agent() }, (reply) => resolve(reply.resume().statusCode))
        .on("error", reject)
        .end();
    });
    expect(status).toBe(200);
  });

  test("a client that leaves during its create leaves no sandbox", async () => {
    held = Promise.withResolvers();
    const before = hooks.length;
    const outgoing = request(`${server.url}/v2/sandboxes`, { method: "POST", headers: { "x-api-key": server.apiKey } });
    outgoing.on("error", () => {}).end(JSON.stringify({ templateID: "base", customExtensionParams: { hold: true } }));
    await eventually(() => expect(hooks.slice(before).some(({ hook }) => hook === "start-resume")).toBe(true));
    outgoing.destroy();
    await made(send("GET /health"));
    held.resolve();
    const { sandboxId } = hooks.findLast(({ hook }) => hook === "start-resume");
    await eventually(() => expect(hooksOf(sandboxId).at(-1).hook).toBe("stop"));
    await eventually(async () => expect((await send(`GET /sandboxes/${sandboxId}`)).status).toBe(404));
  });
});

test("an idempotency key makes one sandbox, also through a crash", async () => {
  held = Promise.withResolvers();
  const headers = { "idempotency-key": "job-1" };
  const fields = { customExtensionParams: { hold: true }, metadata: { a: "1", b: "2" } };
  const before = hooks.length;
  const pending = create(fields, headers);
  await eventually(() => expect(hooks.length).toBeGreaterThan(before));
  const early = await create(fields, headers);
  held.resolve();
  expect([early.status, early.body.error_code, early.headers.get("should-retry")]).toEqual([
    409,
    "idempotency_in_progress",
    "true",
  ]);
  const original = await made(pending);

  const repeats = async () => {
    expect(await create({ ...fields, metadata: { b: "2", a: "1" } }, headers)).toMatchObject({
      status: 201,
      body: original,
    });
    expect((await create({}, headers)).body).toMatchObject({ code: 409, error_code: "idempotency_request_mismatch" });
  };
  await repeats();
  await server.crashAndRestart();
  await repeats();
  expect(await made(send("GET /sandboxes"))).toHaveLength(2);
  expect((await create({}, { ...headers, "x-team-id": "other" })).status).toBe(201);
  expect(await sh(sandbox, "echo alive")).toBe("alive");
});
