import { hash } from "node:crypto";
import { CHUNK_SIZE, chunksMatch, DIGESTS_PER_PAGE, parseSeal, type Seal } from "@varve/overlaybd/internal";
import type { ChunkCache, RemoteBlob } from "@varve/overlaybd/remote";
import { LRUCache } from "lru-cache";
import type { RemoteBlobs } from "../lazy/remote-blobs.ts";
import { type RemoteLocation, tableLocation } from "../location.ts";
import { type Checker, PeerBlob } from "./peer-blob.ts";
import { type PeerQuestion, STRIPE_CHUNKS } from "./protocol.ts";
import { type Subject, Swarm } from "./swarm.ts";

const PAGES_MAX = 128;
/** Also how long a page that could not be had is not asked for again. */
const PAGE_MS = 60_000;

/** Reads layers from peers before their origins, and answers peers from the cache. */
export class SharedLayers implements AsyncDisposable {
  readonly swarm = new Swarm();
  readonly #blobs: RemoteBlobs;
  readonly #cache: ChunkCache;
  readonly #pages = new LRUCache<string, Promise<Buffer | undefined>>({ max: PAGES_MAX, ttl: PAGE_MS });

  constructor(blobs: RemoteBlobs, cache: ChunkCache) {
    this.#blobs = blobs;
    this.#cache = cache;
  }

  /** A layer without chunk digests comes from its origin alone. */
  async blob(location: RemoteLocation): Promise<RemoteBlob> {
    const seal = parseSeal(location.chunks, location.size);
    const origin = await this.#origin(location, "layer", seal);
    if (!seal) return origin;
    const tableChecker: Checker = async (first) => (bytes) => chunksMatch(bytes, seal.pages, first);
    const tableOrigin = await this.#origin(location, "table", seal);
    const table = new PeerBlob(tableOrigin, this.swarm, subjectOf(location, "table"), tableChecker);
    return new PeerBlob(origin, this.swarm, subjectOf(location, "layer"), async (first) => {
      const page = await this.#page(table, seal, Math.floor(first / DIGESTS_PER_PAGE));
      return page && ((bytes) => chunksMatch(bytes, page, first % DIGESTS_PER_PAGE));
    });
  }

  /** Gives `undefined` to decline. It asks no other peer, so a request makes one hop. */
  async answer(location: RemoteLocation, { ask, part, first, count }: PeerQuestion): Promise<Buffer | undefined> {
    const seal = parseSeal(location.chunks, location.size);
    if (!seal) return undefined;
    const blob = await this.#origin(location, part, seal);
    if (ask === "has") return this.#cache.presence(blob, first, count);
    if (count > STRIPE_CHUNKS || first + count > Math.ceil(blob.size / CHUNK_SIZE)) return undefined;
    const fetch = ask === "fetch" && !this.swarm.isDelegated(subjectOf(location, part), first);
    const bytes = await this.#cache.chunks(blob, first, count, { fetch });
    this.swarm.statistics.servedBytes += bytes?.length ?? 0;
    return bytes;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.swarm[Symbol.asyncDispose]();
  }

  async #origin(location: RemoteLocation, part: Subject["part"], seal: Seal | undefined): Promise<RemoteBlob> {
    const blob = await this.#blobs.blob(seal && part === "table" ? tableLocation(location, seal) : location);
    const { statistics } = this.swarm;
    async function* counted(body: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
      for await (const piece of body) {
        statistics.originBytes += piece.length;
        yield piece;
      }
    }
    return {
      ...blob,
      // Chunks that one manifest's digests let in must not be taken for those of another's layer of the same name.
      // Nor may a peer that pairs one layer's seal with another's digest put that one's table in its place.
      id: seal ? `${blob.id} ${hash("sha256", seal.pages)}${part === "table" ? ` ${location.digest}` : ""}` : blob.id,
      async request(position, length, signal) {
        const { whole, body } = await blob.request(position, length, signal);
        return { whole, body: counted(body) };
      },
    };
  }

  #page(table: RemoteBlob, seal: Seal, number: number): Promise<Buffer | undefined> {
    const key = `${table.id} ${number}`;
    const known = this.#pages.get(key);
    if (known) return known;
    // A copy of an image may lack its tables.
    const page = this.#cache.chunks(table, number, 1, { fetch: true }).then(
      (bytes) => (bytes && chunksMatch(bytes, seal.pages, number) ? bytes : undefined),
      () => undefined,
    );
    this.#pages.set(key, page);
    return page;
  }
}

function subjectOf(location: RemoteLocation, part: Subject["part"]): Subject {
  const { digest, size, chunks = "" } = location;
  const registry = location.type === "registry" ? location.registry : undefined;
  return { key: `${part} ${registry ?? ""} ${digest}`, part, layer: { digest, size, chunks, registry } };
}
