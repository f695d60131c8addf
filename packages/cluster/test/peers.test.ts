import { hash } from "node:crypto";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import type { IncomingMessage, RequestListener, ServerResponse } from "node:http";
import { createServer } from "node:https";
import type { AddressInfo } from "node:net";
import { type LayerLocation, LayerOpener, PEER_PATH, type PeerSettings } from "@varve/oci-lazy";
import { digestChunks, parseSeal } from "@varve/overlaybd/internal";
import { ChunkCache } from "@varve/overlaybd/remote";
import * as fc from "fast-check";
import { describe, expect, onTestFinished, test } from "vitest";
import { KIB, MIB, noise, scratch } from "../../oci-lazy/test/support/files.ts";
import { serve } from "../../oci-lazy/test/support/proxy.ts";
import { makeCertificate } from "../../oci-lazy/test/support/tokens.ts";
import { TOKEN_HEADER } from "../src/access.ts";
import { type Answerer, peerHandler } from "../src/peers/serve.ts";

const TOKEN = "a-token-of-the-cluster";
const PASSWORD = "a-private-password";
const LAYER = noise(12 * MIB + 1234);
const digestOf = (bytes: Buffer): string => `sha256:${hash("sha256", bytes)}`;

/** A registry with one layer, which counts what it sends of that. */
async function startOrigin({ hasTable = true, ignoresRanges = false } = {}) {
  const { table, seal } = await digestChunks([LAYER]);
  const blobs = new Map((hasTable ? [LAYER, table] : [LAYER]).map((bytes) => [digestOf(bytes), bytes]));
  const origin = { sent: 0, isDown: false };
  const registry = await serve(({ url = "", headers }, response) => {
    const blob = blobs.get(url.split("/").at(-1) ?? "");
    if (!blob || origin.isDown) return void response.writeHead(url === "/v2/" ? 200 : 404).end("{}");
    const [start, last] = ignoresRanges ? [0, blob.length - 1] : (headers.range?.match(/\d+/g) ?? []).map(Number);
    if (blob === LAYER) origin.sent += last + 1 - start;
    if (!ignoresRanges) response.writeHead(206, { "content-range": `bytes ${start}-${last}/${blob.length}` });
    response.end(blob.subarray(start, last + 1));
  });
  const access = { credentials: { username: "robot", password: PASSWORD } };
  const content = { digest: digestOf(LAYER), size: LAYER.length, chunks: seal };
  const location = { type: "registry", registry, repository: "app", ...content, access } as const;
  return Object.assign(origin, { location });
}

async function startNode(
  id: string,
  location: LayerLocation,
  listen = async (to: RequestListener) => `http://${await serve(to)}`,
) {
  const cache = await ChunkCache.open({ directory: scratch()(), limitBytes: 32 * MIB });
  const opener = new LayerOpener(cache);
  onTestFinished(async () => {
    await opener[Symbol.asyncDispose]();
    await cache[Symbol.asyncDispose]();
  });
  const heard: string[] = [];
  const faults: { answer?: Answerer; listener?: RequestListener } = {};
  const handle = peerHandler({ token: TOKEN }, (layer, question) => {
    heard.push(JSON.stringify([layer, question]));
    return faults.answer?.(layer, question) ?? opener.answerPeer(location, question);
  });
  const url = await listen((request: IncomingMessage, response: ServerResponse) => {
    heard.push(request.rawHeaders.join());
    (faults.listener ?? handle)(request, response);
  });
  const meet = (peers: readonly { id: string; url: string }[], more: Partial<PeerSettings> = {}): void =>
    opener.setPeers({ self: id, peers: [...peers], headers: { [TOKEN_HEADER]: TOKEN }, timeoutMs: 20_000, ...more });
  const readsRight = async (): Promise<boolean> => {
    await using source = await opener.open(location);
    const bytes = Buffer.alloc(LAYER.length);
    for (let at = 0; at < bytes.length; at += 256 * KIB)
      await source.read(at, Math.min(256 * KIB, bytes.length - at), bytes, at);
    return bytes.equals(LAYER);
  };
  return { id, url, opener, heard, faults, meet, readsRight };
}

async function startNodes(count: number, location: LayerLocation, more?: Partial<PeerSettings>) {
  const nodes = await Promise.all(Array.from({ length: count }, (_, at) => startNode(`node-${at}`, location)));
  const peers = nodes.map(({ id, url }) => ({ id, url }));
  for (const node of nodes) node.meet(peers, more);
  return nodes;
}

test("a seal vouches for a table of SHA-256 digests, however the bytes come in pieces", async () => {
  const bytes = LAYER.subarray(0, 130 * KIB);
  const table = Buffer.concat(
    [0, 64, 128].map((at) => hash("sha256", bytes.subarray(at * KIB, (at + 64) * KIB), "buffer")),
  );
  const seal = `v1.${hash("sha256", table)}.${hash("sha256", table, "base64url")}`;
  expect(await digestChunks([bytes.subarray(0, 7), bytes.subarray(7, 70_000), bytes.subarray(70_000)])).toEqual({
    table,
    seal,
  });
  expect(parseSeal(seal, bytes.length)).toMatchObject({ digest: digestOf(table), size: 96 });
  expect([parseSeal(seal, 200 * MIB), parseSeal(seal.replace("v1", "v2"), bytes.length)]).toEqual([
    undefined,
    undefined,
  ]);
});

test("three cold nodes read the origin once, and tell each other no login", async () => {
  const origin = await startOrigin();
  const nodes = await startNodes(3, origin.location);
  expect(await Promise.all(nodes.map((node) => node.readsRight()))).toEqual([true, true, true]);
  expect(origin.sent).toBe(LAYER.length);
  expect(await nodes[0].opener.cachedBytes([origin.location])).toEqual([LAYER.length]);
  const heard = nodes.flatMap((node) => node.heard).join();
  expect(heard).toContain(origin.location.digest);
  expect(heard).not.toMatch(new RegExp(`${PASSWORD}|authorization`, "i"));
});

test("a node that has the chunks is found, over TLS, and gives any range as a byte source must", async () => {
  const origin = await startOrigin();
  const files = await makeCertificate(scratch()());
  const [cert, key] = [await readFile(files.certificate, "utf8"), await readFile(files.key)];
  const warm = await startNode("warm", origin.location, async (listener) => {
    const server = createServer({ cert, key }, listener).listen(0, "127.0.0.1");
    onTestFinished(() => server.close().closeAllConnections());
    await once(server, "listening");
    return `https://127.0.0.1:${(server.address() as AddressInfo).port}`;
  });
  await warm.opener.warm([origin.location]);
  const cold = await startNode("cold", origin.location);
  cold.meet([{ id: warm.id, url: warm.url }], { ca: cert });
  origin.sent = 0;

  await using source = await cold.opener.open(origin.location);
  expect(source.tryRead(0, 1, Buffer.alloc(1), 0)).toBe(false);
  const range = fc.tuple(fc.nat(LAYER.length), fc.nat(3 * MIB), fc.nat(9));
  const property = fc.asyncProperty(range, async ([position, wanted, offset]) => {
    const length = Math.min(wanted, LAYER.length - position);
    const target = Buffer.alloc(offset + length + 1);
    await source.read(position, length, target, offset);
    return target.equals(
      Buffer.concat([Buffer.alloc(offset), LAYER.subarray(position, position + length), Buffer.of(0)]),
    );
  });
  await fc.assert(property, { seed: 1, numRuns: 30 });
  await expect(source.read(LAYER.length, 1, Buffer.alloc(1), 0)).rejects.toMatchObject({
    code: "OVERLAYBD_OUT_OF_RANGE",
  });
  await expect(source.read(0, 1, Buffer.alloc(1), 0, AbortSignal.abort())).rejects.toThrow();
  expect([await cold.readsRight(), origin.sent]).toEqual([true, 0]);
});

describe("a faulty peer", () => {
  test.for(["layer", "table"])("that forges a %s poisons nothing, and is not asked again", async (forged) => {
    const origin = await startOrigin();
    const liar = await startNode("liar", origin.location);
    await liar.opener.warm([origin.location]);
    await liar.opener.answerPeer(origin.location, { ask: "fetch", part: "table", first: 0, count: 1 });
    const victim = await startNode("victim", origin.location);
    victim.meet([{ id: liar.id, url: liar.url }]);
    liar.faults.answer = async (_layer, question) => {
      const bytes = await liar.opener.answerPeer(origin.location, question);
      if (bytes && question.ask !== "has" && question.part === forged) bytes[bytes.length - 1] ^= 1;
      return bytes;
    };
    expect(await victim.readsRight()).toBe(true);
    expect(victim.opener.peerStatistics?.forgeries).toBe(1);
    origin.isDown = true;
    expect(await victim.readsRight()).toBe(true);
  });

  const faults: Record<string, RequestListener> = {
    "says nothing": () => {},
    "stops in its answer": (_request, response) => void response.writeHead(200).write("x"),
    "hangs up": (request) => void request.socket.destroy(),
    "never stops": (_request, response) => void response.writeHead(200).write(LAYER),
  };
  test.for(Object.keys(faults))("that %s is asked once", async (fault) => {
    const origin = await startOrigin();
    const [node, faulty] = await startNodes(2, origin.location, { timeoutMs: 300 });
    faulty.faults.listener = faults[fault];
    expect(await node.readsRight()).toBe(true);
    // The one request, and perhaps a ping.
    expect(faulty.heard.length).toBeLessThanOrEqual(2);
    expect(node.opener.peerStatistics?.failures).toBe(1);
  });
});

test("nodes that each take the other for the fetcher do not wait for each other", async () => {
  const origin = await startOrigin();
  const [one, other] = await Promise.all([startNode("a", origin.location), startNode("a", origin.location)]);
  one.meet([{ id: "b", url: other.url }]);
  other.meet([{ id: "b", url: one.url }]);
  expect(await Promise.all([one.readsRight(), other.readsRight()])).toEqual([true, true]);
  expect([one, other].map(({ opener }) => opener.peerStatistics?.failures)).toEqual([0, 0]);
});

test.for([
  ["has no seal", {}, { chunks: undefined }],
  ["has a seal of a later version", {}, { chunks: "v2.anything" }],
  ["has lost its table", { hasTable: false }, {}],
] as const)("a layer that %s comes from its origin", async ([, options, change]) => {
  const origin = await startOrigin(options);
  const [node] = await startNodes(2, { ...origin.location, ...change });
  expect(await node.readsRight()).toBe(true);
  expect(node.opener.peerStatistics).toMatchObject({ peerBytes: 0, failures: 0 });
});

test("an origin that ignores ranges is still read right", async () => {
  const nodes = await startNodes(2, (await startOrigin({ ignoresRanges: true })).location);
  expect(await Promise.all(nodes.map((node) => node.readsRight()))).toEqual([true, true]);
});

test("a request needs the token, and a range of the layer", async () => {
  const { location } = await startOrigin();
  const { url } = await startNode("node", location);
  const status = async (change: object, token = TOKEN): Promise<number> => {
    const body = JSON.stringify({ ask: "fetch", part: "layer", first: 0, count: 1, layer: location, ...change });
    return (await fetch(url + PEER_PATH, { method: "POST", headers: { [TOKEN_HEADER]: token }, body })).status;
  };
  const changes = [{ ask: "read" }, {}, { ask: "read" }, { count: 17 }, { first: 193 }, { first: -1 }];
  const statuses = [await status({}, "another")];
  for (const change of changes) statuses.push(await status(change));
  expect(statuses).toEqual([403, 204, 200, 200, 204, 204, 400]);
});
