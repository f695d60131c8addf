import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import type { IncomingMessage, ServerResponse } from "node:http";
import { connect } from "node:net";
import { pino } from "pino";
import { describe, expect, test, vi } from "vitest";
import { selfSignedPem } from "../../../../test/support/certificate.ts";
import { RemoteScheduler } from "../../src/scheduler/grpc-client.ts";
import { serveScheduler } from "../../src/scheduler/grpc-server.ts";
import { FakeScheduler, json, KEY, type Rig, startRig, TOKEN } from "./fakes.ts";

const ID = "s".repeat(20);
const TO_SANDBOX = { "e2b-sandbox-id": ID, "e2b-sandbox-port": "8000" };
const CREATE = ["POST /v2/sandboxes", '{"templateID":"base"}'] as const;
const SLOWLY = { timeout: 30_000 };

const bind = ({ scheduler }: Rig, node: string, more = {}): unknown =>
  scheduler.bindings.set(ID, { node, team: "red", state: "running", ...more });
const refusing = (code: string) => (_request: IncomingMessage, response: ServerResponse) =>
  json(response, 503, { error_code: code }, { "x-varve-refused": code });
const movingTo = (node: string) => (_request: IncomingMessage, response: ServerResponse) =>
  json(response, 421, {}, { "x-varve-moved": node });
const dying = (request: IncomingMessage) => request.resume().once("end", () => request.socket.destroy());
const md5 = (bytes: Buffer): string => createHash("md5").update(bytes).digest("hex");
const digesting = async (request: IncomingMessage, response: ServerResponse) =>
  json(response, 200, { md5: md5(Buffer.concat(await request.toArray())) });

async function outcome(sent: Promise<Response>): Promise<object> {
  const response = await sent;
  return { status: response.status, ...((await response.json()) as object) };
}

describe("a create", () => {
  test("goes on past a node that is full and one that is dead", async () => {
    await using rig = await startRig();
    const [a, b] = rig.nodes;
    a.handle = refusing("NODE_FULL");
    b[Symbol.dispose]();
    expect(await outcome(rig.send(...CREATE))).toEqual({ status: 200, node: "c" });
    rig.nodes[2].handle = refusing("NODE_FULL");
    expect(await outcome(rig.send(...CREATE))).toEqual({ status: 503, error_code: "NODE_FULL" });
  });

  test("is repeated after its node died with it only if it has an idempotency key", async () => {
    await using rig = await startRig();
    rig.nodes[0].handle = dying;
    const failed = await rig.send(...CREATE);
    expect(failed.headers.get("should-retry")).toBe("false");
    expect(await failed.json()).toMatchObject({ code: 503, error_code: "NODE_FAILED" });
    expect(rig.nodes[1].seen).toEqual([]);
    const keyed = { ...KEY, "idempotency-key": "one" };
    expect(await outcome(rig.send(...CREATE, keyed))).toEqual({ status: 200, node: "b" });
    // The dead node has claimed the key, so no other may go on.
    rig.nodes[1].handle = movingTo("a");
    expect(await outcome(rig.send(...CREATE, keyed))).toMatchObject({ status: 503, error_code: "NODE_UNREACHABLE" });
    expect(rig.nodes[2].seen).toEqual([]);
  });

  test("stops at the second node that lacks etcd", async () => {
    await using rig = await startRig();
    for (const node of rig.nodes) node.handle = refusing("CLUSTER_UNAVAILABLE");
    expect(await outcome(rig.send(...CREATE))).toEqual({ status: 503, error_code: "CLUSTER_UNAVAILABLE" });
    expect(rig.nodes.map(({ seen }) => seen.length)).toEqual([1, 1, 0]);
  });

  test("of a snapshot that is not yet published goes to the node that has it", async () => {
    await using rig = await startRig();
    for (const node of rig.nodes)
      node.answers.origin = () => ({
        published: false,
        ...(node.id === "c" && { needs: { memoryMiB: 1, layers: [] } }),
      });
    expect(await outcome(rig.send(...CREATE))).toEqual({ status: 200, node: "c" });
    for (const route of ["GET /snapshots/s", "DELETE /templates/s"]) {
      for (let time = 0; time < 4; time++) expect(await outcome(rig.send(route))).toEqual({ status: 200, node: "c" });
    }
  });

  test("or a list by a stranger reaches one node, and not the scheduler", async () => {
    await using rig = await startRig();
    for (const node of rig.nodes) node.handle = (_request, response) => json(response, 401, {});
    expect((await rig.send(...CREATE, { "x-api-key": "wrong" })).status).toBe(401);
    expect((await rig.send("GET /v2/sandboxes", undefined, {})).status).toBe(401);
    expect(rig.nodes.flatMap(({ seen }) => seen)).toHaveLength(2);
    expect(rig.scheduler.placements).toBe(0);
  });
});

describe("a request for a sandbox", () => {
  test("follows it when it moves, with its body, and remembers where it went", async () => {
    await using rig = await startRig();
    const [a, b] = rig.nodes;
    bind(rig, "a");
    a.handle = movingTo("b");
    b.handle = digesting;
    const bytes = randomBytes(500_000);
    const expected = { status: 200, md5: md5(bytes) };
    expect(await outcome(rig.send("POST /x", bytes, TO_SANDBOX))).toEqual(expected);
    expect(await outcome(rig.send("POST /x", new Blob([bytes]).stream(), TO_SANDBOX))).toEqual(expected);
    const asked = a.seen.length;
    expect((await rig.send("POST /x", "small", TO_SANDBOX)).status).toBe(200);
    expect(a.seen).toHaveLength(asked);
  });

  test("is never repeated with part of its body", async () => {
    await using rig = await startRig();
    const [a, b] = rig.nodes;
    bind(rig, "a");
    a.handle = (request, response) => request.resume().once("end", () => movingTo("b")(request, response));
    const bytes = randomBytes(5 << 20);
    expect(await outcome(rig.send("POST /x", bytes, TO_SANDBOX))).toMatchObject({ status: 503 });
    expect(b.seen).toEqual([]);
    a.handle = digesting;
    expect(await outcome(rig.send("POST /x", bytes, TO_SANDBOX))).toEqual({ status: 200, md5: md5(bytes) });
  });

  test("gets 503 while its node is dead, unless it is a published pause", async () => {
    await using rig = await startRig();
    bind(rig, "a");
    rig.nodes[0][Symbol.dispose]();
    expect(await outcome(rig.send(`DELETE /sandboxes/${ID}`))).toMatchObject({ error_code: "NODE_UNREACHABLE" });
    await rig.nodes[0].listen();
    expect(await outcome(rig.send(`GET /sandboxes/${ID}`))).toEqual({ status: 200, node: "a" });
    rig.nodes[0][Symbol.dispose]();
    bind(rig, "a", { state: "paused", pause: "p" });
    expect(await outcome(rig.send(`GET /sandboxes/${ID}`))).toMatchObject({ status: 200 });
    expect(await outcome(rig.send(`POST /sandboxes/${ID}/resume`))).toEqual({ status: 200, node: "b" });
  });

  test("finds it while the scheduler is down, when a create gets 503", async () => {
    await using rig = await startRig();
    bind(rig, "c");
    await rig.send("GET /openapi.json");
    rig.scheduler.isDown = true;
    for (const node of rig.nodes.slice(0, 2)) node.handle = movingTo("c");
    expect(await outcome(rig.send("GET /", undefined, TO_SANDBOX))).toEqual({ status: 200, node: "c" });
    expect(await outcome(rig.send(`POST /sandboxes/${ID}/connect`))).toEqual({ status: 200, node: "c" });
    expect(await outcome(rig.send(...CREATE))).toMatchObject({ status: 503, error_code: "CLUSTER_UNAVAILABLE" });
  });

  test("ends at its node when its client leaves", async () => {
    await using rig = await startRig();
    bind(rig, "a");
    const ended = Promise.withResolvers<void>();
    rig.nodes[0].handle = (_request, response) => response.once("close", ended.resolve).flushHeaders();
    await (await rig.send("GET /events", undefined, TO_SANDBOX)).body?.cancel();
    await ended.promise;
  });

  test.concurrent.for(["is frozen", "is cut off", "has left"])(
    "ends, though it is silent, when its node %s",
    async (fault, { expect }) => {
      await using rig = await startRig({ silenceMs: fault === "is frozen" ? 2000 : 3_600_000 });
      const [a] = rig.nodes;
      bind(rig, "a");
      a.handle = (_request, response) => response.flushHeaders();
      a.http.on("upgrade", (_request, socket) =>
        socket.write("HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n"),
      );
      const stream = await rig.send("GET /events", undefined, TO_SANDBOX);
      const tunnel = connect(rig.port, "127.0.0.1").on("error", () => {});
      tunnel.write(`GET / HTTP/1.1\r\nHost: 8000-${ID}.test\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n`);
      expect(`${await once(tunnel, "data")}`).toMatch(/^HTTP\/1.1 101/);
      const closed = new Promise((resolve) => tunnel.once("close", resolve));
      if (fault === "is frozen") a.frozen = true;
      else if (fault === "is cut off") a.health = 503;
      else rig.scheduler.nodes.shift();
      await expect(stream.text()).rejects.toThrow("terminated");
      await closed;
      if (fault !== "is frozen") return;
      expect(await outcome(rig.send("POST /", "", TO_SANDBOX))).toMatchObject({ error_code: "NODE_UNREACHABLE" });
      a.frozen = false;
      a.handle = digesting;
      await vi.waitFor(async () => expect((await rig.send("GET /", undefined, TO_SANDBOX)).status).toBe(200), SLOWLY);
    },
  );
});

test("a client can neither speak as the gateway nor reach a node's own calls, and a sandbox gets no token", async () => {
  await using rig = await startRig();
  bind(rig, "a");
  for (const node of rig.nodes) node.handle = ({ headers }, response) => json(response, 200, headers);
  const forged = { ...KEY, "x-varve-cluster-token": "forged", "x-varve-domain": "forged.test" };
  expect(await outcome(rig.send("GET /volumes", undefined, forged))).toMatchObject({
    "x-varve-cluster-token": TOKEN,
    "x-varve-domain": "gateway.test",
  });
  const toGuest = await outcome(rig.send("GET /volumes", undefined, { ...forged, ...TO_SANDBOX }));
  expect(Object.keys(toGuest).filter((name) => name.startsWith("x-varve"))).toEqual([]);
  for (const path of ["/varve/node/drain", "/varve/%6eode/drain", "//varve/node/drain"])
    expect((await rig.send(`POST ${path}`, "{}", { "x-varve-cluster-token": TOKEN })).status).toBe(404);
  expect(rig.nodes.flatMap(({ calls }) => calls)).toEqual([]);
});

test("a list names the nodes that it lacks, and fails if it has none", async () => {
  await using rig = await startRig();
  const [a, b, c] = rig.nodes;
  for (const node of rig.nodes) node.handle = (_request, response) => json(response, 200, [{ id: node.id }]);
  expect((await rig.send("GET /nodes")).headers.has("x-varve-missing-nodes")).toBe(false);
  a[Symbol.dispose]();
  c.handle = refusing("CLUSTER_UNAVAILABLE");
  const partial = await rig.send("GET /nodes");
  expect(partial.headers.get("x-varve-missing-nodes")).toBe("a,c");
  expect(await partial.json()).toEqual([{ id: "b" }]);
  b[Symbol.dispose]();
  expect((await rig.send("GET /nodes")).status).toBe(503);
});

test("a collection counts the repository once in a dry run, and names the nodes that failed", async () => {
  await using rig = await startRig();
  const result = {
    expiredTemplates: ["t"],
    expiredImageLayers: 1,
    repositoryBlobs: 2,
    repositoryBytes: 3,
    localBytes: 4,
  };
  for (const node of rig.nodes)
    node.handle = (_request, response) => response.end(`{}\n${JSON.stringify({ result })}\n`);
  rig.nodes[2][Symbol.dispose]();
  const answer = await rig.send("POST /varve/gc", '{"dryRun":true}');
  expect(await answer.json()).toEqual({ result: { ...result, localBytes: 8, missingNodes: ["c"] } });
});

test.for([
  [`POST /sandboxes/${ID}/snapshots`, { snapshotID: "s", names: ["n"] }, ["publish", "refresh", "refresh"]],
  [`POST /sandboxes/${ID}/snapshots`, { snapshotID: "s", names: [] }, ["publish"]],
  ["POST /varve/pull", { result: { snapshotID: "s" } }, ["publish", "refresh", "refresh"]],
  ["GET /templates/t/builds/b/status", { buildID: "b", status: "ready" }, ["publish", "refresh", "refresh"]],
  ["GET /templates/t/builds/b/status", { buildID: "b", status: "building" }, []],
] as const)("%s is answered with %j only after %j", async ([route, body, expected]) => {
  await using rig = await startRig();
  const events: string[] = [];
  for (const node of rig.nodes) {
    node.handle = (_request, response) => json(response, 200, body);
    for (const call of ["publish", "refresh"]) node.answers[call] = () => void events.push(call);
  }
  expect(await (await rig.send(route)).json()).toEqual(body);
  expect(events).toEqual(expected);
});

test("a node that dies in the middle of its answer has failed, and the gateway has not", async () => {
  await using rig = await startRig();
  bind(rig, "a");
  rig.nodes[0].handle = ({ socket }, response) => response.writeHead(201).write("{", () => socket.end());
  expect(await outcome(rig.send(`POST /sandboxes/${ID}/snapshots`))).toMatchObject({
    status: 503,
    error_code: "NODE_FAILED",
  });
});

test("a gateway leaves a scheduler that lacks etcd for the next, but not one that has no node to give", async () => {
  const access = { token: TOKEN };
  const schedulers = [new FakeScheduler([]), new FakeScheduler([])];
  await using servers = new AsyncDisposableStack();
  const urls: string[] = [];
  for (const scheduler of schedulers) {
    const options = { scheduler, access, host: "127.0.0.1", port: 0, logger: pino({ enabled: false }) };
    urls.push(`http://127.0.0.1:${servers.use(await serveScheduler(options)).port}`);
  }
  await using remote = new RemoteScheduler(urls, access);
  const place = () => remote.schedule({ memoryMiB: 1, layers: [] }, { exclude: [] });
  await expect(place()).rejects.toMatchObject({ code: "NODE_FULL" });
  const [spare, used] = schedulers.toSorted((a, b) => a.placements - b.placements);
  expect([used.placements, spare.placements]).toEqual([1, 0]);
  used.isDown = true;
  for (let time = 0; time < 2; time++) await expect(place()).rejects.toMatchObject({ code: "NODE_FULL" });
  expect([used.placements, spare.placements]).toEqual([2, 2]);
  spare.isDown = true;
  await expect(place()).rejects.toMatchObject({ code: "CLUSTER_UNAVAILABLE", message: "The scheduler is down." });
});

test("a node's certificate is checked against its own address, whatever host the client names", async () => {
  const [trusted, other] = await Promise.all([selfSignedPem(), selfSignedPem()]);
  await using rig = await startRig({ tls: (id) => (id === "a" ? trusted : other) });
  bind(rig, "a");
  const socket = connect(rig.port, "127.0.0.1");
  socket.write(`GET / HTTP/1.1\r\nHost: 8000-${ID}.example.test\r\nConnection: close\r\n\r\n`);
  expect((await socket.toArray()).join("")).toMatch(/^HTTP\/1.1 200.*"node":"a"/s);
  bind(rig, "b");
  rig.nodes[0].handle = movingTo("b");
  expect(await outcome(rig.send(`DELETE /sandboxes/${ID}`))).toMatchObject({
    error_code: "NODE_UNREACHABLE",
    message: expect.stringContaining("SELF_SIGNED_CERT"),
  });
  expect(rig.nodes[1].seen).toEqual([]);
});

test("a gateway that is stopping fails its health check, and lets an open request end", async () => {
  await using rig = await startRig();
  const arrived = Promise.withResolvers<ServerResponse>();
  rig.nodes[0].handle = (_request, response) => arrived.resolve(response);
  const create = outcome(rig.send(...CREATE));
  const response = await arrived.promise;
  const finished = vi.fn();
  const finishing = rig.gateway.finish(3_600_000).then(finished);
  expect([rig.gateway.isReady, (await rig.send("GET /health")).status]).toEqual([false, 503]);
  expect(finished).not.toHaveBeenCalled();
  json(response, 201, {});
  expect(await create).toEqual({ status: 201 });
  await finishing;
});
