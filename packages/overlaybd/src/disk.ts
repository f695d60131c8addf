import { resolve } from "node:path";
import { Serial } from "@varve/native/portable";
import { closed, invalidArgument, OverlaybdError } from "./errors.ts";
import { planCoalescing } from "./extents/coalesce.ts";
import { type Extents, WORDS } from "./extents/extents.ts";
import type { FileSystem } from "./io/file-system.ts";
import { localFileSystem } from "./io/local-file-system.ts";
import type { Layer } from "./layer.ts";
import {
  checkAligned,
  checkDeviceSize,
  checkWithin,
  isWithin,
  LAYER_ENTRIES_MAX,
  LAYERS_MAX,
  SECTOR,
  tooManyLayers,
} from "./limits.ts";
import { Lowers } from "./lowers.ts";
import type { LayerInput, Stack } from "./stack.ts";
import { nextTurn } from "./tasks.ts";
import { TraceRecorder } from "./trace.ts";
import type { Generation } from "./upper/generation.ts";
import { MapView } from "./upper/map-view.ts";
import { Upper } from "./upper/upper.ts";
import { type Miss, readMisses, type View } from "./view.ts";

const RELOCATED_SECTORS_PER_TURN = 2048;

export interface DiskOptions {
  /** Bottom first. An open `Stack` is shared, not copied, and stays its opener's to dispose of. */
  readonly lowers?: Stack | readonly LayerInput[];
  /** The directory of the writable layer, which is made if missing and recovered if not. Without it: read-only. */
  readonly upper?: string;
  /** In bytes, and no less than the lowers have, which is the default. An upper that has grown larger stays so. */
  readonly size?: number;
  readonly signal?: AbortSignal;
  /** @internal */
  readonly fileSystem?: FileSystem;
}

/**
 * A block device: a writable layer on a stack. It belongs to one thread.
 *
 * A write that has returned survives the death of the process. After a power loss, every write before the last `flush`
 * is there, and each sector written since is old or new. A read that overlaps a later write may see either.
 */
export class Disk implements AsyncDisposable {
  readonly #name: string;
  readonly #upper: Upper | undefined;
  readonly #restacks = new Serial();
  #lowers!: Lowers;
  #view!: View;
  #size: number;
  #trace: TraceRecorder | undefined;
  #closing: Promise<void> | undefined;

  private constructor(name: string, lowers: Lowers, upper: Upper | undefined, size: number) {
    this.#name = name;
    this.#upper = upper;
    this.#size = size;
    this.#stackOn(lowers);
  }

  #stackOn(lowers: Lowers): void {
    const active = this.#upper?.active;
    this.#lowers = lowers;
    this.#view = active ? new MapView(active.map, active.data, lowers.view) : lowers.view;
  }

  static async open(options: DiskOptions): Promise<Disk> {
    const { signal, fileSystem: files = localFileSystem } = options;
    await using undo = new AsyncDisposableStack();
    const lowers = undo.use(await Lowers.open(options.lowers ?? [], signal));
    signal?.throwIfAborted();
    const { size = lowers.size } = options;
    checkDeviceSize(size);
    if (size < lowers.size)
      throw invalidArgument(`The lowers have ${lowers.size} bytes, and cannot shrink to ${size}.`);
    if (options.upper === undefined) {
      undo.move();
      return new Disk("the read-only disk", lowers, undefined, size);
    }
    if (options.upper === "") throw invalidArgument("The upper needs a directory.");
    if (lowers.layers.length > LAYERS_MAX) throw tooManyLayers(lowers.layers.length);
    const directory = resolve(options.upper);
    const upper = await Upper.open({ files, directory }, lowers.layers, size, signal);
    undo.move();
    return new Disk(`the disk at ${directory}`, lowers, upper, upper.active.size);
  }

  /** In bytes. */
  get size(): number {
    return this.#size;
  }

  get readOnly(): boolean {
    return this.#upper === undefined;
  }

  /** Bottom first. */
  get lowers(): readonly Layer[] {
    return this.#lowers.layers;
  }

  /** Reads any range if that needs no waiting, and makes no buffer, promise or object. After `false`, call `read`. */
  tryRead(position: number, length: number, target: Uint8Array, targetOffset = 0): boolean {
    if (this.#closing || !isWithin(position, length, this.#size) || !isWithin(targetOffset, length, target.length))
      return false;
    return this.#view.copy(position, length, target, targetOffset, undefined, this.#trace);
  }

  async read(
    position: number,
    length: number,
    target: Uint8Array,
    targetOffset = 0,
    signal?: AbortSignal,
  ): Promise<void> {
    signal?.throwIfAborted();
    this.#checkOpen();
    checkWithin(this.#name, position, length, this.#size);
    checkWithin("the buffer", targetOffset, length, target.length);
    const misses: Miss[] = [];
    this.#view.copy(position, length, target, targetOffset, misses, this.#trace);
    if (misses.length === 0) return;
    await using _lowers = this.#lowers.references.hold();
    await using _upper = this.#upper?.active.references.hold();
    await readMisses(misses, target, signal);
  }

  /** Writes whole sectors of 512 bytes, to the page cache. Pages of zeros take no space. */
  write(position: number, length: number, source: Uint8Array, sourceOffset = 0): void {
    const generation = this.#generationFor(position, length);
    checkWithin("the buffer", sourceOffset, length, source.length);
    generation.write(position, length, source, sourceOffset);
  }

  /** Makes whole sectors read as zeros, and frees the space that the upper used for them. */
  discard(position: number, length: number): void {
    this.#generationFor(position, length).zero(position / SECTOR, length / SECTOR, true);
  }

  /** The same as `discard`, whose result is defined. */
  writeZeroes(position: number, length: number): void {
    this.discard(position, length);
  }

  /** Enlarges the disk to `size` bytes. It is durable as a write is. */
  grow(size: number): void {
    const generation = this.#generationFor(0, 0);
    checkDeviceSize(size);
    if (size < this.#size) throw invalidArgument(`The disk has ${this.#size} bytes, and cannot shrink to ${size}.`);
    if (size > this.#size) generation.resize(size);
    this.#size = size;
  }

  /** Makes every write so far, and every snapshot, safe from power loss. */
  async flush(): Promise<void> {
    this.#checkOpen();
    await this.#upper?.flush();
  }

  /**
   * Seals what was written so far, in place, as a layer at `path`, and stacks a fresh upper on it while I/O goes on.
   * `path` must be new, and on the upper's file system. Nothing is synced: the next `flush` does that, and
   * `snapshotSurvived` tells what a crash left. The layer is the disk's, and needs no disposal.
   *
   * Gives `undefined`, and makes no file, if the lowers say it all already. After a failure the disk is as it was.
   */
  async snapshot(path: string, signal?: AbortSignal): Promise<Layer | undefined> {
    const upper = this.#writableUpper();
    const layer = this.#restacks.run(() => this.#seal(upper, resolve(path), signal));
    // If merging fails, reads go on through two indexes, and the next snapshot tries again.
    this.#restacks
      .run(async () => this.#swapLowers(await layer.then((made) => made && this.#lowers.merged())))
      .catch(() => {});
    return await layer;
  }

  async #seal(upper: Upper, path: string, signal?: AbortSignal): Promise<Layer | undefined> {
    signal?.throwIfAborted();
    const generation = upper.writable;
    const { layers } = this.#lowers;
    if (generation.map.count === 0 && this.#size === this.#lowers.size) return undefined;
    if (layers.length >= LAYERS_MAX) throw tooManyLayers(layers.length + 1);
    const prepare = (): Promise<void> | undefined => {
      const extents = generation.map.count > LAYER_ENTRIES_MAX ? generation.map.extents() : undefined;
      return extents && extents.length / WORDS > LAYER_ENTRIES_MAX ? this.#coalesce(upper, extents, signal) : undefined;
    };
    const layer = await upper.seal(path, layers.at(-1)?.uuid, prepare, (sealed) =>
      this.#stackOn(this.#lowers.pushed(sealed, generation.map)),
    );
    await layer[Symbol.asyncDispose]();
    return layer;
  }

  /** Joins close extents, with the gaps between them, until a layer can hold them. Other writes go on meanwhile. */
  async #coalesce(upper: Upper, extents: Extents, signal?: AbortSignal): Promise<void> {
    const spans = planCoalescing(extents, 0.9 * LAYER_ENTRIES_MAX);
    for (let first = 0, next = 0; first < spans.length; first = next) {
      let sectors = 0;
      while (next < spans.length && sectors < RELOCATED_SECTORS_PER_TURN) sectors += spans[next++].sectors;
      const buffer = Buffer.allocUnsafeSlow(sectors * SECTOR);
      const misses: Miss[] = [];
      let offset = 0;
      const batch = spans.slice(first, next).map(({ start, sectors }) => {
        const content = buffer.subarray(offset, offset + sectors * SECTOR);
        this.#lowers.view.copy(start * SECTOR, content.length, buffer, offset, misses, undefined);
        offset += content.length;
        return { start, content };
      });
      await readMisses(misses, buffer, signal);
      for (const { start, content } of batch) upper.writable.relocate(start, content);
      await nextTurn(signal);
    }
  }

  /** Swaps `count` lowers, from place `start`, for one layer with the same content, while I/O goes on. */
  async replaceLowers(start: number, count: number, merged: LayerInput, signal?: AbortSignal): Promise<void> {
    this.#checkOpen();
    await this.#restacks.run(async () => this.#swapLowers(await this.#lowers.replaced(start, count, merged, signal)));
  }

  async #swapLowers(lowers: Lowers | undefined): Promise<void> {
    if (!lowers) return;
    await using _ = this.#lowers;
    this.#stackOn(lowers);
  }

  /** Starts to record which parts of the lowers are read, from nothing. */
  startTrace(): void {
    this.#trace = new TraceRecorder();
  }

  /** Ends the recording, and gives it as an overlaybd prefetch trace of the present lowers. */
  finishTrace(): Uint8Array {
    const trace = this.#trace;
    if (!trace) throw invalidArgument(`No trace is being recorded on ${this.#name}.`);
    this.#trace = undefined;
    return trace.finish(this.lowers.map((layer) => layer.stream));
  }

  /** Flushes, unless told not to, and closes the files even if that fails. Calls under way end first. */
  close({ flush = true }: { readonly flush?: boolean } = {}): Promise<void> {
    this.#closing ??= this.#restacks.run(async () => {
      await using files = new AsyncDisposableStack();
      files.use(this.#lowers);
      files.defer(() => this.#upper?.close());
      if (flush) await this.#upper?.flush();
    });
    return this.#closing;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    // Whoever called `close` has been told how it went.
    await (this.#closing ? this.#closing.catch(() => {}) : this.close());
  }

  #checkOpen(): void {
    if (this.#closing) throw closed(this.#name);
  }

  #writableUpper(): Upper {
    this.#checkOpen();
    if (this.#upper) return this.#upper;
    throw new OverlaybdError("OVERLAYBD_READ_ONLY", "The disk is read-only. Open it with an upper directory to write.");
  }

  #generationFor(position: number, length: number): Generation {
    const upper = this.#writableUpper();
    checkWithin(this.#name, position, length, this.#size);
    checkAligned(position, length);
    return upper.writable;
  }
}
