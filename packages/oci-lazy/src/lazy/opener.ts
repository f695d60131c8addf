import { setMaxListeners } from "node:events";
import { type ByteSource, Layer, openFile, parseTrace, Stack } from "@varve/overlaybd";
import {
  type ByteRange,
  type CacheLink,
  type ChunkCache,
  RemoteError,
  streamRange,
  uncachedSource,
} from "@varve/overlaybd/remote";
import type { LayerLocation, RemoteLocation } from "../location.ts";
import { fileBytes } from "../oci/content.ts";
import { RemoteBlobs } from "./remote-blobs.ts";

export interface WarmOptions {
  /** An overlaybd prefetch trace of these layers. Without it, every byte is fetched. */
  readonly trace?: Uint8Array;
  readonly signal?: AbortSignal;
}

/** Opens layers wherever they are. */
export class LayerOpener implements AsyncDisposable {
  readonly #cache: ChunkCache | undefined;
  readonly #blobs = new RemoteBlobs();

  /** Without a cache, each read of a remote layer is a request. The cache stays the caller's to dispose of. */
  constructor(cache?: ChunkCache) {
    this.#cache = cache;
  }

  /** Gives the blob as it is stored. Opening a remote one asks its server nothing. */
  async open(location: LayerLocation, signal?: AbortSignal): Promise<ByteSource> {
    signal?.throwIfAborted();
    if (location.type === "file") return openFile(location.path);
    const blob = await this.#blobs.blob(location);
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
    return this.#requireCache().link((location: RemoteLocation) => this.#blobs.blob(location));
  }

  /** Fetches a stack's remote layers into the cache, behind reads, and resolves when they are there. */
  async warm(lowers: readonly LayerLocation[], { trace, signal }: WarmOptions = {}): Promise<void> {
    const cache = this.#requireCache();
    const records = trace && Map.groupBy(parseTrace(trace), ({ layer }) => layer);
    const sizes = lowers.map((location) => (location.type === "file" ? 0 : location.size));
    if (!records && !cache.canHold(sizes)) {
      const total = sizes.reduce((sum, size) => sum + size, 0);
      const message = `The layers take ${total} bytes, more than a cache of ${cache.limitBytes} holds. Raise its limit.`;
      throw new RemoteError("CACHE_LIMIT", message);
    }
    const finished = new AbortController();
    const either = AbortSignal.any(signal ? [signal, finished.signal] : [finished.signal]);
    setMaxListeners(0, either);
    const warmLayer = async (location: LayerLocation, index: number): Promise<void> => {
      if (location.type === "file") return;
      const blob = await this.#blobs.blob(location);
      if (!records)
        return cache.prefetch(blob, [{ position: 0, length: blob.size }], { protect: true, signal: either });
      // A trace counts in uncompressed bytes, so it takes the layer's own tables to find them in the blob.
      await using source = cache.source(blob);
      await using layer = await Layer.open(source, { signal: either });
      const ranges: ByteRange[] = (records.get(index) ?? []).map(({ offset, length }) =>
        layer.blobRange(offset, length),
      );
      await cache.prefetch(blob, ranges, { signal: either });
    };
    try {
      await Promise.all(lowers.map(warmLayer));
    } finally {
      finished.abort();
    }
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#blobs[Symbol.asyncDispose]();
  }

  #requireCache(): ChunkCache {
    if (!this.#cache) throw new TypeError("This needs a LayerOpener that was given a cache.");
    return this.#cache;
  }
}
