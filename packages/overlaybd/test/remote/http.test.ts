import { expect, test } from "vitest";
import { streamRange } from "../../src/internal.ts";
import { httpBlob, uncachedSource } from "../../src/remote/index.ts";
import { contents, failure, KIB, MIB, noise } from "../support.ts";
import { BlobServer, type Exchange } from "./server.ts";

const BYTES = noise(MIB + 17);

test.each([false, true])("reads any range (the server ignores ranges: %s)", async (ignoresRanges) => {
  const server = await BlobServer.start();
  server.ignoresRanges = ignoresRanges;
  await using source = uncachedSource(server.add("blob", BYTES));
  for (const [position, length] of [
    [0, 1],
    [5, 0],
    [300_000, 70_000],
    [BYTES.length - 3, 3],
    [0, BYTES.length],
  ]) {
    expect((await contents(source, position, length)).equals(BYTES.subarray(position, position + length))).toBe(true);
  }
  await expect(contents(source, BYTES.length - 1, 2)).rejects.toMatchObject(failure("OUT_OF_RANGE"));
});

test("keeps a connection for the next read", async () => {
  const server = await BlobServer.start();
  const ports = new Set<unknown>();
  server.handler = ({ request, serve }) => {
    ports.add(request.socket.remotePort);
    serve();
  };
  await using source = uncachedSource(server.add("blob", BYTES));
  for (let read = 0; read < 20; read++) await contents(source, read * KIB, 200 * KIB);
  expect(ports.size).toBeLessThanOrEqual(2);
});

const FAULTS: Record<string, (exchange: Exchange) => void> = {
  "a reset": ({ request }) => void request.socket.resetAndDestroy(),
  silence: () => {},
  "a 503": ({ response }) => void response.writeHead(503).end(),
  "bytes that are not HTTP": ({ request }) => void request.socket.end("nonsense\r\n\r\n"),
  "a stall in the body": ({ serve }) => serve(1000),
  "a cut in the body": ({ request, serve }) => {
    serve(1000);
    setImmediate(() => request.socket.end());
  },
};

test.each(Object.keys(FAULTS))("outlasts %s", async (fault) => {
  const server = await BlobServer.start();
  server.handler = (exchange) => (server.requests.length <= 2 ? FAULTS[fault](exchange) : exchange.serve());
  await using source = uncachedSource(server.add("blob", BYTES), { stallMs: 300 });
  expect((await contents(source)).equals(BYTES)).toBe(true);
});

test.each(Object.keys(FAULTS))("gives up at the deadline on %s that lasts", async (fault) => {
  const server = await BlobServer.start();
  server.handler = FAULTS[fault];
  await using source = uncachedSource(server.add("blob", BYTES), { stallMs: 100, deadlineMs: 400 });
  await expect(contents(source)).rejects.toMatchObject({
    code: "REMOTE_UNAVAILABLE",
    message: expect.stringMatching(/\/blob: .+ deadline is 0.4 s/),
  });
});

test("names the fault, and not the last attempt that the deadline cut off", async () => {
  const server = await BlobServer.start();
  server.handler = ({ response }) => void (server.requests.length === 1 && response.writeHead(503).end());
  await using source = uncachedSource(server.add("blob", BYTES), { deadlineMs: 2000 });
  await expect(contents(source)).rejects.toThrow(/HTTP 503/);
});

test("an abort between attempts keeps its reason", async () => {
  const server = await BlobServer.start();
  const [controller, reason] = [new AbortController(), new Error("enough")];
  server.handler = ({ response }) => {
    response.writeHead(429, { "retry-after": "30" }).end();
    setTimeout(() => controller.abort(reason), 200);
  };
  await using source = uncachedSource(server.add("blob", BYTES));
  await expect(source.read(0, 1, Buffer.alloc(1), 0, controller.signal)).rejects.toBe(reason);
});

test("goes on from where a download was cut", async () => {
  const server = await BlobServer.start();
  server.handler = ({ serve }) => serve(400 * KIB);
  await using source = uncachedSource(server.add("blob", BYTES), { stallMs: 500 });
  expect((await contents(source)).equals(BYTES)).toBe(true);
  expect(server.requests.at(-1)?.start).toBeGreaterThan(400 * KIB);
});

test("does not count a slow consumer against the server", async () => {
  const server = await BlobServer.start();
  let size = 0;
  for await (const piece of streamRange(server.add("blob", BYTES), 0, BYTES.length, { deadlineMs: 1000 })) {
    if (size === 0) await new Promise((resolve) => setTimeout(resolve, 1200));
    size += piece.length;
  }
  expect([size, server.requests.length]).toEqual([BYTES.length, 1]);
});

test("waits as long as Retry-After asks, and refuses at once a wait past the deadline", async () => {
  const server = await BlobServer.start();
  const times: number[] = [];
  server.handler = ({ response, serve }) =>
    times.push(performance.now()) === 1 ? void response.writeHead(429, { "retry-after": "1" }).end() : serve();
  await using source = uncachedSource(server.add("blob", BYTES));
  await contents(source, 0, 10);
  expect(times[1] - times[0]).toBeGreaterThan(990);

  const tomorrow = new Date(Date.now() + 86_400_000).toUTCString();
  server.handler = ({ response }) => void response.writeHead(429, { "retry-after": tomorrow }).end();
  expect(await server.count(() => expect(contents(source)).rejects.toThrow(/HTTP 429 and asked for a pause/))).toBe(1);
});

test.each([
  [404, {}, /HTTP 404/],
  [416, {}, /fewer than/],
  [206, { "content-range": `bytes 0-9/${BYTES.length}` }, /another range/],
  [206, { "content-range": "bytes 100-109/200" }, /has 200 bytes/],
  [200, { "content-length": "10" }, /has 10 bytes/],
])("refuses %i %j without a retry", async (status, headers, message) => {
  const server = await BlobServer.start();
  server.handler = ({ response }) => void response.writeHead(status, headers).end("0123456789");
  await using source = uncachedSource(server.add("blob", BYTES));
  await expect(contents(source, 100, 10)).rejects.toMatchObject({
    code: "REMOTE_REFUSED",
    message: expect.stringMatching(message),
  });
  expect(server.requests).toHaveLength(1);
});

test("keeps its headers from the target of a redirect, and its query out of errors", async () => {
  const [front, back] = [await BlobServer.start(), await BlobServer.start()];
  const seen: unknown[] = [];
  back.add("blob", BYTES);
  front.handler = ({ request, response }) => {
    seen.push(request.headers.authorization);
    response.writeHead(307, { location: `${back.url}/blob` }).end();
  };
  back.handler = ({ request, serve }) => {
    seen.push(request.headers.authorization);
    serve();
  };
  const blob = httpBlob(`${front.url}/blob?signature=s`, { size: BYTES.length, headers: { authorization: "secret" } });
  expect(await contents(uncachedSource(blob), 7, 9)).toEqual(BYTES.subarray(7, 16));
  expect(seen).toEqual(["secret", undefined]);
  expect(blob.name).toBe(`${front.url}/blob`);
});
