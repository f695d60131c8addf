import { addon } from "./addon.ts";

const native = addon as {
  alignmentGap(bytes: Uint8Array, alignment: number): number;
  alignmentPreferHugePages(bytes: Uint8Array): void;
};

const PAGE = 4096;
const HUGE_PAGE = 2 * 1024 * 1024;

/**
 * Uninitialised bytes that start on a page boundary. A large `Buffer` starts 16 bytes past one, and on AMD processors
 * the kernel copies pages to such an address at less than half the speed.
 */
export function alignedBuffer(length: number): Buffer {
  const padded = Buffer.allocUnsafeSlow(length + PAGE);
  const start = native.alignmentGap(padded, PAGE);
  return padded.subarray(start, start + length);
}

/** Zeroed words in shared memory, for reading at random. A large table asks for huge pages, which spare TLB misses. */
export function sharedTable(words: number): Uint32Array {
  if (4 * words < HUGE_PAGE) return new Uint32Array(new SharedArrayBuffer(4 * words));
  const bytes = Math.ceil((4 * words) / HUGE_PAGE) * HUGE_PAGE;
  // The padding for alignment is never touched, so it takes no memory.
  const memory = new Uint8Array(new SharedArrayBuffer(bytes + HUGE_PAGE));
  const start = native.alignmentGap(memory, HUGE_PAGE);
  native.alignmentPreferHugePages(memory.subarray(start, start + bytes));
  return new Uint32Array(memory.buffer, start, words);
}
