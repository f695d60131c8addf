import { setImmediate } from "node:timers/promises";
import { ENTRY_SECTORS_MAX } from "../limits.ts";
import { ExtentBuilder, type Extents, LENGTH_MASK, WORDS, ZEROED } from "./extents.ts";

const LEAF_EXTENTS = 64;
export const PART_EXTENTS_MAX = 8192;
const LEAF_WORDS = LEAF_EXTENTS * WORDS;

/**
 * The changing index of a writable layer: extents in sorted leaves that share one array, under a sorted list of leaves.
 *
 * It is used as a cursor. `seek` finds the piece at a sector, a range that lies within one extent or one gap, and
 * `assign` replaces that piece. A zeroed extent keeps its slot, or has slot 0 if it never had one.
 */
export class ExtentMap {
  /** The piece that `seek` found. */
  sectors = 0;
  slot = 0;
  mapped = false;
  zeroed = false;

  #pool = new Uint32Array(LEAF_WORDS);
  #poolUsed = LEAF_WORDS;
  // For each leaf in order: the start of its first extent (0 for the first leaf), its place in the pool, and its words.
  readonly #keys = [0];
  readonly #bases = [0];
  readonly #fills = [0];
  #count = 0;

  #start = 0;
  #leaf = 0;
  /** The place in the leaf of the first extent that starts after the piece does. */
  #after = 0;

  get count(): number {
    return this.#count;
  }

  /** Finds the piece that starts at `start` and is at most `limit` sectors long. */
  seek(start: number, limit: number): void {
    const keys = this.#keys;
    const pool = this.#pool;
    let leaf = 0;
    for (let span = keys.length; span > 1; ) {
      const half = span >>> 1;
      leaf += half & -Number(keys[leaf + half] <= start);
      span -= half;
    }
    const base = this.#bases[leaf];
    const fill = this.#fills[leaf];
    // A scan beats a search here, because the processor fetches the leaf's few lines ahead.
    let after = fill;
    while (after > 0 && pool[base + after - WORDS] > start) after -= WORDS;
    this.#start = start;
    this.#leaf = leaf;
    this.#after = after;

    const at = base + after - WORDS;
    const left = after > 0 ? pool[at] + (pool[at + 2] & LENGTH_MASK) - start : 0;
    this.mapped = left > 0;
    if (left > 0) {
      this.sectors = Math.min(limit, left);
      this.slot = pool[at + 1] === 0 ? 0 : pool[at + 1] + start - pool[at];
      this.zeroed = (pool[at + 2] & ZEROED) !== 0;
    } else {
      const next = after < fill ? pool[base + after] : leaf + 1 < keys.length ? keys[leaf + 1] : start + limit;
      this.sectors = Math.min(limit, next - start);
      this.slot = 0;
      this.zeroed = false;
    }
  }

  /** Maps the piece that `seek` has just found. REQUIRES: it fits in an entry. */
  assign(slot: number, zeroed: boolean): void {
    const start = this.#start;
    const sectors = this.sectors;
    if (this.#fills[this.#leaf] + 2 * WORDS > LEAF_WORDS) {
      this.#splitLeaf();
      this.seek(start, sectors);
    }
    const pool = this.#pool;
    const base = this.#bases[this.#leaf];
    let at = base + this.#after;
    if (this.mapped) {
      const old = at - WORDS;
      const head = start - pool[old];
      const tail = (pool[old + 2] & LENGTH_MASK) - head - sectors;
      const flags = pool[old + 2] & ZEROED;
      if (tail > 0) this.#insert(at, start + sectors, this.slot === 0 ? 0 : this.slot + sectors, tail | flags);
      if (head > 0) pool[old + 2] = head | flags;
      else {
        this.#delete(old);
        at = old;
      }
    }
    this.#insert(at, start, slot, sectors | (zeroed ? ZEROED : 0));
    if (at + WORDS < base + this.#fills[this.#leaf]) this.#join(at);
    if (at > base) this.#join(at - WORDS);
  }

  /** Maps a range of any length, whatever it held. */
  set(start: number, sectors: number, slot: number, zeroed: boolean): void {
    for (let done = 0; done < sectors; ) {
      this.seek(start + done, Math.min(sectors - done, ENTRY_SECTORS_MAX));
      const length = this.sectors;
      this.assign(slot === 0 ? 0 : slot + done, zeroed);
      done += length;
    }
  }

  /**
   * The extents as a layer stores them: joined where they can be, and with no slots for zeros. The parts share one small
   * array, because fresh memory for all of them would cost more than the copying. REQUIRES: no change meanwhile.
   */
  *parts(): Generator<Extents> {
    const part = new ExtentBuilder(Math.min(this.#count, PART_EXTENTS_MAX));
    for (let leaf = 0; leaf < this.#keys.length; leaf++) {
      if (part.count + LEAF_EXTENTS > PART_EXTENTS_MAX) {
        yield part.finish();
        part.clear();
      }
      this.#copyLeaf(leaf, part);
    }
    yield part.finish();
  }

  extents(): Extents {
    const all = new ExtentBuilder(this.#count);
    for (const part of this.parts()) all.append(part);
    return all.finish();
  }

  /** `extents`, with turns for the event loop. REQUIRES: no change meanwhile. */
  async extentsInTurns(): Promise<Extents> {
    const all = new ExtentBuilder(this.#count);
    for (const part of this.parts()) {
      await setImmediate();
      all.append(part);
    }
    return all.finish();
  }

  #copyLeaf(leaf: number, output: ExtentBuilder): void {
    const pool = this.#pool;
    for (let at = this.#bases[leaf], end = at + this.#fills[leaf]; at < end; at += WORDS) {
      const zeroed = (pool[at + 2] & ZEROED) !== 0;
      output.pushRun(pool[at], pool[at + 2] & LENGTH_MASK, zeroed ? 0 : pool[at + 1], zeroed);
    }
  }

  #insert(at: number, start: number, slot: number, meta: number): void {
    const pool = this.#pool;
    pool.copyWithin(at + WORDS, at, this.#bases[this.#leaf] + this.#fills[this.#leaf]);
    pool[at] = start;
    pool[at + 1] = slot;
    pool[at + 2] = meta;
    this.#fills[this.#leaf] += WORDS;
    this.#count++;
  }

  #delete(at: number): void {
    this.#pool.copyWithin(at, at + WORDS, this.#bases[this.#leaf] + this.#fills[this.#leaf]);
    this.#fills[this.#leaf] -= WORDS;
    this.#count--;
  }

  /** Makes one extent of the one at `at` and the next, if the second continues the first. */
  #join(at: number): void {
    const pool = this.#pool;
    const next = at + WORDS;
    const length = pool[at + 2] & LENGTH_MASK;
    const nextLength = pool[next + 2] & LENGTH_MASK;
    if (pool[next + 1] !== (pool[at + 1] === 0 ? 0 : pool[at + 1] + length) || pool[next] !== pool[at] + length) return;
    if ((pool[at + 2] ^ pool[next + 2]) & ZEROED || length + nextLength > ENTRY_SECTORS_MAX) return;
    pool[at + 2] += nextLength;
    this.#delete(next);
  }

  #splitLeaf(): void {
    const leaf = this.#leaf;
    if (this.#poolUsed === this.#pool.length) {
      const pool = new Uint32Array(2 * this.#pool.length);
      pool.set(this.#pool);
      this.#pool = pool;
    }
    const base = this.#poolUsed;
    const kept = (LEAF_EXTENTS / 2) * WORDS;
    this.#poolUsed += LEAF_WORDS;
    this.#pool.copyWithin(base, this.#bases[leaf] + kept, this.#bases[leaf] + this.#fills[leaf]);
    this.#keys.splice(leaf + 1, 0, this.#pool[base]);
    this.#bases.splice(leaf + 1, 0, base);
    this.#fills.splice(leaf + 1, 0, this.#fills[leaf] - kept);
    this.#fills[leaf] = kept;
  }
}
