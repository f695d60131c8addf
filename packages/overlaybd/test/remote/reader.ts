// Reads random ranges of a blob until it is stopped: as a worker thread over a link, or as a process with a cache.
import { createHash } from "node:crypto";
import { parentPort, workerData } from "node:worker_threads";
import { CacheClient, ChunkCache, httpBlob } from "../../src/remote/index.ts";

const { link, directory, url, size, limitBytes, reads, seed } = workerData ?? JSON.parse(process.argv[2]);
const expected = createHash("shake128", { outputLength: size }).update("0").digest();
const source = link
  ? await new CacheClient(link).open("blob")
  : (await ChunkCache.open({ directory, limitBytes })).source(httpBlob(url, { size }));
const target = Buffer.alloc(100_000);
let hits = 0;
for (let read = 0, state = seed; read < (reads ?? Infinity); read++) {
  state = (state * 48271) % 2147483647;
  const position = state % (size - target.length);
  if (source.tryRead(position, target.length, target, 0)) hits++;
  else await source.read(position, target.length, target, 0);
  if (!target.equals(expected.subarray(position, position + target.length)))
    throw new Error(`Wrong bytes at ${position}`);
  if (!link && read === 50) console.log("busy");
}
parentPort?.postMessage(hits);
