import { ENTRY_SECTORS_MAX, SECTOR } from "../limits.ts";

/**
 * Ranges of a device, in order and without overlap, three words each: the first sector; the slot, which is the sector of
 * the layer's file that holds it; and the length, `ZEROED` and the layer's number.
 */
export type Extents = Uint32Array;

export const WORDS = 3;
export const LENGTH_MASK = ENTRY_SECTORS_MAX;
export const ZEROED = 1 << 14;
export const LAYER_SHIFT = 16;
/** Under a millisecond of work, after which the event loop gets a turn. */
export const EXTENTS_PER_TURN = 16 * 1024;

/** A range, in bytes, of which a layer says something: either that it holds data, or that it reads as zeros. */
export interface Extent {
  readonly position: number;
  readonly length: number;
  readonly zeroed: boolean;
}

export class ExtentBuilder {
  #words: Uint32Array;
  #used = 0;

  constructor(capacity = 64) {
    this.#words = new Uint32Array(Math.max(capacity, 1) * WORDS);
  }

  get count(): number {
    return this.#used / WORDS;
  }

  push(start: number, slot: number, meta: number): void {
    if (this.#used === this.#words.length) {
      const words = new Uint32Array(2 * this.#used);
      words.set(this.#words);
      this.#words = words;
    }
    this.#words[this.#used++] = start;
    this.#words[this.#used++] = slot;
    this.#words[this.#used++] = meta;
  }

  /** Adds a run of any length as extents of at most `limit` sectors, the first of which may lengthen the last so far. */
  pushRun(start: number, sectors: number, slot: number, zeroed: boolean, limit = ENTRY_SECTORS_MAX): void {
    const flags = zeroed ? ZEROED : 0;
    const last = this.#used - WORDS;
    let done = 0;
    if (last >= 0) {
      const words = this.#words;
      const length = words[last + 2] & LENGTH_MASK;
      const adjoins = words[last] + length === start && (zeroed || words[last + 1] + length === slot);
      if (adjoins && (words[last + 2] & ZEROED) === flags) {
        done = Math.min(sectors, limit - length);
        words[last + 2] += done;
      }
    }
    for (; done < sectors; done += limit) {
      this.push(start + done, zeroed ? slot : slot + done, Math.min(limit, sectors - done) | flags);
    }
  }

  /** REQUIRES: they fit in the capacity. */
  append(extents: Extents): void {
    this.#words.set(extents, this.#used);
    this.#used += extents.length;
  }

  /** Starts again in the same memory, which the last result shares. */
  clear(): void {
    this.#used = 0;
  }

  finish(): Extents {
    return this.#words.subarray(0, this.#used);
  }
}

/** The extents in bytes, cut off at `size`, with neighbours of one kind joined. */
export function* joinedExtents(extents: Extents, size: number): Generator<Extent> {
  for (let at = 0; at < extents.length && extents[at] * SECTOR < size; ) {
    const start = extents[at];
    const flags = extents[at + 2] & ZEROED;
    let end = start;
    for (; at < extents.length && extents[at] === end && (extents[at + 2] & ZEROED) === flags; at += WORDS) {
      end += extents[at + 2] & LENGTH_MASK;
    }
    yield { position: start * SECTOR, length: Math.min(end * SECTOR, size) - start * SECTOR, zeroed: flags !== 0 };
  }
}
