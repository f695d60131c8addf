import { createHash, randomBytes } from "node:crypto";
import { on, once } from "node:events";
import { readFile } from "node:fs/promises";
import { get } from "node:http";
import { connect } from "node:net";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { Sandbox } from "e2b";
import { afterAll, beforeAll, expect, test } from "vitest";
import { selfSignedPem } from "../../../../test/support/certificate.ts";
import { eventually, forkOf } from "../../../../test/support/guests.ts";
import { TestServer } from "../../../../test/support/server.ts";
import { createSubject, type RawRequest, type Reply, routing, type Subject, send } from "../envd/support.ts";

let server: TestServer;
let subject: Subject;
let sandbox: Sandbox;

const headersOf = (target: Sandbox, port = 8000): Record<string, string> => ({
  ...routing(target, port),
  "e2b-traffic-access-token": target.trafficAccessToken ?? "",
});
const ask = (path: string, request: RawRequest = {}, target = sandbox): Promise<Reply> =>
  send(server, path, { ...request, headers: { ...headersOf(target), ...request.headers } });
const seen = async (reply: Promise<Reply>) => JSON.parse((await reply).body);
const statusForAgentEnv = async (id: string): Promise<number> =>
  (await send(server, "/proxy/", { headers: { "x-agentenv-sandbox-id": id, "x-agentenv-target-port": "8000" } }))
    .status;

beforeAll(async () => {
  server = await TestServer.start();
  const lifecycle = { onTimeout: "pause", autoResume: true } as const;
  subject = await createSubject(server, {
    network: { allowPublicTraffic: false, httpsPorts: [8443, 8080] },
    lifecycle,
  });
  ({ sandbox } = subject);
  await sandbox.files.write("server.pem", (await selfSignedPem()).pem);
  await sandbox.files.write("server.py", await readFile(join(import.meta.dirname, "guest_server.py"), "utf8"));
  await (await sandbox.commands.run("python server.py", { background: true, timeoutMs: 0 })).disconnect();
  await eventually(async () => expect((await ask("/")).status).toBe(201));
});
afterAll(async () => {
  await server?.[Symbol.asyncDispose]();
  expect(server.log).not.toMatch(/request to a sandbox failed|Warning/);
});

test("a port is reached by headers, by its host name and under /proxy, with the path untouched", async () => {
  const path = "/a%2Fb/../c?d=%20&e";
  const token = { "e2b-traffic-access-token": sandbox.trafficAccessToken };
  const host = sandbox.getHost(8000);
  const agentEnv = { ...token, "x-agentenv-sandbox-id": sandbox.sandboxId, "x-agentenv-target-port": "8006" };
  expect(await seen(ask(path))).toMatchObject({ path, host: sandbox.sandboxId });
  expect(await seen(send(server, `/proxy${path}`, { headers: agentEnv }))).toMatchObject({ path });
  expect(await seen(send(server, "/proxy/sandboxes", { headers: { ...token, host } }))).toMatchObject({
    path: "/proxy/sandboxes",
    headers: { host, "x-forwarded-host": host, "x-forwarded-proto": "http" },
  });
  expect((await ask("/")).headers["set-cookie"]).toEqual(["a=1", "b=2"]);
  expect((await send(server, "/proxy/a")).status).toBe(400);
});

test.each([
  ["POST", {}],
  ["DELETE", { "transfer-encoding": "chunked" }],
  ["GET", { "content-length": 1 << 20, connection: "content-length" }],
])("a %s keeps its body with %o", async (method, headers) => {
  const body = randomBytes(1 << 20);
  expect(await seen(ask("/", { method, headers, body }))).toMatchObject({
    method,
    md5: createHash("md5").update(body).digest("hex"),
  });
});

test("our keys and tokens never reach the guest, and its own do", async () => {
  const ours = {
    "x-api-key": server.apiKey,
    authorization: `Bearer ${server.apiKey}`,
    "x-access-token": subject.accessToken,
  };
  const { body } = await ask("/", { headers: ours });
  for (const secret of [server.apiKey, subject.accessToken, sandbox.trafficAccessToken, "e2b-"])
    expect(body).not.toContain(secret);
  const theirs = { "x-api-key": "theirs", authorization: "Bearer theirs", "x-access-token": "theirs" };
  expect((await seen(ask("/", { headers: theirs }))).headers).toMatchObject(theirs);
});

test("events arrive as they are sent, and the guest learns when their reader leaves", async () => {
  const [reply] = await once(get(`${server.url}/events`, { headers: headersOf(sandbox) }), "response");
  expect(`${await once(reply, "data")}`).toBe("data: first\n\n");
  reply.destroy();
  await eventually(async () => expect(await sandbox.files.exists("/tmp/client-left")).toBe(true));
});

test("a port that is listed in httpsPorts is reached over TLS, whatever its certificate", async () => {
  const headers = headersOf(sandbox, 8443);
  const body = randomBytes(1 << 20);
  expect((await seen(ask("/", { headers, body }))).md5).toBe(createHash("md5").update(body).digest("hex"));
  for (const path of ["/a", "/last", "/b"]) expect(await seen(ask(path, { headers }))).toMatchObject({ path });
  expect((await seen(ask("/", { headers: headersOf(sandbox, 8080) }))).message).toContain("port is not open");
});

test("maskRequestHost is the host that the guest sees, and a plain server on a port for TLS is named", async () => {
  const { snapshotId } = await sandbox.createSnapshot();
  const network = { maskRequestHost: ["app.test:$", "{PORT}"].join(""), httpsPorts: [8006] };
  const masked = await Sandbox.create(snapshotId, { ...server.sdk, network });
  const host = masked.getHost(8000);
  const { headers } = await seen(send(server, "/", { headers: { host } }));
  expect(headers).toMatchObject({ host: "app.test:8000", "x-forwarded-host": host });
  expect(await seen(send(server, "/", { headers: routing(masked, 8006) }))).toMatchObject({
    code: 502,
    message: expect.stringContaining("httpsPorts"),
  });
  await masked.pause({ keepMemory: false });
  expect(await statusForAgentEnv(masked.sandboxId)).toBe(410);
  expect((await send(server, "/proxy/", { headers: routing(masked, 8000) })).status).toBe(502);
  await masked.kill();
});

test.each([8000, 8443])("a WebSocket carries messages both ways on port %i", async (port) => {
  const socket = new WebSocket(`ws://127.0.0.1:${server.port}/websocket`, { headers: headersOf(sandbox, port) });
  const [messages, closed] = [on(socket, "message"), once(socket, "close").catch(() => {})];
  expect((await messages.next()).value[0].data).toBe("hello");
  socket.send("quiet");
  expect((await messages.next()).value[0].data).toBe("QUIET");
  await closed;
});

test("an upgrade that the guest refuses leaves no way past the proxy", async () => {
  const lines = Object.entries({ ...headersOf(sandbox), host: "a", connection: "upgrade", upgrade: "other" });
  const socket = connect(server.port, "127.0.0.1");
  socket.write(
    `GET /first HTTP/1.1\r\n${lines.map((line) => `${line.join(": ")}\r\n`).join("")}\r\nGET /second HTTP/1.1\r\n\r\n`,
  );
  const answer = await text(socket);
  expect(answer).toMatch(/^HTTP\/1.1 201 .*"\/first"/s);
  expect(answer).not.toContain("/second");
});

test("failures get E2B's replies", async () => {
  const { sandboxId } = sandbox;
  expect(await seen(ask("/", { headers: { "e2b-sandbox-port": "9" } }))).toEqual({
    ...{ code: 502, message: "The sandbox is running but port is not open", sandboxId, port: 9 },
  });
  const unknown = "a".repeat(20);
  expect(await seen(send(server, "/", { headers: { host: `80-${unknown}.localhost` } }))).toEqual({
    ...{ code: 502, message: "The sandbox was not found", sandboxId: unknown },
  });
  expect(await statusForAgentEnv(unknown)).toBe(404);
  for (const path of ["/garbage", "/silence"]) expect(await seen(ask(path))).toMatchObject({ code: 502, port: 8000 });
  await expect(ask("/cut")).rejects.toThrow(/aborted|hang up/);
});

test("a connection that the guest closes unannounced costs no request", async () => {
  for (let round = 0; round < 20; round++) expect((await ask("/last")).status).toBe(201);
});

test("a port that was open is reported as closed once its server has gone", async () => {
  const oneReply = `import socket; s = socket.create_server(("127.0.0.1", 8001)); c = s.accept()[0]; s.close()
c.recv(9999); c.sendall(b"HTTP/1.0 204 OK\\r\\n\\r\\n")`;
  await sandbox.commands.run(`python -Sc '${oneReply}'`, { background: true, timeoutMs: 0 });
  const request = { headers: headersOf(sandbox, 8001) };
  await eventually(async () => expect((await ask("/", request)).status).toBe(204));
  expect((await seen(ask("/", request))).message).toContain("port is not open");
});

test("no connection is shared between sandboxes, even copies of one", async () => {
  const [child] = await forkOf(sandbox, 1);
  for (const target of [sandbox, child, sandbox, child])
    expect((await seen(ask("/", {}, target))).host).toBe(target.sandboxId);
  await child.kill();
});

test("traffic wakes a paused sandbox, but only with the token", async () => {
  await sandbox.pause();
  for (const token of ["", "wrong"]) {
    expect((await ask("/", { headers: { "e2b-traffic-access-token": token } })).status).toBe(403);
  }
  expect((await sandbox.getInfo()).state).toBe("paused");
  expect((await ask("/")).status).toBe(201);
});
