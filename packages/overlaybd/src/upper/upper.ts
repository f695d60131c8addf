import { dirname, resolve } from "node:path";
import { setImmediate } from "node:timers/promises";
import { codeOf, Serial } from "@varve/native/portable";
import { invalidArgument, OverlaybdError } from "../errors.ts";
import { Layer } from "../layer.ts";
import type { Generation } from "./generation.ts";
import { createGeneration, type Place, removeGeneration } from "./generation-files.ts";
import { partPath } from "./names.ts";
import { absorb, findGenerations, hasFailed, refuseFailedSnapshots, revokeJournals } from "./recovery.ts";
import { type FileRange, unusedSpace } from "./unused-space.ts";

/** Sealed generations hold their files and their index until a flush, so one starts by itself at this many. */
const UNSYNCED_SNAPSHOTS_MAX = 8;
/** Only a flush frees the unused space that opening finds, so one starts by itself at this much. */
const UNUSED_BYTES_MAX = 512 * 1024;

/** A generation whose writes are now in a layer, or in a later generation. Its files stay until those are durable. */
interface Superseded {
  readonly generation: Generation;
  readonly isLayer: boolean;
  readonly layerPath?: string;
}

/** Only a layer that was sealed in place is still an upper's file. Whoever made any other makes it durable. */
function pathOf(layer: Layer | undefined): string | undefined {
  return layer?.kind === "sealed" ? resolve(layer.name) : undefined;
}

/** The directory of a disk's writable layer: the generation being written, and the order in which files become durable. */
export class Upper {
  #active: Generation;
  #superseded: Superseded[];
  #flushedNumber: number;
  /** Whether this process has synced the marker of `#flushedNumber` itself. */
  #markerSynced = false;
  #createdDirectories: readonly string[];
  /** Space in the active generation that a replayed log no longer names. Until a flush, the durable index still may. */
  #unused: FileRange[] = [];
  #queuedFlush: Promise<void> | undefined;
  #failure: OverlaybdError | undefined;
  readonly #place: Place;
  readonly #lock: AsyncDisposable;
  readonly #flushes = new Serial();

  private constructor(
    place: Place,
    lock: AsyncDisposable & { readonly created: readonly string[] },
    active: Generation,
    superseded: Superseded[],
    flushedNumber: number,
  ) {
    this.#place = place;
    this.#lock = lock;
    this.#createdDirectories = lock.created;
    this.#active = active;
    this.#superseded = superseded;
    this.#flushedNumber = flushedNumber;
  }

  static async open(place: Place, lowers: readonly Layer[], size: number, signal?: AbortSignal): Promise<Upper> {
    await using undo = new AsyncDisposableStack();
    const lock = undo.use(await place.files.lockDirectory(place.directory));
    await refuseFailedSnapshots(place, lowers);
    const found = await findGenerations(place, undo, signal);
    const { generations } = found;
    const layerOf = ({ uuid }: Generation): Layer | undefined => lowers.find((layer) => layer.uuid === uuid);
    const stacked = generations.splice(0, generations.findLastIndex(layerOf) + 1);
    const all = [...stacked, ...generations];
    const fullSize = Math.max(size, ...all.map((generation) => generation.size));
    const last = generations.at(-1);
    // After a failed sync the cache may hold pages that will never be written, so only a copy can be made durable.
    const resumable = last?.data.links() === 1 && !(await hasFailed(place, last.number));
    const resumed = resumable ? generations.pop() : undefined;
    const unused = resumed ? unusedSpace(resumed.data, resumed.map) : [];
    const active = resumed ?? undo.use(await createGeneration(place, (all.at(-1)?.number ?? -1) + 1, fullSize));
    if (active.size < fullSize) active.resize(fullSize);
    // These were sealed, or about to be, but the caller has not stacked them.
    for (const older of generations.toReversed()) await absorb(active, older, signal);
    const superseded = [
      ...stacked.map((generation) => ({ generation, isLayer: true, layerPath: pathOf(layerOf(generation)) })),
      ...generations.map((generation) => ({ generation, isLayer: false })),
    ];
    const upper = new Upper(place, lock, active, superseded, found.flushed);
    upper.#unused = unused;
    // A stacked generation may be back at its last flush, and so older than the lowers. Once a merge took its UUID away,
    // the next opener would copy it over them. Whether it is cannot be told after an opener that was killed, so it goes.
    if (stacked.length > 0) await upper.flush();
    else if (unused.reduce((sum, { length }) => sum + length, 0) >= UNUSED_BYTES_MAX) upper.flush().catch(() => {});
    undo.move();
    return upper;
  }

  /** For reading. */
  get active(): Generation {
    return this.#active;
  }

  /** For changing. */
  get writable(): Generation {
    if (this.#failure) throw this.#failure;
    return this.#active;
  }

  /**
   * Seals the active generation as a layer at `path` and starts the next. `prepare` runs last before the switch, and
   * `restack` in the same turn as it, so that no request falls in between.
   */
  async seal(
    path: string,
    parentUuid: string | undefined,
    prepare: () => Promise<void> | undefined,
    restack: (layer: Layer) => void,
  ): Promise<Layer> {
    const sealed = this.writable;
    await using undo = new AsyncDisposableStack();
    const next = await createGeneration(this.#place, sealed.number + 1, sealed.size);
    undo.defer(() => removeGeneration(this.#place, next.number));
    undo.use(next);
    for (let work = prepare(); work; work = prepare()) await work;

    if (next.size !== this.writable.size) next.resize(sealed.size);
    const header = sealed.seal(parentUuid, () => this.#publish(sealed, path));
    const { data } = sealed;
    data.name = path;
    const layer = new Layer(
      data,
      { blobSize: data.size, encodings: {}, kind: "sealed", header },
      sealed.references.hold(),
    );
    undo.move();
    this.#active = next;
    this.#unused = [];
    this.#superseded.push({ generation: sealed, isLayer: true, layerPath: path });
    restack(layer);
    // The next flush that someone asks for meets the same failure, and reports it.
    if (this.#superseded.length >= UNSYNCED_SNAPSHOTS_MAX) this.flush().catch(() => {});
    return layer;
  }

  #publish(generation: Generation, path: string): void {
    try {
      this.#place.files.link(partPath(this.#place.directory, generation.number, "data"), path);
    } catch (error) {
      const code = error instanceof Error && codeOf(error.cause);
      if (code === "EEXIST") throw invalidArgument(`${path} exists already. Give the snapshot a new path.`);
      if (code === "EXDEV") throw invalidArgument(`${path} must be on the file system of ${this.#place.directory}.`);
      throw error;
    }
  }

  /** Calls that arrive during one flush share the next. */
  flush(): Promise<void> {
    this.#queuedFlush ??= this.#flushes.run(() => {
      this.#queuedFlush = undefined;
      return this.#flush();
    });
    return this.#queuedFlush;
  }

  async #flush(): Promise<void> {
    const { files } = this.#place;
    const active = this.writable;
    const superseded = [...this.#superseded];
    const pending = active.beginFlush();
    try {
      // A layer with no other name has been merged away and deleted.
      for (const { generation, isLayer } of superseded)
        if (isLayer && generation.data.links() > 1) await generation.data.sync();
      await pending.syncData();
    } catch (error) {
      throw await this.#fail(error);
    }
    for (const { layerPath } of superseded) if (layerPath) await files.syncDirectory(dirname(layerPath));
    await pending.syncIndex();
    await this.#markFlushed(active.number);
    for (const { generation } of superseded) {
      await removeGeneration(this.#place, generation.number);
      this.#superseded.shift();
      await generation[Symbol.asyncDispose]();
    }
    for (let range = this.#unused.pop(); range; range = this.#unused.pop()) {
      active.data.release(range.position, range.length);
      await setImmediate();
    }
  }

  async #markFlushed(number: number): Promise<void> {
    const { files, directory } = this.#place;
    if (number === this.#flushedNumber && this.#markerSynced) return;
    // The directory may have been made by an opener that never flushed.
    if (this.#flushedNumber < 0) {
      for (const made of new Set([directory, ...this.#createdDirectories])) await files.syncDirectory(dirname(made));
    }
    await files.syncDirectory(directory);
    await files.create(partPath(directory, number, "flushed"))[Symbol.asyncDispose]();
    await files.syncDirectory(directory);
    this.#flushedNumber = number;
    this.#markerSynced = true;
  }

  /** Linux forgets the pages that it failed to write, so a second sync would succeed and mean nothing. */
  async #fail(cause: unknown): Promise<OverlaybdError> {
    const reason = cause instanceof Error ? cause.message : String(cause);
    this.#failure = new OverlaybdError(
      codeOf(cause) === "OVERLAYBD_NO_SPACE" ? "OVERLAYBD_NO_SPACE" : "OVERLAYBD_IO",
      `${reason} Writes since the last flush may be lost. Open the disk again to go on from there.`,
      { cause },
    );
    const generations = [this.#active, ...this.#superseded.map(({ generation }) => generation).reverse()];
    await revokeJournals(
      this.#place,
      generations.map(({ number }) => number),
    );
    return this.#failure;
  }

  /** Waits for flushes under way, and starts none. */
  close(): Promise<void> {
    return this.#flushes.run(async () => {
      await using files = new AsyncDisposableStack();
      files.use(this.#lock);
      for (const { generation } of this.#superseded) files.use(generation);
      files.use(this.#active);
    });
  }
}
