import { addon, systemError } from "./addon.ts";

const native = addon as {
  transferBind(numbers: Float64Array, writes: boolean): (bytes: Uint8Array) => void;
};

const RESULT = 4;
const numbers = new Float64Array(new SharedArrayBuffer(8 * (RESULT + 1)));
const read = native.transferBind(numbers, false);
const write = native.transferBind(numbers, true);

function describe(fd: number, position: number, length: number, offset: number): void {
  numbers[0] = fd;
  numbers[1] = position;
  numbers[2] = offset;
  numbers[3] = length;
}

/**
 * Reads a whole range if the page cache holds it, and allocates nothing. Gives false for a miss, a short file or an
 * error. Where the file system cannot tell (tmpfs, overlayfs, FUSE), it reads and may wait.
 */
export function readCached(fd: number, position: number, length: number, target: Uint8Array, offset: number): boolean {
  describe(fd, position, length, offset);
  read(target);
  return numbers[RESULT] === length;
}

/** Writes a whole range or throws, and allocates nothing. */
export function writeFully(fd: number, position: number, length: number, source: Uint8Array, offset: number): void {
  describe(fd, position, length, offset);
  write(source);
  if (numbers[RESULT] < 0) throw systemError(numbers[RESULT], "write");
}
