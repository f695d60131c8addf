import { type ByteSource, openFile } from "@varve/overlaybd";
import { CacheClient, type CacheLink } from "@varve/overlaybd/remote";
import type { LayerLocation, RemoteLocation } from "./location.ts";

/** Opens layers on a worker thread. Cache hits are read on this thread, and misses are fetched by the linked one. */
export class LinkedLayerOpener implements Disposable {
  readonly #cache: CacheClient<RemoteLocation>;

  /** `link` comes from `LayerOpener.link`. */
  constructor(link: CacheLink) {
    this.#cache = new CacheClient(link);
  }

  async open(location: LayerLocation, signal?: AbortSignal): Promise<ByteSource> {
    signal?.throwIfAborted();
    return location.type === "file" ? openFile(location.path) : this.#cache.open(location);
  }

  [Symbol.dispose](): void {
    this.#cache[Symbol.dispose]();
  }
}
