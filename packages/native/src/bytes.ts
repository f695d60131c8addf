import { addon } from "./addon.ts";

const native = addon as {
  crc32cUpdate(seed: number, bytes: Uint8Array, offset: number, length: number): number;
  zerosOnly(bytes: Uint8Array, offset: number, length: number): boolean;
  zerosRun(bytes: Uint8Array, offset: number, length: number, blockSize: number, firstBlockSize: number): number;
};

/**
 * Runs the CRC-32C register from `seed` over the bytes, with no inversion before or after, as overlaybd does. The
 * standard checksum is `~crc32c(~0, bytes) >>> 0`.
 */
export function crc32c(seed: number, bytes: Uint8Array, offset = 0, length = bytes.length - offset): number {
  return native.crc32cUpdate(seed, bytes, offset, length) >>> 0;
}

export function isAllZero(bytes: Uint8Array, offset = 0, length = bytes.length - offset): boolean {
  return native.zerosOnly(bytes, offset, length);
}

/**
 * Measures the leading run of blocks that are all zeros, or that all hold data. Gives its length in bytes, negated for
 * zeros. `firstBlockSize` is for a range that starts in the middle of a block.
 */
export function leadingRun(
  bytes: Uint8Array,
  offset: number,
  length: number,
  blockSize: number,
  firstBlockSize = blockSize,
): number {
  return native.zerosRun(bytes, offset, length, blockSize, firstBlockSize);
}
