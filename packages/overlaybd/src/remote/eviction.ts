import { NONE, REUSED, type SlotTable, USED } from "./slot-table.ts";

const PROTECTED_SHARE = 0.75;

export const PROBATION = 1;
export const PROTECTED = 2;
export type Segment = typeof PROBATION | typeof PROTECTED;

/**
 * Chooses what leaves the cache, by segmented LRU. A new chunk is on probation, and only one that was used again is
 * protected, so a scan replaces nothing but other chunks on probation. Readers on other threads can only set flags,
 * so a chunk moves when it reaches the cold end of its list, and not when it is read.
 */
export class EvictionOrder {
  readonly #table: SlotTable;
  readonly #protectedMax: number;
  // Two rings through these arrays, each with a head at the index of its segment. Slots come after the heads.
  readonly #colder: Int32Array;
  readonly #warmer: Int32Array;
  readonly #segments: Uint8Array;
  /** Chunks that were used and then evicted. Without them, a new working set could never displace the protected one. */
  readonly #ghosts: Int32Array;
  readonly #counts = [0, 0, 0];

  constructor(table: SlotTable, slotCount: number) {
    this.#table = table;
    this.#protectedMax = Math.floor(slotCount * PROTECTED_SHARE);
    this.#colder = new Int32Array(node(slotCount));
    this.#warmer = new Int32Array(node(slotCount));
    this.#segments = new Uint8Array(slotCount);
    this.#ghosts = new Int32Array(slotCount);
    for (const head of [PROBATION, PROTECTED]) this.#colder[head] = this.#warmer[head] = head;
  }

  get size(): number {
    return this.#counts[PROBATION] + this.#counts[PROTECTED];
  }

  wasEvictedLately(fingerprint: number): boolean {
    return this.#ghosts[(fingerprint >>> 0) % this.#ghosts.length] === fingerprint;
  }

  /** Puts a slot at the warm end of a segment. */
  add(slot: number, segment: Segment): void {
    const added = node(slot);
    const warmest = this.#colder[segment];
    this.#colder[added] = warmest;
    this.#warmer[added] = segment;
    this.#warmer[warmest] = this.#colder[segment] = added;
    this.#segments[slot] = segment;
    this.#counts[segment]++;
  }

  remove(slot: number): void {
    const removed = node(slot);
    this.#warmer[this.#colder[removed]] = this.#warmer[removed];
    this.#colder[this.#warmer[removed]] = this.#colder[removed];
    this.#counts[this.#segments[slot]]--;
  }

  /** Picks the slot to give up, or `NONE` if there is none. The caller removes it. */
  victim(): number {
    // Readers may flag chunks as fast as this clears them, so the search is bounded.
    for (let chances = 2 * this.size; this.size > 0; chances--) {
      const crowded = this.#counts[PROTECTED] > this.#protectedMax || this.#counts[PROBATION] === 0;
      const slot = this.#warmer[crowded ? PROTECTED : PROBATION] - node(0);
      const flags = this.#table.flags(slot);
      const reused = chances > 0 && (flags & REUSED) !== 0;
      if (!crowded && !reused) {
        const fingerprint = this.#table.fingerprintOf(slot);
        if (flags & USED) this.#ghosts[(fingerprint >>> 0) % this.#ghosts.length] = fingerprint;
        return slot;
      }
      this.#table.setFlags(slot, flags & ~REUSED);
      this.remove(slot);
      this.add(slot, reused ? PROTECTED : PROBATION);
    }
    return NONE;
  }

  /** Every slot, from cold to warm within each segment. A chunk that has earned protection is given as protected. */
  *[Symbol.iterator](): Generator<[slot: number, segment: Segment]> {
    for (const segment of [PROTECTED, PROBATION] as const) {
      for (let at = this.#warmer[segment]; at !== segment; at = this.#warmer[at]) {
        const slot = at - node(0);
        yield [slot, this.#table.flags(slot) & REUSED ? PROTECTED : segment];
      }
    }
  }
}

function node(slot: number): number {
  return slot + PROTECTED + 1;
}
