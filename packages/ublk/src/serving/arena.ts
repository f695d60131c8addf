import { createMemoryFile, Mapping, punchHoleSync } from "@varve/native";
import { DEVICES_MAX, PAGE_BYTES, REQUEST_BYTES_MAX, WAITING_REQUESTS_MAX } from "../limits.ts";

/** Where a slot's data starts. The page before it is for a header. */
export const DATA_OFFSET = PAGE_BYTES;
export const SLOT_BYTES = DATA_OFFSET + REQUEST_BYTES_MAX;
/** The slots that devices compete for. Beyond them there is one for each device, so that none can starve. */
const CONTESTED_SLOTS = 1024;
export const SLOTS = CONTESTED_SLOTS + DEVICES_MAX;
/** The space after the slots, for the FUSE journal. */
export const TAIL_BYTES = 2 << 20;

const SLOT_PAGES = SLOT_BYTES / PAGE_BYTES;
const DATA_PAGE = DATA_OFFSET / PAGE_BYTES;
const ARENA_BYTES = SLOTS * SLOT_BYTES + TAIL_BYTES;
const TRIM_INTERVAL_MS = 2000;

/**
 * The request buffers of all devices on one thread, allocated once as a sparse file in memory. The slot released last is
 * taken first, so few are ever touched, and the pages of those that fall out of use go back to the kernel.
 */
export class Arena implements Disposable {
  /** Every slot, end to end, and then the tail. */
  readonly memory: Uint8Array<ArrayBuffer>;
  readonly #fd: number;
  readonly #mapping: Mapping;
  readonly #views: (Uint8Array | undefined)[] = [];
  readonly #touched = new Uint8Array(SLOTS);
  readonly #free: number[] = Array.from({ length: SLOTS }, (_, index) => SLOTS - 1 - index);
  #fewestFree = SLOTS;
  readonly #trimmer = setInterval(() => this.#trim(), TRIM_INTERVAL_MS).unref();

  static createFile(): number {
    return createMemoryFile("varve-arena", ARENA_BYTES);
  }

  /** `fd` comes from `createFile`, perhaps an earlier process's, and stays the caller's to close. */
  constructor(fd: number) {
    this.#fd = fd;
    this.#mapping = new Mapping(fd, 0, ARENA_BYTES, "write");
    this.memory = new Uint8Array(this.#mapping.buffer);
  }

  /** Whether a device that holds this many slots may take another. One that holds none always may. */
  admits(held: number): boolean {
    return held === 0 || (held < WAITING_REQUESTS_MAX && this.#free.length > DEVICES_MAX);
  }

  take(): number {
    const slot = this.#free.pop();
    if (slot === undefined) throw new Error("The arena has no free slot.");
    this.#fewestFree = Math.min(this.#fewestFree, this.#free.length);
    this.#touched[slot] = 1;
    return slot;
  }

  /** Takes a slot in which an earlier process left something. */
  claim(slot: number): void {
    this.#free.splice(this.#free.lastIndexOf(slot), 1);
    this.#touched[slot] = 1;
  }

  release(slot: number): void {
    this.#free.push(slot);
  }

  bytes(slot: number): Uint8Array {
    this.#views[slot] ??= this.memory.subarray(slot * SLOT_BYTES, (slot + 1) * SLOT_BYTES);
    return this.#views[slot];
  }

  /** Where a slot's data lies, in pages of `memory`. */
  dataPage(slot: number): number {
    return slot * SLOT_PAGES + DATA_PAGE;
  }

  [Symbol.dispose](): void {
    clearInterval(this.#trimmer);
    this.#mapping[Symbol.dispose]();
  }

  /** Empties the slots that lay at the bottom of the stack for a whole interval. */
  #trim(): void {
    for (let index = Math.min(this.#fewestFree, this.#free.length) - 1; index >= 0; index--) {
      const slot = this.#free[index];
      if (this.#touched[slot] === 0) break;
      this.#touched[slot] = 0;
      punchHoleSync(this.#fd, slot * SLOT_BYTES, SLOT_BYTES);
    }
    this.#fewestFree = this.#free.length;
  }
}
