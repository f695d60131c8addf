import { createHash } from "node:crypto";
import type { MessagePort } from "node:worker_threads";
import type { ByteSource } from "../byte-source.ts";
import { BlobLoader, type ByteRange, type OpenBlob, type PrefetchOptions } from "./blob-loader.ts";
import { type CacheLink, serveLink } from "./cache-link.ts";
import { CachedSource } from "./cached-source.ts";
import { ChunkStore } from "./chunk-store.ts";
import { Downloads } from "./downloads.ts";
import { closedError } from "./errors.ts";
import { type CacheCounts, newTally, sumTallies } from "./read-counts.ts";
import type { RemoteBlob } from "./remote-blob.ts";
import type { RetryPolicy } from "./retry.ts";
import { blobMark, CHUNK_SIZE, KEY_WORDS, NONE } from "./slot-table.ts";
import { Traffic } from "./traffic.ts";

export interface ChunkCacheOptions extends RetryPolicy {
  /** Made if missing. One process uses it at a time. */
  readonly directory: string;
  /** The most that the directory ever takes: from 1 MiB to 2 TiB. It may differ from the last run's. */
  readonly limitBytes: number;
}

/**
 * A bounded disk cache for any number of remote blobs. The thread that opens it does all fetching and eviction; other
 * threads read it through a `link`. It keeps nothing in memory for a blob that nobody has open.
 */
export class ChunkCache implements AsyncDisposable {
  readonly limitBytes: number;
  readonly #store: ChunkStore;
  readonly #policy: RetryPolicy;
  readonly #blobs = new Map<string, OpenBlob & { users: number }>();
  readonly #servers = new Map<string, { traffic: Traffic; users: number }>();
  readonly #ports = new Set<MessagePort>();
  /** This thread's, and then one for each link. */
  readonly #tallies = [newTally()];
  readonly #clock: NodeJS.Timeout;
  #closed = false;

  private constructor(store: ChunkStore, options: ChunkCacheOptions) {
    this.#store = store;
    this.limitBytes = options.limitBytes;
    this.#policy = { deadlineMs: options.deadlineMs, stallMs: options.stallMs };
    this.#clock = setInterval(() => store.table.passSecond(), 1000).unref();
  }

  static async open(options: ChunkCacheOptions): Promise<ChunkCache> {
    return new ChunkCache(await ChunkStore.open(options.directory, options.limitBytes), options);
  }

  get usedBytes(): number {
    return this.#store.usedBytes;
  }

  counts(): CacheCounts {
    return { ...sumTallies(this.#tallies), fetchedBytes: this.#store.receivedBytes };
  }

  /** Whether blobs of these sizes can all be in the cache at once. */
  canHold(sizes: readonly number[]): boolean {
    return sizes.reduce((chunks, size) => chunks + Math.ceil(size / CHUNK_SIZE), 0) <= this.#store.slotCount;
  }

  /** Whether all of a blob is in the cache now. */
  holds(blob: RemoteBlob): boolean {
    const key = keyOf(identityOf(blob));
    for (let chunk = 0; chunk * CHUNK_SIZE < blob.size; chunk++) {
      if (this.#store.table.find(key, chunk) === NONE) return false;
    }
    return true;
  }

  /** About how many bytes of each blob are in the cache. It takes one pass, however large they are. */
  cachedBytes(blobs: readonly RemoteBlob[]): number[] {
    const counts = this.#store.census();
    return blobs.map((blob) => Math.min(blob.size, (counts.get(blobMark(keyOf(identityOf(blob)))) ?? 0) * CHUNK_SIZE));
  }

  /** A bit for each of these chunks, the lowest first, which is set if the chunk is in the cache now. */
  presence(blob: RemoteBlob, first: number, count: number): Buffer {
    const key = keyOf(identityOf(blob));
    const bits = Buffer.alloc(Math.ceil(count / 8));
    for (let at = 0; at < count && (first + at) * CHUNK_SIZE < blob.size; at++) {
      if (this.#store.table.find(key, first + at) !== NONE) bits[at >> 3] |= 1 << (at & 7);
    }
    return bits;
  }

  /** Gives whole chunks of a blob, with no read-ahead. Without `fetch` it gives `undefined` if any is absent. */
  async chunks(blob: RemoteBlob, first: number, count: number, { fetch = false } = {}): Promise<Buffer | undefined> {
    await using loader = this.#loader(blob);
    return await loader.chunks(first, count, fetch);
  }

  /** Reads a blob through the cache. Opening asks the server nothing. */
  source(blob: RemoteBlob): ByteSource {
    return new CachedSource(this.#store.table, this.#store.fd, this.#loader(blob), this.#tallies[0]);
  }

  /** Brings ranges of a blob into the cache, in about the order given, behind reads from the same server. */
  async prefetch(blob: RemoteBlob, ranges: Iterable<ByteRange>, options: PrefetchOptions = {}): Promise<void> {
    await using loader = this.#loader(blob);
    await loader.prefetch(ranges, options);
  }

  /** Serves a `CacheClient` on another thread. `resolve` runs on this one, for each description that the client opens. */
  link<Description>(resolve: (description: Description) => RemoteBlob | Promise<RemoteBlob>): CacheLink {
    const { near, far } = serveLink(async (description) => this.#loader(await resolve(description as Description)));
    this.#ports.add(near);
    near.on("close", () => this.#ports.delete(near));
    const tally = newTally();
    this.#tallies.push(tally);
    return { port: far, tally, memory: this.#store.table.memory, fd: this.#store.fd };
  }

  /** Fails the reads that are waiting, and all later ones. */
  async [Symbol.asyncDispose](): Promise<void> {
    if (this.#closed) return;
    this.#closed = true;
    clearInterval(this.#clock);
    for (const port of this.#ports) port.close();
    for (const { downloads } of this.#blobs.values()) downloads.close(closedError());
    await this.#store[Symbol.asyncDispose]();
  }

  #loader(blob: RemoteBlob): BlobLoader {
    if (this.#closed) throw closedError();
    const identity = identityOf(blob);
    const server = this.#servers.get(blob.server) ?? { traffic: new Traffic(), users: 0 };
    const open = this.#blobs.get(identity) ?? this.#openBlob(identity, server.traffic);
    this.#servers.set(blob.server, server);
    this.#blobs.set(identity, open);
    server.users++;
    open.users++;
    return new BlobLoader(this.#store, blob, open, () => {
      if (--server.users === 0) this.#servers.delete(blob.server);
      if (--open.users > 0) return;
      this.#blobs.delete(identity);
      open.downloads.close(closedError());
    });
  }

  #openBlob(identity: string, traffic: Traffic): OpenBlob & { users: number } {
    const key = keyOf(identity);
    this.#store.table.endVisits(key);
    return { key, traffic, downloads: new Downloads(this.#store, key, traffic, this.#policy), users: 0 };
  }
}

/** With the size in it, a false size cannot leave a short last chunk for honest readers. */
function identityOf({ size, id }: RemoteBlob): string {
  return `${size} ${id}`;
}

function keyOf(identity: string): Int32Array {
  const hash = createHash("sha256").update(identity).digest();
  return Int32Array.from({ length: KEY_WORDS }, (_, word) => hash.readInt32LE(4 * word));
}
