import { invalidArgument } from "./errors.ts";
import { buildIndex } from "./extents/extent-index.ts";
import type { ExtentMap } from "./extents/extent-map.ts";
import { overlay, overlayAll } from "./extents/overlay.ts";
import type { Layer } from "./layer.ts";
import { isWithin } from "./limits.ts";
import { References } from "./references.ts";
import { type LayerInput, openLayers, Stack, stackedSize } from "./stack.ts";
import { MapView } from "./upper/map-view.ts";
import type { View } from "./view.ts";

/**
 * What lies under a disk's upper at one moment: a stack, and on it the layers that were sealed since its index was made.
 * It never changes. A disk swaps it for another, and reads in flight keep the old one open.
 */
export class Lowers implements AsyncDisposable {
  readonly layers: readonly Layer[];
  readonly view: View;
  readonly references: References;
  readonly #stack: Stack;
  readonly #recent: readonly ExtentMap[];

  private constructor(
    stack: Stack,
    layers: readonly Layer[],
    view: View,
    recent: readonly ExtentMap[],
    holds: AsyncDisposable,
  ) {
    this.layers = layers;
    this.view = view;
    this.references = new References(stack.name, () => holds[Symbol.asyncDispose]());
    this.#stack = stack;
    this.#recent = recent;
  }

  /** A stack stays its opener's to dispose of. */
  static async open(lowers: Stack | readonly LayerInput[], signal?: AbortSignal): Promise<Lowers> {
    const stack = lowers instanceof Stack ? lowers : await Stack.open(lowers, { signal });
    return new Lowers(stack, stack.layers, stack.view, [], stack === lowers ? stack.references.hold() : stack);
  }

  get size(): number {
    return stackedSize(this.layers);
  }

  /** The result takes over the disposal of this object. It copies no extents. */
  pushed(layer: Layer, map: ExtentMap): Lowers {
    const holds = new AsyncDisposableStack();
    holds.use(this);
    holds.use(layer.references.hold());
    const view = new MapView(map, layer.stream, this.view);
    return new Lowers(this.#stack, [...this.layers, layer], view, [...this.#recent, map], holds);
  }

  /** The same layers under one index. */
  async merged(): Promise<Lowers> {
    const recent = await overlayAll(await Promise.all(this.#recent.map((map) => map.extentsInTurns())));
    const index = await buildIndex(await overlay(this.#stack.index.extents, recent, this.#stack.layers.length));
    const holds = new AsyncDisposableStack();
    for (const layer of this.layers) holds.use(layer.references.hold());
    const stack = new Stack(this.layers, index, holds);
    return new Lowers(stack, stack.layers, stack.view, [], stack);
  }

  async replaced(start: number, count: number, merged: LayerInput, signal?: AbortSignal): Promise<Lowers> {
    await using holds = new AsyncDisposableStack();
    const [layer] = await openLayers([merged], holds, { signal });
    if (!isWithin(start, count, this.layers.length) || count === 0) {
      throw invalidArgument(`${count} layers from place ${start} are not a run of the disk's ${this.layers.length}.`);
    }
    const size = stackedSize(this.layers.slice(start, start + count));
    if (layer.size !== size)
      throw invalidArgument(`${layer.name} has ${layer.size} bytes, so it is no merge of a run of ${size}.`);
    return await Lowers.open(this.layers.toSpliced(start, count, layer), signal);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.references.first[Symbol.asyncDispose]();
  }
}
