import { setMaxListeners } from "node:events";
import { setImmediate } from "node:timers/promises";
import type { Disk } from "@varve/overlaybd";
import type { Trace } from "../../devices.ts";
import { DeviceError } from "../../errors.ts";
import type { BlockTarget } from "../../target.ts";
import { RangeRecorder } from "./range-recorder.ts";

/** Zeroing frees the upper's pages as it goes, which for a long range would hold up the worker's other devices. */
const ZEROING_STEP_BYTES = 8 << 20;
const ZEROING_TURN_MS = 2;

/** An overlaybd disk as a block target. After a crash it is served before it is open again, and requests wait. */
export class Volume implements BlockTarget {
  size: number;
  #disk: Disk | undefined;
  #opening = Promise.withResolvers<Disk>();
  #recorder: RangeRecorder | undefined;
  readonly #abandoned = new AbortController();
  #flushesDeferred = false;
  readonly #waitingFlushes = new Set<() => void>();
  readonly #onError: (error: unknown) => void;

  constructor(size: number, onError: (error: unknown) => void) {
    this.size = size;
    this.#onError = onError;
    setMaxListeners(0, this.#abandoned.signal);
    this.#opening.promise.catch(() => {});
  }

  /** Rejects while the disk cannot be opened. */
  get disk(): Promise<Disk> {
    return this.#disk ? Promise.resolve(this.#disk) : this.#opening.promise;
  }

  open(disk: Disk): void {
    this.#disk = disk;
    this.size = disk.size;
    this.#opening.resolve(disk);
  }

  /** Fails the waiting requests, and later ones until `open`. */
  failToOpen(error: Error): void {
    this.#opening.reject(error);
  }

  /** Fails the reads that wait, perhaps for a registry that is gone, so that the device can be removed. */
  abandon(): void {
    const reason = new DeviceError("DEVICE_NOT_FOUND", "The device was detached.");
    this.failToOpen(reason);
    this.#abandoned.abort(reason);
  }

  async close(): Promise<void> {
    await this.#disk?.close({ flush: false });
  }

  tryRead(position: number, length: number, target: Uint8Array, offset: number): boolean {
    this.#recorder?.record(position, length, this.size);
    return this.#disk?.tryRead(position, length, target, offset) === true;
  }

  async read(position: number, length: number, target: Uint8Array, offset: number): Promise<void> {
    this.#recorder?.record(position, length, this.size);
    await (this.#disk ?? (await this.disk)).read(position, length, target, offset, this.#abandoned.signal);
  }

  tryWrite(position: number, length: number, source: Uint8Array, offset: number): boolean {
    this.#disk?.write(position, length, source, offset);
    return this.#disk !== undefined;
  }

  async write(position: number, length: number, source: Uint8Array, offset: number): Promise<void> {
    (await this.disk).write(position, length, source, offset);
  }

  async writeZeroes(position: number, length: number): Promise<void> {
    const disk = await this.disk;
    for (let done = 0, turnStart = performance.now(); done < length; done += ZEROING_STEP_BYTES) {
      if (performance.now() - turnStart > ZEROING_TURN_MS) {
        await setImmediate();
        turnStart = performance.now();
      }
      disk.writeZeroes(position + done, Math.min(ZEROING_STEP_BYTES, length - done));
    }
  }

  discard(position: number, length: number): Promise<void> {
    return this.writeZeroes(position, length);
  }

  /** A flush that the device's user asked for. */
  flush(): Promise<void> | undefined {
    if (this.#flushesDeferred) return undefined;
    const { promise, resolve, reject } = Promise.withResolvers<void>();
    this.#waitingFlushes.add(resolve);
    this.disk
      .then((disk) => disk.flush())
      .then(resolve, (error) => (this.#waitingFlushes.has(resolve) ? reject(error) : this.#onError(error)))
      .finally(() => this.#waitingFlushes.delete(resolve));
    return promise;
  }

  deferFlushes(on: boolean): void {
    this.#flushesDeferred = on;
    if (!on) return;
    for (const resolve of this.#waitingFlushes) resolve();
    this.#waitingFlushes.clear();
  }

  async startTrace(): Promise<void> {
    const disk = await this.disk;
    if (this.#recorder) return;
    disk.startTrace();
    this.#recorder = new RangeRecorder();
  }

  finishTrace(): Trace {
    const ranges = this.#recorder?.ranges;
    if (ranges === undefined || this.#disk === undefined) {
      throw new DeviceError("DEVICE_BAD_REQUEST", "No trace is being recorded. A restart of the daemon ends one.");
    }
    this.#recorder = undefined;
    return { trace: this.#disk.finishTrace(), ranges };
  }
}
