import type { Loader } from "./cached-source.ts";
import type { ChunkStore } from "./chunk-store.ts";
import type { Downloads } from "./downloads.ts";
import { RemoteError } from "./errors.ts";
import type { RemoteBlob } from "./remote-blob.ts";
import { abortable } from "./retry.ts";
import { CHUNK_SIZE, MARKED, NONE, USED } from "./slot-table.ts";
import type { Traffic } from "./traffic.ts";

/** Reads count as sequential once they have gone through this many chunks in a row. */
const SEQUENTIAL_CHUNKS_MIN = 2;
const READ_AHEAD_CHUNKS_MAX = 64;
const PREFETCH_REQUEST_CHUNKS_MAX = 16;

export interface ByteRange {
  readonly position: number;
  readonly length: number;
}

export interface PrefetchOptions {
  /** Counts the chunks as hot at once, so that they outlast scans although nobody has read them yet. */
  readonly protect?: boolean;
  readonly signal?: AbortSignal;
}

/** What all who have a blob open share. */
export interface OpenBlob {
  readonly key: Int32Array;
  readonly downloads: Downloads;
  readonly traffic: Traffic;
}

/** Decides which chunks to fetch for one user of a blob: those it misses, those it will read next, those it lists. */
export class BlobLoader implements Loader {
  readonly key: Int32Array;
  readonly blob: RemoteBlob;
  readonly #store: ChunkStore;
  readonly #downloads: Downloads;
  readonly #traffic: Traffic;
  #release: (() => void) | undefined;

  constructor(store: ChunkStore, blob: RemoteBlob, open: OpenBlob, release: () => void) {
    this.#store = store;
    this.blob = blob;
    this.key = open.key;
    this.#downloads = open.downloads;
    this.#traffic = open.traffic;
    this.#release = release;
  }

  async load(position: number, length: number): Promise<Uint8Array<ArrayBuffer>> {
    const target = new Uint8Array(length);
    const first = Math.floor(position / CHUNK_SIZE);
    const end = Math.ceil((position + length) / CHUNK_SIZE);
    const loads: Promise<void>[] = [];
    let leads = false;
    for (let chunk = first; chunk < end; chunk++) {
      const download = this.#downloads.get(chunk);
      leads ||= download ? (download.flags & MARKED) !== 0 : !this.#isStored(chunk);
      if (download) download.flags &= ~MARKED;
      const skipped = Math.max(0, position - chunk * CHUNK_SIZE);
      const offset = chunk * CHUNK_SIZE + skipped - position;
      loads.push(
        this.#loadChunk(chunk, (bytes) => target.set(bytes.subarray(skipped, skipped + length - offset), offset)),
      );
    }
    if (leads) this.#readAhead(first, end);
    await Promise.all(loads);
    return target;
  }

  /** Gives whole chunks. It reads no further, and takes no turn, since those who hold the turns may wait for it. */
  async chunks(first: number, count: number, fetch: boolean): Promise<Buffer | undefined> {
    const chunks = Array.from({ length: count }, (_, at) => first + at);
    const target = Buffer.allocUnsafe(Math.min(count * CHUNK_SIZE, this.blob.size - first * CHUNK_SIZE));
    const absent = chunks.filter((chunk) => !this.#isStored(chunk));
    if (!fetch && absent.length > 0) return undefined;
    this.#downloads.prefetch(
      this.blob,
      absent.filter((chunk) => !this.#downloads.get(chunk)),
    );
    await Promise.all(chunks.map((chunk, at) => this.#loadChunk(chunk, (bytes) => target.set(bytes, at * CHUNK_SIZE))));
    return target;
  }

  readAhead(chunk: number): void {
    this.#readAhead(chunk, chunk + 1);
  }

  async invalidate(position: number, length: number): Promise<void> {
    const end = Math.min(this.blob.size, position + length);
    for (let chunk = Math.floor(position / CHUNK_SIZE); chunk * CHUNK_SIZE < end; chunk++) {
      this.#store.drop(this.key, chunk);
    }
  }

  /** Fetches ranges in about the order given, several at once, behind reads. */
  async prefetch(ranges: Iterable<ByteRange>, options: PrefetchOptions): Promise<void> {
    const running = new Set<Promise<void>>();
    const failures: unknown[] = [];
    for (const run of prefetchRuns(ranges, this.blob.size)) {
      const turn = await this.#traffic.prefetch(options.signal);
      const fetch = this.#prefetchRun(failures.length > 0 ? [] : run, options.protect ?? false)
        .catch((error) => void failures.push(error))
        .finally(() => {
          turn[Symbol.dispose]();
          running.delete(fetch);
        });
      running.add(fetch);
      if (failures.length > 0) break;
    }
    await abortable(Promise.all(running), options.signal);
    if (failures.length > 0) throw failures[0];
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#release?.();
    this.#release = undefined;
  }

  async #prefetchRun(chunks: number[], protect: boolean): Promise<void> {
    const missing = chunks.filter((chunk) => !this.#isStored(chunk) && !this.#downloads.get(chunk));
    this.#downloads.prefetch(this.blob, missing);
    const outcomes = chunks.map((chunk) => {
      const download = this.#downloads.get(chunk);
      if (protect && download) download.protect = true;
      else if (protect) this.#store.protect(this.#store.table.find(this.key, chunk));
      return download?.outcome.promise;
    });
    const cause = (await Promise.all(outcomes)).find(Boolean);
    if (cause instanceof Error) {
      throw new RemoteError("CACHE_WRITE_FAILED", `Cannot keep ${this.blob.name}: ${cause.message}`, { cause });
    }
  }

  async #loadChunk(chunk: number, reader: (bytes: Uint8Array) => void): Promise<void> {
    const length = Math.min(CHUNK_SIZE, this.blob.size - chunk * CHUNK_SIZE);
    while (this.#isStored(chunk)) {
      const bytes = await this.#store.verified(this.key, chunk, length);
      if (bytes) return reader(bytes);
    }
    for (;;) {
      const download = this.#downloads.get(chunk) ?? this.#downloads.enqueue(this.blob, chunk);
      download.readers.push(reader);
      try {
        await download.outcome.promise;
        return;
      } catch (error) {
        // A refusal of another user's login says nothing about this one's.
        const unavailable = error instanceof RemoteError && error.code === "REMOTE_UNAVAILABLE";
        if (download.blob === this.blob || unavailable) throw error;
      }
    }
  }

  /**
   * The cache itself shows whether a read is sequential, so streams need no state and may hop between threads. The
   * longer the run of chunks that were read before this one, the more is fetched after it. The first of those is
   * marked, and reading it asks for the next stretch while this one still lasts.
   */
  #readAhead(first: number, end: number): void {
    const windowMax = Math.min(READ_AHEAD_CHUNKS_MAX, this.#store.slotCount >>> 4);
    let history = 0;
    while (history < Math.min(first, READ_AHEAD_CHUNKS_MAX) && this.#wasRead(first - history - 1)) history++;
    if (history < SEQUENTIAL_CHUNKS_MIN || this.#downloads.busy || !this.#release) return;
    const isAbsent = (chunk: number): boolean => !this.#isStored(chunk) && !this.#downloads.get(chunk);
    let start = end;
    while (!isAbsent(start)) if (++start > end + windowMax) return;
    const stop = Math.min(start + Math.min(history, windowMax), Math.ceil(this.blob.size / CHUNK_SIZE));
    for (let chunk = start; chunk < stop && isAbsent(chunk); chunk++) {
      this.#downloads.enqueue(this.blob, chunk).flags = chunk === start ? MARKED : 0;
    }
  }

  #wasRead(chunk: number): boolean {
    const slot = this.#store.table.find(this.key, chunk);
    if (slot !== NONE) return (this.#store.table.flags(slot) & USED) !== 0;
    return (this.#downloads.get(chunk)?.readers.length ?? 0) > 0;
  }

  #isStored(chunk: number): boolean {
    return this.#store.table.find(this.key, chunk) !== NONE;
  }
}

/** The chunks under the ranges as runs of neighbours, ordered by when each run is first needed. */
function* prefetchRuns(ranges: Iterable<ByteRange>, size: number): Generator<number[]> {
  const wanted = new Set<number>();
  for (const { position, length } of ranges) {
    const end = length > 0 ? Math.min(size, position + length) : 0;
    for (let chunk = Math.floor(position / CHUNK_SIZE); chunk * CHUNK_SIZE < end; chunk++) wanted.add(chunk);
  }
  for (const chunk of wanted) {
    const run = [chunk];
    while (run.length < PREFETCH_REQUEST_CHUNKS_MAX && wanted.delete(chunk + run.length)) run.push(chunk + run.length);
    wanted.delete(chunk);
    while (run.length < PREFETCH_REQUEST_CHUNKS_MAX && wanted.delete(run[0] - 1)) run.unshift(run[0] - 1);
    yield run;
  }
}
