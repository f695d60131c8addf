/**
 * What a device stores. Positions and lengths are in bytes: multiples of 512 that lie within `size`, and for reads and
 * writes at most 1 MiB long. Calls overlap, and a buffer is valid only until its call has ended.
 *
 * Throwing fails that one request: with `ENOSPC` if the error or one of its causes has that `code`, else with `EIO`.
 */
export interface BlockTarget {
  /** A positive multiple of 512. */
  readonly size: number;

  read(position: number, length: number, target: Uint8Array, offset: number): void | Promise<void>;

  /** Without it, the device is read-only. */
  write?(position: number, length: number, source: Uint8Array, offset: number): void | Promise<void>;

  /** Makes every finished write durable. Leave it out if each already is. */
  flush?(): void | Promise<void>;

  /** Makes the range read as zeros. By default, zeros are written. */
  writeZeroes?(position: number, length: number): void | Promise<void>;

  /** Says that the range's content no longer matters. By default, nothing happens. */
  discard?(position: number, length: number): void | Promise<void>;

  /** A fast path that costs no promise: does the whole read and gives true, or gives false to have `read` called. */
  tryRead?(position: number, length: number, target: Uint8Array, offset: number): boolean;

  /** As `tryRead`, for `write`. */
  tryWrite?(position: number, length: number, source: Uint8Array, offset: number): boolean;
}
