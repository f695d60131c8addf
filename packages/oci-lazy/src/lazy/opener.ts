import { setMaxListeners } from "node:events";
import { type ByteSource, Layer, openFile, parseTrace, Stack, type TraceRecord } from "@varve/overlaybd";
import { streamRange } from "@varve/overlaybd/internal";
import { type CacheLink, type ChunkCache, type RemoteBlob, RemoteError, uncachedSource } from "@varve/overlaybd/remote";
import type { LayerLocation, RemoteLocation } from "../location.ts";
import { fileBytes } from "../oci/content.ts";
import type { PeerQuestion, PeerSettings, PeerStatistics } from "../peers/protocol.ts";
import { SharedLayers } from "../peers/shared-layers.ts";
import { RemoteBlobs } from "./remote-blobs.ts";

const WARM_PASSES_MAX = 4;

export interface WarmOptions {
  /** An overlaybd prefetch trace of these layers. Without it, every byte is fetched. */
  readonly trace?: Uint8Array;
  readonly signal?: AbortSignal;
}

/** Opens layers wherever they are. */
export class LayerOpener implements AsyncDisposable {
  readonly #cache: ChunkCache | undefined;
  readonly #blobs = new RemoteBlobs();
  readonly #shared: SharedLayers | undefined;

  /** Without a cache, each read of a remote layer is a request. The cache stays the caller's to dispose of. */
  constructor(cache?: ChunkCache) {
    this.#cache = cache;
    this.#shared = cache && new SharedLayers(this.#blobs, cache);
  }

  /** Gives the blob as it is stored. Opening a remote one asks its server nothing. */
  async open(location: LayerLocation, signal?: AbortSignal): Promise<ByteSource> {
    signal?.throwIfAborted();
    if (location.type === "file") return openFile(location.path);
    const blob = await this.#blob(location);
    return this.#cache ? this.#cache.source(blob) : uncachedSource(blob);
  }

  /** Opens layers, bottom first, as one device. */
  async openStack(lowers: readonly LayerLocation[], signal?: AbortSignal): Promise<Stack> {
    await using undo = new AsyncDisposableStack();
    const inputs: (string | ByteSource)[] = [];
    for (const location of lowers) {
      inputs.push(location.type === "file" ? location.path : undo.use(await this.open(location, signal)));
    }
    undo.move();
    return Stack.open(inputs, { signal });
  }

  /** Gives a whole blob in order, past the cache. */
  async *stream(location: LayerLocation, signal?: AbortSignal): AsyncGenerator<Uint8Array> {
    if (location.type === "file") yield* fileBytes(location.path);
    else yield* streamRange(await this.#blobs.blob(location), 0, location.size, { signal });
  }

  /** Lets one worker thread open layers, through a `LinkedLayerOpener`. Put `port` in the transfer list. */
  link(): CacheLink {
    return this.#requireCache().link((location: RemoteLocation) => this.#blob(location));
  }

  /** Fetches a stack's remote layers into the cache, behind reads, and resolves when they are there. */
  async warm(lowers: readonly LayerLocation[], { trace, signal }: WarmOptions = {}): Promise<void> {
    const cache = this.#requireCache();
    const records = trace && Map.groupBy(parseTrace(trace), ({ layer }) => layer);
    const blobs = await Promise.all(lowers.map((it) => (it.type === "file" ? undefined : this.#blob(it))));
    const finished = new AbortController();
    const either = AbortSignal.any(signal ? [signal, finished.signal] : [finished.signal]);
    setMaxListeners(0, either);
    try {
      if (records)
        await Promise.all(blobs.map((blob, at) => blob && replay(cache, blob, records.get(at) ?? [], either)));
      else
        await fetchWhole(
          cache,
          blobs.filter((blob) => blob !== undefined),
          either,
        );
    } finally {
      finished.abort();
    }
  }

  /** From now on, layers that have chunk digests come from these peers before their origins, also those that are open. */
  setPeers(settings: PeerSettings): void {
    this.#requireCache();
    this.#shared?.swarm.configure(settings);
  }

  /** Gives `undefined` to decline. The location must come from the caller's own records, and never from the peer. */
  async answerPeer(location: LayerLocation, question: PeerQuestion): Promise<Buffer | undefined> {
    return location.type === "file" ? undefined : this.#shared?.answer(location, question);
  }

  get peerStatistics(): PeerStatistics | undefined {
    return this.#shared?.swarm.statistics;
  }

  /** About how many bytes of each layer are in the cache. */
  async cachedBytes(layers: readonly LayerLocation[]): Promise<number[]> {
    const blobs = await Promise.all(layers.map((it) => (it.type === "file" ? undefined : this.#blob(it))));
    const counts = this.#requireCache()
      .cachedBytes(blobs.filter((blob) => blob !== undefined))
      .values();
    return blobs.map((blob) => (blob && counts.next().value) ?? 0);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.#shared?.[Symbol.asyncDispose]();
    await this.#blobs[Symbol.asyncDispose]();
  }

  #blob(location: RemoteLocation): Promise<RemoteBlob> {
    return (this.#shared ?? this.#blobs).blob(location);
  }

  #requireCache(): ChunkCache {
    if (!this.#cache) throw new TypeError("This needs a LayerOpener that was given a cache.");
    return this.#cache;
  }
}

/** A trace counts in uncompressed bytes, so it takes the layer's own tables to find them in the blob. */
async function replay(cache: ChunkCache, blob: RemoteBlob, records: TraceRecord[], signal: AbortSignal): Promise<void> {
  await using layer = await Layer.open(cache.source(blob), { signal });
  await cache.prefetch(
    blob,
    records.map(({ offset, length }) => layer.blobRange(offset, length)),
    { signal },
  );
}

/** In a full cache the last chunks can push out the first, so it succeeds only once it has seen all of them there. */
async function fetchWhole(cache: ChunkCache, blobs: RemoteBlob[], signal: AbortSignal): Promise<void> {
  const sizes = blobs.map(({ size }) => size);
  const options = { protect: true, signal };
  for (let pass = 0; pass < WARM_PASSES_MAX && cache.canHold(sizes); pass++) {
    await Promise.all(blobs.map((blob) => cache.prefetch(blob, [{ position: 0, length: blob.size }], options)));
    if (blobs.every((blob) => cache.holds(blob))) return;
  }
  const total = sizes.reduce((sum, size) => sum + size, 0);
  const message = `The layers take ${total} bytes, which do not stay in a cache of ${cache.limitBytes}. Raise its limit.`;
  throw new RemoteError("CACHE_LIMIT", message);
}
