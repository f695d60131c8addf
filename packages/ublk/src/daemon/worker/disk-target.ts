import { once, setMaxListeners } from "node:events";
import { setImmediate } from "node:timers/promises";
import { Serial } from "@varve/native/portable";
import type { Disk } from "@varve/overlaybd";
import type { Trace } from "../../devices.ts";
import { DeviceError } from "../../errors.ts";
import type { BlockTarget } from "../../target.ts";
import { RangeRecorder } from "./range-recorder.ts";
import { isOutage, Waiting } from "./waiting.ts";

/** Zeroing frees the upper's pages as it goes, which for a long range would hold up the worker's other devices. */
const ZEROING_STEP_BYTES = 8 << 20;
const ZEROING_TURN_MS = 2;
/** A request that has waited this long is stalled, rather than merely in flight. */
const STALLED_MS = 1000;

/** An overlaybd disk as a block target. After a crash it is served before it is open again, and requests wait. */
export class DiskTarget implements BlockTarget {
  size: number;
  #disk: Disk | undefined;
  #opening = Promise.withResolvers<Disk>();
  #recorder: RangeRecorder | undefined;
  /** Why requests no longer wait for the disk. */
  #failure: Error | undefined;
  readonly #changes = new EventTarget();
  readonly #waiting: Waiting;
  readonly #waitsForSpace: boolean;
  readonly #zeroing = new Serial();
  #zeroingSinceTurnMs = 0;
  #abandoned = false;
  #flushesDeferred = false;
  readonly #waitingFlushes = new Set<() => void>();
  readonly #onError: (error: unknown) => void;

  constructor(
    size: number,
    patience: { patient?: boolean; waitsForSpace?: boolean },
    onError: (error: unknown) => void,
  ) {
    this.#waitsForSpace = patience.waitsForSpace === true;
    this.size = size;
    this.#onError = onError;
    this.#waiting = new Waiting(onError, patience.patient === true);
    setMaxListeners(0, this.#changes);
    this.#opening.promise.catch(() => {});
  }

  /** For the daemon's own calls, which fail rather than wait once an attempt to open the disk has. */
  get disk(): Promise<Disk> {
    return this.#disk ? Promise.resolve(this.#disk) : this.#opening.promise;
  }

  async open(disk: Disk): Promise<void> {
    if (this.#abandoned) return disk.close({ flush: false });
    this.#disk = disk;
    this.size = disk.size;
    this.#opening.resolve(disk);
    this.#changes.dispatchEvent(new Event("change"));
  }

  /** Fails requests until `open`. Through a remote store's outage they go on waiting. */
  failToOpen(error: Error): void {
    this.#opening.reject(error);
    if (!this.#abandoned) this.#failure = isOutage(error) ? undefined : error;
    this.#changes.dispatchEvent(new Event("change"));
  }

  /** A killed process cannot die while a request of its own waits. */
  endStalledRequests(): void {
    this.#waiting.end(new DeviceError("DEVICE_BUSY", "A detach ended a stalled request."), STALLED_MS);
  }

  /** Fails the requests that wait, perhaps for a registry that is gone, so that the device can be removed. */
  abandon(): void {
    const reason = new DeviceError("DEVICE_NOT_FOUND", "The device was detached.");
    this.failToOpen(reason);
    this.#abandoned = true;
    this.#waiting.end(reason);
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
    await this.#whenOpen((disk, signal) => disk.read(position, length, target, offset, signal));
  }

  tryWrite(position: number, length: number, source: Uint8Array, offset: number): boolean {
    this.#disk?.write(position, length, source, offset);
    return this.#disk !== undefined;
  }

  write(position: number, length: number, source: Uint8Array, offset: number): Promise<void> {
    return this.#whenOpen((disk) => disk.write(position, length, source, offset), this.#waitsForSpace);
  }

  /** One range at a time, so that a device's many discards share one turn's budget. */
  writeZeroes(position: number, length: number): Promise<void> {
    return this.#whenOpen((disk) => this.#zeroing.run(() => this.#zero(disk, position, length)), this.#waitsForSpace);
  }

  discard(position: number, length: number): Promise<void> {
    return this.writeZeroes(position, length);
  }

  /** A flush that the device's user asked for. */
  flush(): Promise<void> | undefined {
    if (this.#flushesDeferred) return undefined;
    const { promise, resolve, reject } = Promise.withResolvers<void>();
    this.#waitingFlushes.add(resolve);
    this.#whenOpen((disk) => disk.flush())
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

  #whenOpen(work: (disk: Disk, signal: AbortSignal) => void | Promise<void>, waitsForSpace = false): Promise<void> {
    return this.#waiting.run(async (signal) => {
      while (this.#disk === undefined || this.#abandoned) {
        if (this.#failure) throw this.#failure;
        await once(this.#changes, "change", { signal });
      }
      await work(this.#disk, signal);
    }, waitsForSpace);
  }

  async #zero(disk: Disk, position: number, length: number): Promise<void> {
    for (let done = 0; done < length; done += ZEROING_STEP_BYTES) {
      if (this.#zeroingSinceTurnMs > ZEROING_TURN_MS) {
        await setImmediate();
        this.#zeroingSinceTurnMs = 0;
      }
      const start = performance.now();
      disk.writeZeroes(position + done, Math.min(ZEROING_STEP_BYTES, length - done));
      this.#zeroingSinceTurnMs += performance.now() - start;
    }
  }
}
