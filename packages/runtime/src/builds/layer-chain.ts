import type { Lease } from "../store/blobs.ts";
import { mergeBlobs } from "../store/merging.ts";
import type { Store } from "../store/store.ts";
import type { BuildCache } from "./cache.ts";

/** A stage's own layers are merged into one whenever there are this many. */
const OWN_LAYERS_MAX = 32;
/** Layers above this count as the stage's own, so that templates of templates stay within a stack's 255. */
const INHERITED_LAYERS_MAX = 160;

export interface ChainParts {
  readonly store: Store;
  readonly cache: BuildCache;
  readonly lease: Lease;
  readonly signal: AbortSignal;
}

/**
 * A stage's disk, as it grows by a layer for each step. A layer is a change to blocks, and fits only the very layers that
 * it was made on. So the cache knows it by their digests, and not by the steps that made them.
 */
export class LayerChain implements AsyncDisposable {
  #layers: readonly string[];
  readonly #parts: ChainParts;
  readonly #inherited: number;
  /** Layers are compressed and stored while later steps run. */
  #saving: Promise<void> = Promise.resolve();
  #hasNewLayers = false;

  constructor(parts: ChainParts, layers: readonly string[]) {
    this.#parts = parts;
    this.#layers = layers;
    this.#inherited = Math.min(layers.length, INHERITED_LAYERS_MAX);
  }

  get layers(): string[] {
    return [...this.#layers];
  }

  /** Adds the layer that these inputs once gave, if it is cached, and gives its warnings. */
  async reuse(inputs: string): Promise<readonly string[] | undefined> {
    if (this.#hasNewLayers) return undefined;
    const { cache, lease, signal } = this.#parts;
    const entry = await cache.find(await this.#key(this.#layers, inputs), lease, signal);
    if (entry) this.#layers = [...this.#layers.slice(0, this.#layers.length - entry.replaces), entry.blob];
    return entry?.warnings;
  }

  /** Gives true if it merged layers. A machine that is on the old ones should then be replaced. */
  async add(inputs: string, layer: string, warnings: readonly string[]): Promise<boolean> {
    const { store, lease, signal } = this.#parts;
    const below = this.#layers;
    const own = below.slice(this.#inherited);
    const replaces = own.length + 1 >= OWN_LAYERS_MAX ? own.length : 0;
    const blob = replaces > 0 ? await mergeBlobs(store.blobs, [...own, layer], lease, signal) : layer;
    this.#layers = [...below.slice(0, below.length - replaces), blob];
    this.#hasNewLayers = true;
    this.#saving = this.#saving.then(async () => {
      await this.#publish(blob);
      await this.#parts.cache.keep(await this.#key(below, inputs), { blob, replaces, warnings });
    });
    // A failure is thrown at disposal.
    this.#saving.catch(() => {});
    return replaces > 0;
  }

  async digestsOf(layers: readonly string[]): Promise<string[]> {
    // A snapshot that a stage starts from may not be published yet.
    for (const layer of layers) await this.#publish(layer);
    return layers.map((layer) => this.#parts.store.blobs.published(layer).digest);
  }

  /** Also after a failed step, so that the next try starts at that one. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.#saving;
  }

  async #key(below: readonly string[], inputs: string): Promise<string> {
    return [...(await this.digestsOf(below)), inputs].join();
  }

  async #publish(layer: string): Promise<void> {
    const { store, signal } = this.#parts;
    if (!store.blobs.get(layer).stored) await store.transfers.publish(layer, signal);
  }
}
