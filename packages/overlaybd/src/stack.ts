import type { ByteSource } from "./byte-source.ts";
import { invalidArgument } from "./errors.ts";
import { buildIndex, findExtent, type IndexArrays } from "./extents/extent-index.ts";
import {
  type Extent,
  type Extents,
  joinedExtents,
  LAYER_SHIFT,
  LENGTH_MASK,
  WORDS,
  ZEROED,
} from "./extents/extents.ts";
import { overlayAll } from "./extents/overlay.ts";
import { Layer, type LayerSource, type SharedLayer } from "./layer.ts";
import { checkWithin, isWithin, LAYERS_MAX, SECTOR, tooManyLayers } from "./limits.ts";
import { References } from "./references.ts";
import { forEachConcurrently } from "./tasks.ts";
import type { TraceRecord } from "./trace.ts";
import { IndexView, type Miss, readMisses, type View } from "./view.ts";

const CONCURRENT_LAYERS = 32;

/** An open `Layer` stays its opener's to dispose of, at any time. Anything else is opened, and closed with the stack. */
export type LayerInput = Layer | LayerSource;

/** A stack's index, in shared memory, to be posted to another thread of this process. Its fields are private. */
export interface SharedStack {
  /** @internal */
  readonly index: IndexArrays;
  /** @internal */
  readonly layers: readonly SharedLayer[];
}

export interface OpenStackOptions {
  readonly signal?: AbortSignal;
  /** From `share` on another thread's stack of the same layers. Opening then reads and copies nothing. */
  readonly shared?: SharedStack;
}

/** That of the highest layer that has one. */
export function stackedSize(layers: readonly Layer[]): number {
  return layers.findLast((layer) => layer.size > 0)?.size ?? 0;
}

/** Opens or holds each input, and leaves it to `owner`. On failure, the sources that were not reached go there too. */
export async function openLayers(
  inputs: readonly LayerInput[],
  owner: AsyncDisposableStack,
  { signal, shared }: OpenStackOptions,
): Promise<Layer[]> {
  const layers: Layer[] = [];
  let started = 0;
  try {
    for (const input of inputs) if (input instanceof Layer) owner.use(input.references.hold());
    // The one more is a writable layer on top.
    if (inputs.length > LAYERS_MAX + 1) throw tooManyLayers(inputs.length);
    if (shared && shared.layers.length !== inputs.length)
      throw invalidArgument("These are not the shared stack's layers.");
    await forEachConcurrently(inputs, CONCURRENT_LAYERS, async (input, i) => {
      started++;
      layers[i] =
        input instanceof Layer ? input : owner.use(await Layer.open(input, { signal, shared: shared?.layers[i] }));
    });
  } finally {
    for (const input of inputs.slice(started)) {
      const parts = typeof input === "object" && "index" in input ? [input.data, input.index] : [input];
      for (const part of parts) if (typeof part !== "string" && !(part instanceof Layer)) owner.use(part);
    }
  }
  const sealed = layers.filter(({ kind }) => kind === "committed" || kind === "sealed");
  if (sealed.length > LAYERS_MAX) throw tooManyLayers(sealed.length);
  return layers;
}

/** Layers read as one device, through one merged index. It never changes, so any number of disks can lie on it. */
export class Stack implements ByteSource {
  readonly name: string;
  /** In bytes: that of the highest layer that has one. */
  readonly size: number;
  /** Bottom first. */
  readonly layers: readonly Layer[];
  /** @internal */
  readonly index: IndexArrays;
  /** @internal */
  readonly view: View;
  /** @internal */
  readonly references: References;

  /** @internal `holds` keeps the layers open. */
  constructor(layers: readonly Layer[], index: IndexArrays, holds: AsyncDisposable) {
    this.name = layers.length === 0 ? "the empty stack" : `the stack of ${layers[layers.length - 1].name}`;
    this.size = stackedSize(layers);
    this.layers = layers;
    this.index = index;
    this.view = new IndexView(
      index,
      layers.map((layer) => layer.stream),
    );
    this.references = new References(this.name, () => holds[Symbol.asyncDispose]());
  }

  /** Opens layers, bottom first, and merges their indexes. */
  static async open(inputs: readonly LayerInput[], options: OpenStackOptions = {}): Promise<Stack> {
    await using holds = new AsyncDisposableStack();
    const layers = await openLayers(inputs, holds, options);
    const index = options.shared?.index ?? (await mergeIndexes(layers, options.signal));
    return new Stack(layers, index, holds.move());
  }

  share(): SharedStack {
    return { index: this.index, layers: this.layers.map((layer) => layer.share()) };
  }

  /** The ranges that some layer decides, in order. The rest reads as zeros. */
  extents(): Iterable<Extent> {
    return { [Symbol.iterator]: () => joinedExtents(this.index.extents, this.size) };
  }

  /** The reads of its layers that a read of this range would make. It does no I/O. */
  locate(position: number, length: number): TraceRecord[] {
    checkWithin(this.name, position, length, this.size);
    const { extents } = this.index;
    const records: TraceRecord[] = [];
    for (let at = findExtent(this.index, Math.floor(position / SECTOR)); at < extents.length; at += WORDS) {
      const meta = extents[at + 2];
      const start = Math.max(position, extents[at] * SECTOR);
      const end = Math.min(position + length, (extents[at] + (meta & LENGTH_MASK)) * SECTOR);
      if (start >= end) break;
      const offset = start + (extents[at + 1] - extents[at]) * SECTOR;
      if (!(meta & ZEROED)) records.push({ layer: meta >>> LAYER_SHIFT, offset, length: end - start });
    }
    return records;
  }

  /** Reads any range if that needs no waiting, and allocates nothing. After `false`, call `read`. */
  tryRead(position: number, length: number, target: Uint8Array, targetOffset = 0): boolean {
    if (!this.references.alive || !isWithin(position, length, this.size)) return false;
    if (!isWithin(targetOffset, length, target.length)) return false;
    return this.view.copy(position, length, target, targetOffset, undefined, undefined);
  }

  async read(
    position: number,
    length: number,
    target: Uint8Array,
    targetOffset = 0,
    signal?: AbortSignal,
  ): Promise<void> {
    signal?.throwIfAborted();
    checkWithin(this.name, position, length, this.size);
    checkWithin("the buffer", targetOffset, length, target.length);
    await using _ = this.references.hold();
    const misses: Miss[] = [];
    this.view.copy(position, length, target, targetOffset, misses, undefined);
    await readMisses(misses, target, signal);
  }

  /** The files close once reads in flight have ended and no disk lies on the stack. */
  async [Symbol.asyncDispose](): Promise<void> {
    await this.references.first[Symbol.asyncDispose]();
  }
}

async function mergeIndexes(layers: readonly Layer[], signal?: AbortSignal): Promise<IndexArrays> {
  const indexes: Extents[] = [];
  await forEachConcurrently(layers, CONCURRENT_LAYERS, async (layer, i) => {
    indexes[i] = await layer.readIndex(signal);
  });
  return buildIndex(await overlayAll(indexes, signal), signal);
}
