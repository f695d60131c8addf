import { constants } from "node:os";
import { Serial } from "@varve/native/portable";
import type { DeviceCounts } from "../devices.ts";
import { isFullDisk } from "../errors.ts";
import { REQUEST_BYTES_MAX, SECTOR_BYTES } from "../limits.ts";
import type { BlockTarget } from "../target.ts";

const { EINVAL, EIO, ENOSPC, EROFS } = constants.errno;

export const noCounts = (): Record<keyof DeviceCounts, number> => ({
  reads: 0,
  readBytes: 0,
  writes: 0,
  writtenBytes: 0,
  discards: 0,
  flushes: 0,
  errors: 0,
});

/** Zero, or a positive errno. */
export type Status = number;

/** Does part of an edit to the bytes from `start` to `end` of the edited range, which lie at `offset` in `sector`. */
type Patch = (sector: Uint8Array, offset: number, start: number, end: number) => void;

function isAligned(position: number, length: number): boolean {
  // The low bits survive the conversion to 32 bits.
  return ((position | length) & (SECTOR_BYTES - 1)) === 0;
}

const roundDown = (position: number): number => position - (position % SECTOR_BYTES);
const roundUp = (position: number): number => roundDown(position + SECTOR_BYTES - 1);

/**
 * A target as the front ends need it: any range may be asked for, nothing throws, and everything is counted. A file's
 * users, unlike a block device's, need not keep to sectors.
 */
export class CheckedTarget {
  readonly counters = noCounts();
  readonly readOnly: boolean;
  readonly #target: BlockTarget;
  readonly #onError: (error: unknown) => void;
  readonly #patches = new Serial();

  constructor(target: BlockTarget, onError: (error: unknown) => void, readOnly = target.write === undefined) {
    this.#target = target;
    this.#onError = onError;
    this.readOnly = readOnly;
  }

  get size(): number {
    return this.#target.size;
  }

  tryRead(position: number, length: number, buffer: Uint8Array, offset: number): boolean {
    if (!this.tryPeek(position, length, buffer, offset)) return false;
    this.countRead(length);
    return true;
  }

  /** `tryRead` for what nobody has asked for yet, and so is not counted. */
  tryPeek(position: number, length: number, buffer: Uint8Array, offset: number): boolean {
    if (!isAligned(position, length) || !this.#contains(position, length)) return false;
    try {
      return this.#target.tryRead?.(position, length, buffer, offset) === true;
    } catch {
      // The slow path meets the fault again, and reports it.
      return false;
    }
  }

  countRead(length: number): void {
    this.counters.reads++;
    this.counters.readBytes += length;
  }

  tryWrite(position: number, length: number, buffer: Uint8Array, offset: number): boolean {
    if (this.readOnly || !isAligned(position, length) || !this.#contains(position, length)) return false;
    try {
      if (!this.#target.tryWrite?.(position, length, buffer, offset)) return false;
    } catch {
      return false;
    }
    this.counters.writes++;
    this.counters.writtenBytes += length;
    return true;
  }

  read(position: number, length: number, buffer: Uint8Array, offset: number): Promise<Status> {
    if (!this.#contains(position, length)) return this.#refuse(EINVAL);
    return this.#attempt(async () => {
      if (isAligned(position, length)) await this.#target.read(position, length, buffer, offset);
      else await this.#readUnaligned(position, length, buffer, offset);
      this.countRead(length);
    });
  }

  write(position: number, length: number, buffer: Uint8Array, offset: number, durable: boolean): Promise<Status> {
    return this.#change(position, length, durable, async () => {
      await this.#edit(
        position,
        length,
        (start, end) => this.#target.write?.(position + start, end - start, buffer, offset + start),
        (sector, at, start, end) => sector.set(buffer.subarray(offset + start, offset + end), at),
      );
      this.counters.writes++;
      this.counters.writtenBytes += length;
    });
  }

  writeZeroes(position: number, length: number, durable: boolean): Promise<Status> {
    return this.#change(position, length, durable, async () => {
      await this.#edit(
        position,
        length,
        (start, end) => this.#zero(position + start, end - start),
        (sector, at, start, end) => sector.fill(0, at, at + end - start),
      );
      this.counters.discards++;
    });
  }

  /** Only a block device asks for this, so the range is aligned. */
  discard(position: number, length: number): Promise<Status> {
    return this.#change(position, length, false, async () => {
      await this.#target.discard?.(position, length);
      this.counters.discards++;
    });
  }

  flush(): Promise<Status> {
    return this.#attempt(async () => {
      await this.#target.flush?.();
      this.counters.flushes++;
    });
  }

  #contains(position: number, length: number): boolean {
    return position + length <= this.#target.size;
  }

  #change(position: number, length: number, durable: boolean, work: () => Promise<void>): Promise<Status> {
    if (this.readOnly) return this.#refuse(EROFS);
    if (!this.#contains(position, length)) return this.#refuse(ENOSPC);
    const changed = this.#attempt(work);
    return durable ? changed.then((status) => status || this.flush()) : changed;
  }

  async #refuse(status: Status): Promise<Status> {
    this.counters.errors++;
    return status;
  }

  async #attempt(work: () => Promise<void>): Promise<Status> {
    try {
      await work();
      return 0;
    } catch (error) {
      this.#onError(error);
      return this.#refuse(isFullDisk(error) ? ENOSPC : EIO);
    }
  }

  async #readUnaligned(position: number, length: number, buffer: Uint8Array, offset: number): Promise<void> {
    const start = roundDown(position);
    const whole = Buffer.allocUnsafeSlow(roundUp(position + length) - start);
    for (let done = 0; done < whole.length; done += REQUEST_BYTES_MAX) {
      await this.#target.read(start + done, Math.min(REQUEST_BYTES_MAX, whole.length - done), whole, done);
    }
    buffer.set(whole.subarray(position - start, position - start + length), offset);
  }

  async #zero(position: number, length: number): Promise<void> {
    if (this.#target.writeZeroes) return this.#target.writeZeroes(position, length);
    const zeros = new Uint8Array(Math.min(length, REQUEST_BYTES_MAX));
    for (let done = 0; done < length; done += zeros.length) {
      await this.#target.write?.(position + done, Math.min(zeros.length, length - done), zeros, 0);
    }
  }

  /** Gives a range's whole sectors to `replace`, and the part of a sector at either end to `patch`. */
  async #edit(
    position: number,
    length: number,
    replace: (start: number, end: number) => void | Promise<void>,
    patch: Patch,
  ): Promise<void> {
    const start = Math.min(length, roundUp(position) - position);
    const end = Math.max(start, roundDown(position + length) - position);
    if (start > 0) await this.#patchSector(position, 0, start, patch);
    if (end > start) await replace(start, end);
    if (length > end) await this.#patchSector(position, end, length, patch);
  }

  /** Patches take turns, or two writers of one sector would each put back the other's old bytes. */
  #patchSector(position: number, start: number, end: number, patch: Patch): Promise<void> {
    const sectorPosition = roundDown(position + start);
    return this.#patches.run(async () => {
      const sector = new Uint8Array(SECTOR_BYTES);
      await this.#target.read(sectorPosition, SECTOR_BYTES, sector, 0);
      patch(sector, position + start - sectorPosition, start, end);
      await this.#target.write?.(sectorPosition, SECTOR_BYTES, sector, 0);
    });
  }
}
