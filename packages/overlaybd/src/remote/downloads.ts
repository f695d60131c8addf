import { setMaxListeners } from "node:events";
import type { ChunkStore } from "./chunk-store.ts";
import { RemoteError } from "./errors.ts";
import { type RemoteBlob, streamRange } from "./remote-blob.ts";
import type { RetryPolicy } from "./retry.ts";
import { CHUNK_SIZE } from "./slot-table.ts";
import type { Traffic } from "./traffic.ts";

const REQUESTS_MAX = 32;
const REQUEST_CHUNKS_MAX = 64;

/** A chunk that is on its way. */
export interface Download {
  readonly chunk: number;
  /** Whose login fetches it. */
  readonly blob: RemoteBlob;
  readonly since: number;
  /** Each is lent the chunk's bytes as they arrive. */
  readonly readers: ((bytes: Uint8Array) => void)[];
  /** Resolves with the reason if the chunk arrived but could not be kept. */
  readonly outcome: PromiseWithResolvers<unknown>;
  /** The slot's first flags. */
  flags: number;
  protect: boolean;
}

/** Fetches one blob's chunks into the store: each once however many ask, and neighbours in one request. */
export class Downloads {
  readonly #store: ChunkStore;
  readonly #key: Int32Array;
  readonly #traffic: Traffic;
  readonly #policy: RetryPolicy;
  readonly #pending = new Map<number, Download>();
  readonly #closing = new AbortController();
  #queue: Download[] = [];
  #requests = 0;
  #scheduled = false;
  #progressAt = 0;
  /** The server ignores ranges, so one request at a time goes through the blob and serves whatever it passes. */
  #sweeping = false;

  constructor(store: ChunkStore, key: Int32Array, traffic: Traffic, policy: RetryPolicy) {
    this.#store = store;
    this.#key = key;
    this.#traffic = traffic;
    this.#policy = policy;
    setMaxListeners(0, this.#closing.signal);
  }

  get busy(): boolean {
    return this.#requests >= REQUESTS_MAX;
  }

  get(chunk: number): Download | undefined {
    return this.#pending.get(chunk);
  }

  /** Asks for a chunk that is not pending. The request waits a turn of the event loop for its neighbours. */
  enqueue(blob: RemoteBlob, chunk: number): Download {
    const download = this.#create(blob, chunk);
    this.#queue.push(download);
    this.#schedule();
    return download;
  }

  /** Asks at once for ascending chunks that are not pending, outside the count of reads. */
  prefetch(blob: RemoteBlob, chunks: number[]): Download[] {
    if (this.#sweeping) return chunks.map((chunk) => this.enqueue(blob, chunk));
    const downloads = chunks.map((chunk) => this.#create(blob, chunk));
    for (const run of adjacentRuns(downloads)) void this.#fetch(run);
    return downloads;
  }

  close(reason: Error): void {
    this.#closing.abort(reason);
    this.#fail([...this.#pending.values()], reason);
  }

  #create(blob: RemoteBlob, chunk: number): Download {
    this.#closing.signal.throwIfAborted();
    const outcome = Promise.withResolvers<unknown>();
    // Nobody waits for read-ahead.
    outcome.promise.catch(() => undefined);
    const download = { chunk, blob, since: performance.now(), readers: [], outcome, flags: 0, protect: false };
    this.#pending.set(chunk, download);
    return download;
  }

  #schedule(): void {
    if (this.#scheduled || this.#queue.length === 0) return;
    this.#scheduled = true;
    setImmediate(() => {
      this.#scheduled = false;
      this.#dispatch();
    });
  }

  #dispatch(): void {
    const queue = this.#queue.filter((download) => this.#isPending(download)).sort((a, b) => a.chunk - b.chunk);
    const runs = this.#sweeping && queue.length > 0 ? [queue] : adjacentRuns(queue);
    runs.sort((a, b) => oldest(a) - oldest(b));
    const started = runs.splice(0, Math.max(0, (this.#sweeping ? 1 : REQUESTS_MAX) - this.#requests));
    this.#queue = runs.flat();
    for (const run of started) void this.#read(run);
  }

  async #read(run: Download[]): Promise<void> {
    using _turn = this.#traffic.read();
    this.#requests++;
    await this.#fetch(run);
    this.#requests--;
    this.#schedule();
  }

  async #fetch(run: Download[]): Promise<void> {
    const { blob } = run[0];
    const sweep = this.#sweeping;
    const start = sweep ? 0 : run[0].chunk * CHUNK_SIZE;
    const end = sweep ? blob.size : Math.min(blob.size, start + run.length * CHUNK_SIZE);
    const pieces = streamRange(blob, start, end - start, {
      ...this.#policy,
      signal: this.#closing.signal,
      since: Math.max(oldest(run), this.#progressAt),
      onRangeIgnored: () => {
        this.#sweeping = true;
        if (!sweep) throw new RemoteError("REMOTE_REFUSED", `${blob.name}: the server ignores ranges`);
      },
    });
    // Going on past what was asked for pays only if the rest will stay in the cache.
    const stopEarly = sweep && blob.size > (this.#store.slotCount * CHUNK_SIZE) / 2;
    try {
      let chunk = start / CHUNK_SIZE;
      for await (const bytes of inChunks(pieces)) {
        this.#closing.signal.throwIfAborted();
        this.#arrive(chunk++, bytes);
        if (stopEarly && this.#pending.size === 0) break;
      }
    } catch (error) {
      if (this.#sweeping === sweep) return this.#fail(run, error);
      for (const download of run) this.#queue.push(download);
      this.#schedule();
    }
  }

  #arrive(chunk: number, bytes: Uint8Array): void {
    this.#progressAt = performance.now();
    const download = this.#pending.get(chunk);
    this.#pending.delete(chunk);
    let notKept: unknown;
    try {
      this.#store.put(this.#key, chunk, bytes, download?.flags ?? 0, download?.protect ?? false);
    } catch (error) {
      notKept = error;
    }
    for (const reader of download?.readers ?? []) reader(bytes);
    download?.outcome.resolve(notKept);
  }

  #fail(downloads: Download[], error: unknown): void {
    for (const download of downloads) {
      if (!this.#isPending(download)) continue;
      this.#pending.delete(download.chunk);
      download.outcome.reject(error);
    }
  }

  #isPending(download: Download): boolean {
    return this.#pending.get(download.chunk) === download;
  }
}

function oldest(run: Download[]): number {
  return run.reduce((since, download) => Math.min(since, download.since), Infinity);
}

function adjacentRuns(ascending: Download[]): Download[][] {
  const runs: Download[][] = [];
  for (const download of ascending) {
    const run = runs.at(-1);
    if (run && run.length < REQUEST_CHUNKS_MAX && run[0].chunk + run.length === download.chunk) run.push(download);
    else runs.push([download]);
  }
  return runs;
}

/** Cuts a stream into chunks, each valid until the next is asked for. */
async function* inChunks(pieces: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
  const buffer = Buffer.allocUnsafe(CHUNK_SIZE);
  let filled = 0;
  for await (const piece of pieces) {
    for (let taken = 0; taken < piece.length; ) {
      const part = piece.subarray(taken, taken + CHUNK_SIZE - filled);
      buffer.set(part, filled);
      taken += part.length;
      filled = (filled + part.length) % CHUNK_SIZE;
      if (filled === 0) yield buffer;
    }
  }
  if (filled > 0) yield buffer.subarray(0, filled);
}
