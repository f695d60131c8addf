import { invalidArgument, OverlaybdError } from "./errors.ts";

export const SECTOR = 512;
/** The unit in which zeros are found, and to which data is aligned. */
export const PAGE = 4096;
export const PAGE_SECTORS = PAGE / SECTOR;

// These are upstream's limits, so that it can read all that we write.
export const DEVICE_BYTES_MAX = 2 ** 41;
export const LAYERS_MAX = 255;
export const LAYER_ENTRIES_MAX = 1_000_000;
export const LOG_ENTRIES_MAX = 128_000_000;
export const ENTRY_SECTORS_MAX = 16383;

/** Sector numbers in a layer's file are kept in 32 bits, like those of the device. */
export const FILE_SECTORS_MAX = 2 ** 32 - 1;

export function tooManyLayers(count: number): OverlaybdError {
  const message = `A stack has at most ${LAYERS_MAX} read-only layers, not ${count}. Merge some of them.`;
  return new OverlaybdError("OVERLAYBD_LIMIT", message);
}

export function checkDeviceSize(size: number): void {
  if (size > DEVICE_BYTES_MAX) {
    throw new OverlaybdError("OVERLAYBD_LIMIT", `A device holds at most 2 TiB, not ${size} bytes.`);
  }
  if (!(size >= 0 && size % SECTOR === 0)) {
    throw invalidArgument(`A device's size must be a multiple of ${SECTOR} bytes, and ${size} is not.`);
  }
}

export function isWithin(position: number, length: number, size: number): boolean {
  return (
    Number.isInteger(position) && Number.isInteger(length) && position >= 0 && length >= 0 && position + length <= size
  );
}

export function checkWithin(name: string, position: number, length: number, size: number): void {
  if (isWithin(position, length, size)) return;
  throw new OverlaybdError(
    "OVERLAYBD_OUT_OF_RANGE",
    `${length} bytes at ${position} do not lie within ${name}, which has ${size}.`,
  );
}

export function checkAligned(position: number, length: number): void {
  // Only the low bits matter, and `&` keeps them however large the number.
  if (((position | length) & (SECTOR - 1)) === 0) return;
  throw invalidArgument(`Writes are in whole sectors of ${SECTOR} bytes, and ${length} bytes at ${position} are not.`);
}
