export const CHUNK_SIZE = 64 * 1024;
export const KEY_WORDS = 4;
export const NONE = -1;

/** Somebody has read the chunk. */
export const USED = 1;
/** Somebody came back to the chunk after reading elsewhere, or after a pause. */
export const REUSED = 2;
/** Whoever reads the chunk first should ask for the next stretch of read-ahead. */
export const MARKED = 4;

// The words of a slot. Links hold a slot's number plus one, so that untouched memory is an empty table.
const VERSION = 0;
const KEY = 1;
const CHUNK = 5;
const NEXT = 6;
const FLAGS = 7;
const USED_AT = 8;
const SLOT_WORDS = 9;

// A blob's clock ticks when a reader moves to another chunk, and by `TICKS_PER_SECOND`. Uses closer together than
// `VISIT_TICKS` are one visit: a scan reads each chunk in many pieces, and not quite in order.
const CLOCKS = 4096;
const TICKS_PER_SECOND = 8;
const VISIT_TICKS = 12;
/** A reader that races with the writer may be led in circles. It then reports a miss, which is always safe. */
const CHAIN_STEPS_MAX = 64;

export interface SlotMemory {
  readonly slots: Int32Array;
  readonly buckets: Int32Array;
  /** One for each group of blobs, and a last one for the time. */
  readonly clocks: Int32Array;
}

/**
 * Says which slot of the cache holds which chunk of which blob. One thread changes it, and any thread reads it without
 * a lock: a slot's version is odd while its bytes may be read, and changes before they do.
 */
export class SlotTable {
  readonly memory: SlotMemory;
  readonly #slots: Int32Array;
  readonly #buckets: Int32Array;
  readonly #clocks: Int32Array;

  constructor(memory: SlotMemory) {
    this.memory = memory;
    this.#slots = memory.slots;
    this.#buckets = memory.buckets;
    this.#clocks = memory.clocks;
  }

  static create(slotCount: number): SlotTable {
    const words = (count: number): Int32Array => new Int32Array(new SharedArrayBuffer(4 * count));
    const buckets = words(2 ** Math.ceil(Math.log2(slotCount)));
    return new SlotTable({ slots: words(slotCount * SLOT_WORDS), buckets, clocks: words(CLOCKS + 1) });
  }

  find(key: Int32Array, chunk: number): number {
    let slot = this.#buckets[mix(key[0], chunk) & (this.#buckets.length - 1)] - 1;
    for (let steps = 0; slot !== NONE && steps < CHAIN_STEPS_MAX; steps++) {
      if (this.#holds(slot, key, chunk)) return slot;
      slot = this.#slots[slot * SLOT_WORDS + NEXT] - 1;
    }
    return NONE;
  }

  /** Gives a version to check with `isCurrent` after reading the slot, or 0 if it may not be read as this chunk. */
  beginRead(slot: number, key: Int32Array, chunk: number): number {
    if (slot === NONE) return 0;
    const version = Atomics.load(this.#slots, slot * SLOT_WORDS + VERSION);
    return version & 1 && this.#holds(slot, key, chunk) ? version : 0;
  }

  isCurrent(slot: number, version: number): boolean {
    return Atomics.load(this.#slots, slot * SLOT_WORDS + VERSION) === version;
  }

  /** Notes a read, and says whether it is the first of a `MARKED` chunk. Races here cost only accuracy. */
  touch(slot: number, key: Int32Array, moved: boolean): boolean {
    const base = slot * SLOT_WORDS;
    const clock = key[1] & (CLOCKS - 1);
    if (moved) this.#clocks[clock]++;
    const now = (this.#clocks[clock] + this.#clocks[CLOCKS]) | 0;
    const flags = this.#slots[base + FLAGS];
    const returned = flags & USED && ((now - this.#slots[base + USED_AT]) | 0) > VISIT_TICKS;
    this.#slots[base + USED_AT] = now;
    this.#slots[base + FLAGS] = (flags & ~MARKED) | USED | (returned ? REUSED : 0);
    return (flags & MARKED) !== 0;
  }

  passSecond(): void {
    this.#clocks[CLOCKS] += TICKS_PER_SECOND;
  }

  /** Makes the next read of any chunk of the blob a new visit. */
  endVisits(key: Int32Array): void {
    this.#clocks[key[1] & (CLOCKS - 1)] += VISIT_TICKS + 1;
  }

  flags(slot: number): number {
    return this.#slots[slot * SLOT_WORDS + FLAGS];
  }

  setFlags(slot: number, flags: number): void {
    this.#slots[slot * SLOT_WORDS + FLAGS] = flags;
  }

  /** A number that stands for the slot's chunk, as `fingerprint` gives it. */
  fingerprintOf(slot: number): number {
    return mix(this.#slots[slot * SLOT_WORDS + KEY], this.#slots[slot * SLOT_WORDS + CHUNK]);
  }

  /** A number that stands for the slot's blob, as `blobMark` gives it. */
  blobMarkOf(slot: number): number {
    return blobMark(this.#slots, slot * SLOT_WORDS + KEY);
  }

  fingerprint(key: Int32Array, chunk: number): number {
    return mix(key[0], chunk);
  }

  /** Enters a chunk, which nobody reads until `setReadable`. */
  insert(slot: number, key: Int32Array, chunk: number, flags: number): void {
    const base = slot * SLOT_WORDS;
    const bucket = mix(key[0], chunk) & (this.#buckets.length - 1);
    this.#slots.set(key, base + KEY);
    this.#slots[base + CHUNK] = chunk;
    this.#slots[base + FLAGS] = flags;
    this.#slots[base + NEXT] = this.#buckets[bucket];
    this.#buckets[bucket] = slot + 1;
  }

  setReadable(slot: number, readable: boolean): void {
    const at = slot * SLOT_WORDS + VERSION;
    if (Boolean(this.#slots[at] & 1) !== readable) Atomics.add(this.#slots, at, 1);
  }

  remove(slot: number): void {
    this.setReadable(slot, false);
    const bucket = this.fingerprintOf(slot) & (this.#buckets.length - 1);
    const next = this.#slots[slot * SLOT_WORDS + NEXT];
    let before = this.#buckets[bucket] - 1;
    if (before === slot) {
      this.#buckets[bucket] = next;
      return;
    }
    while (this.#slots[before * SLOT_WORDS + NEXT] !== slot + 1) before = this.#slots[before * SLOT_WORDS + NEXT] - 1;
    this.#slots[before * SLOT_WORDS + NEXT] = next;
  }

  /** Makes every lookup a miss, and fails the reads under way in the first `slotCount` slots. */
  close(slotCount: number): void {
    this.#buckets.fill(0);
    for (let slot = 0; slot < slotCount; slot++) this.setReadable(slot, false);
  }

  #holds(slot: number, key: Int32Array, chunk: number): boolean {
    const slots = this.#slots;
    const base = slot * SLOT_WORDS;
    return (
      slots[base + CHUNK] === chunk &&
      slots[base + KEY] === key[0] &&
      slots[base + KEY + 1] === key[1] &&
      slots[base + KEY + 2] === key[2] &&
      slots[base + KEY + 3] === key[3]
    );
  }
}

/** 52 bits of a key. */
export function blobMark(words: Int32Array, at = 0): number {
  return (words[at] >>> 0) * 2 ** 20 + (words[at + 1] >>> 12);
}

/** Keys are hashes already, so this only has to spread a blob's chunks. */
function mix(keyWord: number, chunk: number): number {
  const hash = Math.imul(keyWord + chunk, 0x9e3779b1);
  return hash ^ (hash >>> 15);
}
