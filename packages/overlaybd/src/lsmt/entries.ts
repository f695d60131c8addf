// Index entries as stored: four little-endian words. Every machine that Node runs on with this addon is little-endian.
import { type Extents, LENGTH_MASK, WORDS, ZEROED } from "../extents/extents.ts";
import { FIRST_DATA_SECTOR } from "./header.ts";

export const ENTRY_BYTES = 16;
export const ENTRY_WORDS = 4;

const OFFSET_HIGH_MASK = 0x3ffff;
const LENGTH_SHIFT = 18;
const SLOT_HIGH_MASK = 0x7fffff;
const ZEROED_BIT = 1 << 23;

export function entryWords(bytes: Uint8Array): Uint32Array {
  return new Uint32Array(bytes.buffer, bytes.byteOffset, Math.floor(bytes.length / ENTRY_BYTES) * ENTRY_WORDS);
}

export function isPadding(words: Uint32Array, at: number): boolean {
  return words[at] === 0xffffffff && (words[at + 1] & OFFSET_HIGH_MASK) === OFFSET_HIGH_MASK;
}

export function entryStart(words: Uint32Array, at: number): number {
  return words[at] + (words[at + 1] & OFFSET_HIGH_MASK) * 2 ** 32;
}

export function entryLength(words: Uint32Array, at: number): number {
  return words[at + 1] >>> LENGTH_SHIFT;
}

export function entrySlot(words: Uint32Array, at: number): number {
  return words[at + 2] + (words[at + 3] & SLOT_HIGH_MASK) * 2 ** 32;
}

export function isZeroedEntry(words: Uint32Array, at: number): boolean {
  return (words[at + 3] & ZEROED_BIT) !== 0;
}

export function entryTag(words: Uint32Array, at: number): number {
  return words[at + 3] >>> 24;
}

export function putEntry(
  words: Uint32Array,
  at: number,
  start: number,
  length: number,
  slot: number,
  zeroed: boolean,
): void {
  words[at] = start;
  words[at + 1] = length << LENGTH_SHIFT;
  // Upstream checks the range of a zeroed entry's slot, though it never reads there.
  words[at + 2] = zeroed && slot === 0 ? FIRST_DATA_SECTOR : slot;
  words[at + 3] = zeroed ? ZEROED_BIT : 0;
}

/** REQUIRES: `words` has room. */
export function putEntries(extents: Extents, words: Uint32Array): void {
  for (let from = 0, at = 0; from < extents.length; from += WORDS, at += ENTRY_WORDS) {
    const meta = extents[from + 2];
    putEntry(words, at, extents[from], meta & LENGTH_MASK, extents[from + 1], (meta & ZEROED) !== 0);
  }
}

/** Encodes extents, with padding entries up to a multiple of `multiple` entries. */
export function encodeEntries(extents: Extents, multiple = 1): Uint8Array {
  const count = extents.length / WORDS;
  const bytes = Buffer.allocUnsafeSlow(Math.ceil(count / multiple) * multiple * ENTRY_BYTES);
  const words = entryWords(bytes);
  putEntries(extents, words);
  for (let at = count * ENTRY_WORDS; at < words.length; at += ENTRY_WORDS)
    words.set([0xffffffff, OFFSET_HIGH_MASK, 0, 0], at);
  return bytes;
}
