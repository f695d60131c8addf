import { spawn } from "node:child_process";
import { once } from "node:events";
import { readdirSync, readFileSync, statSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { Worker } from "node:worker_threads";
import * as fc from "fast-check";
import { describe, expect, test, vi } from "vitest";
import { type ByteSource, LayerWriter, Stack } from "../../src/index.ts";
import { CacheClient, ChunkCache, httpBlob, type RemoteBlob } from "../../src/remote/index.ts";
import { contents, KIB, MIB, noise, scratch } from "../support.ts";
import { BlobServer, type Exchange } from "./server.ts";

const CHUNK = 64 * KIB;
const READER = join(import.meta.dirname, "reader.ts");

function diskUsage(directory: string): number {
  const sizes = [".", ...readdirSync(directory)].map((name) => statSync(join(directory, name)));
  return sizes.reduce((sum, { size, blocks }) => sum + Math.max(size, 512 * blocks), 0);
}

async function scan(source: ByteSource, step = 16 * KIB): Promise<void> {
  for (let at = 0; at < source.size; at += step) await contents(source, at, Math.min(step, source.size - at));
}

async function holds(source: ByteSource, bytes: Buffer): Promise<boolean> {
  return (await contents(source)).equals(bytes);
}

describe("fetching", () => {
  test("makes one request for concurrent misses on a chunk and its neighbours, and then hits", async () => {
    const server = await BlobServer.start();
    const bytes = noise(4 * MIB);
    await using cache = await ChunkCache.open({ directory: scratch()(), limitBytes: 8 * MIB });
    await using first = cache.source(server.add("blob", bytes));
    await using second = cache.source(server.add("blob", bytes));
    const target = Buffer.alloc(100);
    expect(first.tryRead(10 * CHUNK, 100, target, 0)).toBe(false);
    const positions = [10, 10.5, 10, 12, 11, 10.25].map((chunk) => chunk * CHUNK);
    const reads = await Promise.all(positions.map((position, at) => contents(at % 2 ? first : second, position, 100)));
    expect(reads).toEqual(positions.map((position) => bytes.subarray(position, position + 100)));
    expect(server.requests[0]).toMatchObject({ start: 10 * CHUNK });
    expect(server.requests[0].end).toBeGreaterThanOrEqual(13 * CHUNK);
    expect(server.requests).toHaveLength(1);
    expect(second.tryRead(11 * CHUNK - 50, 100, target, 0)).toBe(true);
    expect(target).toEqual(bytes.subarray(11 * CHUNK - 50, 11 * CHUNK + 50));
  });

  test("reads ahead of a sequential reader, and fetches nothing extra for a random one", async () => {
    const server = await BlobServer.start();
    await using cache = await ChunkCache.open({ directory: scratch()(), limitBytes: 128 * MIB });
    await using random = cache.source(server.add("random", noise(16 * MIB)));
    for (const chunk of [200, 7, 90, 31, 150]) await contents(random, chunk * CHUNK + 5, 4096);
    expect(server.requests.map(({ start, end }) => end - start)).toEqual(Array(5).fill(CHUNK));

    await using sequential = cache.source(server.add("sequential", noise(16 * MIB)));
    expect(await server.count(() => scan(sequential))).toBeLessThan(25);
    expect(server.requests.slice(5).reduce((sum, { start, end }) => sum + end - start, 0)).toBe(16 * MIB);
  });

  test("downloads a blob about once from a server that ignores ranges", async () => {
    const server = await BlobServer.start();
    server.ignoresRanges = true;
    const bytes = noise(3 * MIB + 5);
    await using cache = await ChunkCache.open({ directory: scratch()(), limitBytes: 16 * MIB });
    await using source = cache.source(server.add("blob", bytes));
    for (const position of [2 * MIB, 5, 3 * MIB, MIB]) {
      expect(await contents(source, position, 5)).toEqual(bytes.subarray(position, position + 5));
    }
    expect(await holds(source, bytes)).toBe(true);
    expect(server.requests).toHaveLength(2);
  });

  test.each([false, true])("matches the blobs under eviction (the server ignores ranges: %s)", async (ignores) => {
    const server = await BlobServer.start();
    server.ignoresRanges = ignores;
    const directory = scratch()();
    const blobs = [1, CHUNK, MIB + 1, 3 * MIB - 7].map((size, seed) => noise(size, seed));
    await using cache = await ChunkCache.open({ directory, limitBytes: MIB });
    const sources = blobs.map((bytes, index) => cache.source(server.add(`${index}`, bytes)));
    const read = fc.record({ blob: fc.nat(3), position: fc.nat(3 * MIB), length: fc.nat(2 * MIB), drop: fc.boolean() });
    await fc.assert(
      fc.asyncProperty(fc.array(read, { maxLength: 6 }), async (reads) => {
        await Promise.all(
          reads.map(async ({ blob, position, length, drop }) => {
            const start = position % blobs[blob].length;
            const expected = blobs[blob].subarray(start, start + length);
            expect((await contents(sources[blob], start, expected.length)).equals(expected)).toBe(true);
            if (drop) await sources[blob].invalidate?.(start, CHUNK);
          }),
        );
        expect(diskUsage(directory)).toBeLessThanOrEqual(MIB);
        expect(cache.usedBytes).toBeLessThanOrEqual(MIB);
      }),
      { seed: 4, numRuns: 40 },
    );
  });

  test.each([0, 257, 1536, 2100, 500 * KIB, -1600])("fetches a chunk again that is damaged at byte %i", async (at) => {
    const path = scratch();
    const data = noise(MIB);
    await using writer = await LayerWriter.create(path("layer"), { size: MIB, tar: true });
    await writer.write(0, data);
    await writer.finish();
    const layer = readFileSync(path("layer"));
    const server = await BlobServer.start();
    await using cache = await ChunkCache.open({ directory: path("cache"), limitBytes: 8 * MIB });
    const start = at < 0 ? layer.length + at : at;
    const blob = server.add("layer", Buffer.from(layer).fill(7, start, start + 100));
    await cache.prefetch(blob, [{ position: 0, length: blob.size }]);
    server.add("layer", layer);
    await using stack = await Stack.open([cache.source(blob)]);
    expect(await holds(stack, data)).toBe(true);
  });
});

describe("a server that fails", () => {
  test("fails only the reads that need it, and serves them once it is back", async () => {
    const [failing, sound] = [await BlobServer.start(), await BlobServer.start()];
    const bytes = noise(8 * MIB);
    await using cache = await ChunkCache.open({ directory: scratch()(), limitBytes: 32 * MIB, deadlineMs: 1500 });
    await using source = cache.source(failing.add("blob", bytes));
    await using other = cache.source(sound.add("blob", bytes));
    await contents(source, 0, 100);
    failing.handler = () => {};
    // More than may be in flight, so that some wait their turn.
    const stalled = Promise.allSettled(
      Array.from({ length: 60 }, (_, at) => contents(source, (2 * at + 2) * CHUNK, 1)),
    );
    expect(await contents(source, 50, 100)).toEqual(bytes.subarray(50, 150));
    expect(await contents(other, 2 * CHUNK, 100)).toEqual(bytes.subarray(2 * CHUNK, 2 * CHUNK + 100));
    expect(await stalled).toMatchObject(Array(60).fill({ reason: { code: "REMOTE_UNAVAILABLE" } }));
    failing.handler = ({ serve }) => serve();
    expect(await contents(source, 2 * CHUNK, 100)).toEqual(bytes.subarray(2 * CHUNK, 2 * CHUNK + 100));
  });

  test("does not fail one user's read for the refusal of another's login", async () => {
    const server = await BlobServer.start();
    const bytes = noise(CHUNK);
    server.add("allowed", bytes);
    const blobAt = (path: string): RemoteBlob => httpBlob(`${server.url}/${path}`, { size: CHUNK, id: "same" });
    await using cache = await ChunkCache.open({ directory: scratch()(), limitBytes: MIB });
    const reads = ["refused", "allowed"].map((path) => holds(cache.source(blobAt(path)), bytes));
    expect(await Promise.allSettled(reads)).toMatchObject([{ reason: { code: "REMOTE_REFUSED" } }, { value: true }]);
  });

  test("lets a reader give up without harm to the others or to its buffer", async () => {
    const server = await BlobServer.start();
    const held = Promise.withResolvers<Exchange>();
    server.handler = held.resolve;
    const bytes = noise(CHUNK);
    await using cache = await ChunkCache.open({ directory: scratch()(), limitBytes: MIB });
    await using source = cache.source(server.add("blob", bytes));
    const [leaving, target] = [new AbortController(), Buffer.alloc(10)];
    const [left, stayed] = [source.read(0, 10, target, 0, leaving.signal), holds(source, bytes)];
    leaving.abort(new Error("enough"));
    await expect(left).rejects.toThrow("enough");
    (await held.promise).serve();
    expect([await stayed, target]).toEqual([true, Buffer.alloc(10)]);
  });

  test("fails waiting reads when the cache closes", async () => {
    const server = await BlobServer.start();
    server.handler = () => {};
    const cache = await ChunkCache.open({ directory: scratch()(), limitBytes: MIB });
    const reading = expect(contents(cache.source(server.add("blob", noise(10))))).rejects.toMatchObject({
      code: "CACHE_CLOSED",
    });
    await cache[Symbol.asyncDispose]();
    await reading;
  });
});

describe("eviction", () => {
  test("keeps the hot set through a scan of many times the cache, and through a restart", async () => {
    const server = await BlobServer.start();
    const options = { directory: scratch()(), limitBytes: 8 * MIB };
    const [hot, large] = [server.add("hot", noise(4 * MIB)), server.add("large", noise(40 * MIB))];
    for (const isFirstRun of [true, false]) {
      await using cache = await ChunkCache.open(options);
      await using source = cache.source(hot);
      if (isFirstRun) for (let pass = 0; pass < 2; pass++) await scan(source);
      await scan(cache.source(large));
      await scan(source);
    }
    const fetched = server.requests.filter(({ path }) => path === "/hot");
    expect(fetched.reduce((sum, { start, end }) => sum + end - start, 0)).toBe(4 * MIB);
  });

  test("gives up the oldest chunks first", async () => {
    const server = await BlobServer.start();
    await using cache = await ChunkCache.open({ directory: scratch()(), limitBytes: MIB });
    const sources = Array.from({ length: 20 }, (_, index) => cache.source(server.add(`${index}`, noise(CHUNK, index))));
    for (const source of sources) await contents(source);
    const cached = sources.map((source) => source.tryRead(0, 1, Buffer.alloc(1), 0));
    expect(cached).toEqual([...Array(5).fill(false), ...Array(15).fill(true)]);
  });

  test("lets a new working set take the place of an old one", async () => {
    const server = await BlobServer.start();
    await using cache = await ChunkCache.open({ directory: scratch()(), limitBytes: 8 * MIB });
    for (const name of ["old", "new"]) {
      await using source = cache.source(server.add(name, noise(5 * MIB)));
      for (let pass = 0; pass < 6; pass++) await scan(source, CHUNK);
      expect(await server.count(() => scan(source, CHUNK))).toBe(0);
    }
  });
});

describe("prefetching", () => {
  test("joins neighbouring ranges and skips what is cached", async () => {
    const server = await BlobServer.start();
    const blob = server.add("blob", noise(4 * MIB));
    await using cache = await ChunkCache.open({ directory: scratch()(), limitBytes: 8 * MIB });
    const ranges = [31, 5, 30, 6, 32, 5, 900].map((chunk) => ({ position: chunk * CHUNK + 9, length: 100 }));
    await cache.prefetch(blob, ranges);
    await cache.prefetch(blob, ranges);
    const fetched = server.requests.map(({ start, end }) => [start / CHUNK, end / CHUNK]);
    expect(fetched.sort()).toEqual([
      [30, 33],
      [5, 7],
    ]);
  });

  test("runs in parallel, lets a read pass, and slows down while that waits", async () => {
    const server = await BlobServer.start();
    const held: Exchange[] = [];
    server.handler = (exchange) => void held.push(exchange);
    const blob = server.add("blob", noise(16 * MIB));
    await using cache = await ChunkCache.open({ directory: scratch()(), limitBytes: 32 * MIB });
    const ranges = Array.from({ length: 100 }, (_, at) => ({ position: 2 * at * CHUNK, length: 1 }));
    const prefetching = cache.prefetch(blob, ranges);
    await vi.waitUntil(() => held.length === 24, 30_000);
    const reading = contents(cache.source(blob), 198 * CHUNK, 1);
    await vi.waitUntil(() => held.length === 25, 30_000);
    expect(server.requests[24].start).toBe(198 * CHUNK);

    for (const exchange of held.splice(0, 24)) exchange.serve();
    await vi.waitUntil(() => held.length >= 7 && cache.usedBytes >= 24 * CHUNK, 30_000);
    expect(held).toHaveLength(7);
    server.handler = ({ serve }) => serve();
    for (const exchange of held) exchange.serve();
    await Promise.all([reading, prefetching]);
    expect(server.requests).toHaveLength(100);
  });

  test("keeps what it protects in a cache that is full of hot chunks", async () => {
    const server = await BlobServer.start();
    await using cache = await ChunkCache.open({ directory: scratch()(), limitBytes: 101 * CHUNK });
    const whole = (blob: RemoteBlob) => [{ position: 0, length: blob.size }];
    const [hot, cold, warmed] = [70, 30, 60].map((chunks) => server.add(`${chunks}`, noise(chunks * CHUNK)));
    await cache.prefetch(hot, whole(hot), { protect: true });
    for (let pass = 0; pass < 2; pass++) await scan(cache.source(hot), CHUNK);
    await cache.prefetch(cold, whole(cold));
    await cache.prefetch(warmed, whole(warmed), { protect: true });
    expect([hot, warmed].map((blob) => cache.holds(blob))).toEqual([false, true]);
  });

  test("reports a failure, and stops", async () => {
    const server = await BlobServer.start();
    await using cache = await ChunkCache.open({ directory: scratch()(), limitBytes: MIB });
    const missing = httpBlob(`${server.url}/missing`, { size: 1024 * MIB });
    await expect(cache.prefetch(missing, [{ position: 0, length: missing.size }])).rejects.toThrow(/404/);
    expect(server.requests.length).toBeLessThan(50);
  });
});

describe("on disk", () => {
  const DAMAGE: Record<string, (chunks: string, index: string) => void> = {
    "a flipped bit": (chunks) => writeFileSync(chunks, readFileSync(chunks).fill("x", 70_000, 70_001)),
    "lost data": (chunks) => truncateSync(chunks, 100_000),
    "a torn index": (_, index) => truncateSync(index, 100),
    "an index of noise": (_, index) =>
      writeFileSync(
        index,
        noise(4096).map((byte) => byte & 1),
      ),
    "records that name the wrong slots": (_, index) => writeFileSync(index, readFileSync(index).subarray(32)),
  };

  test.each(["nothing", ...Object.keys(DAMAGE)])("serves the right bytes after a restart with %s", async (damage) => {
    const server = await BlobServer.start();
    const options = { directory: scratch()(), limitBytes: 4 * MIB };
    const bytes = noise(MIB + 3);
    const readAll = async (): Promise<void> => {
      await using cache = await ChunkCache.open(options);
      expect(await holds(cache.source(server.add("blob", bytes)), bytes)).toBe(true);
    };
    await readAll();
    DAMAGE[damage]?.(join(options.directory, "chunks.v1"), join(options.directory, "index.v1"));
    expect((await server.count(readAll)) === 0).toBe(damage === "nothing");
    expect(await server.count(readAll)).toBe(0);
  });

  test("is sound after kill -9, and keeps what it had", async () => {
    const server = await BlobServer.start();
    const bytes = noise(4 * MIB);
    const blob = server.add("blob", bytes);
    const options = { directory: scratch()(), limitBytes: 2 * MIB };
    for (let seed = 1; seed <= 3; seed++) {
      const settings = JSON.stringify({ ...options, url: blob.name, size: blob.size, seed });
      const child = spawn(process.execPath, [READER, settings], { stdio: ["ignore", "pipe", "inherit"] });
      const exited = once(child, "exit");
      await Promise.race([once(child.stdout, "data"), exited]);
      child.kill("SIGKILL");
      expect(await exited).toEqual([null, "SIGKILL"]);
    }
    await using cache = await ChunkCache.open(options);
    expect(cache.usedBytes).toBeGreaterThan(MIB);
    expect(await holds(cache.source(blob), bytes)).toBe(true);
  });

  test("goes on caching in the room that it has when the disk takes no more", async () => {
    const server = await BlobServer.start();
    const blob = server.add("blob", noise(MIB));
    const options = {
      directory: scratch()(),
      limitBytes: 8 * MIB,
      url: blob.name,
      size: blob.size,
      seed: 1,
      reads: 200,
    };
    const args = [`--fsize=${14 * CHUNK}`, process.execPath, READER, JSON.stringify(options)];
    const env = { ...process.env, NODE_DISABLE_COMPILE_CACHE: "1" };
    expect(await once(spawn("prlimit", args, { env, stdio: ["ignore", "ignore", "inherit"] }), "exit")).toEqual([
      0,
      null,
    ]);
    expect(server.requests.length).toBeGreaterThan(16);
    expect(server.requests.length).toBeLessThan(150);
  });

  test("shrinks to a lower limit", async () => {
    const server = await BlobServer.start();
    const directory = scratch()();
    const bytes = noise(4 * MIB);
    for (const limitBytes of [8 * MIB, MIB]) {
      await using cache = await ChunkCache.open({ directory, limitBytes });
      expect(diskUsage(directory)).toBeLessThanOrEqual(MIB);
      expect(await holds(cache.source(server.add("blob", bytes)), bytes)).toBe(true);
    }
  });

  test("refuses a second user, and a limit out of range", async () => {
    const directory = scratch()();
    await using _ = await ChunkCache.open({ directory, limitBytes: MIB });
    await expect(ChunkCache.open({ directory, limitBytes: MIB })).rejects.toMatchObject({ code: "CACHE_IN_USE" });
    await expect(ChunkCache.open({ directory, limitBytes: 1000 })).rejects.toMatchObject({ code: "CACHE_LIMIT" });
  });
});

describe("from other threads", () => {
  async function readFromWorkers(limitBytes: number): Promise<BlobServer> {
    const server = await BlobServer.start();
    const blob = server.add("blob", noise(3 * MIB));
    await using cache = await ChunkCache.open({ directory: scratch()(), limitBytes });
    const hits = await Promise.all(
      [1, 2, 3].map(async (seed) => {
        const link = cache.link(() => blob);
        const workerData = { link, size: blob.size, reads: 500, seed };
        return (await once(new Worker(READER, { workerData, transferList: [link.port] }), "message"))[0];
      }),
    );
    expect(Math.min(...hits)).toBeGreaterThan(50);
    return server;
  }

  test("fetches each chunk once for all of them", async () => {
    const { requests } = await readFromWorkers(8 * MIB);
    expect(requests.reduce((sum, { start, end }) => sum + end - start, 0)).toBeLessThanOrEqual(3 * MIB);
  });

  test("never shows them a slot that is being reused", async () => {
    expect((await readFromWorkers(2 * MIB)).requests.length).toBeGreaterThan(200);
  });

  test("passes errors on with their codes", async () => {
    const server = await BlobServer.start();
    const cache = await ChunkCache.open({ directory: scratch()(), limitBytes: MIB });
    using client = new CacheClient<string>(
      cache.link((name: string) => httpBlob(`${server.url}/${name}`, { size: 9 })),
    );
    await using source = await client.open("missing");
    await expect(contents(source)).rejects.toMatchObject({ code: "REMOTE_REFUSED" });
    await cache[Symbol.asyncDispose]();
    await expect(contents(source)).rejects.toMatchObject({ code: "CACHE_CLOSED" });
  });
});
