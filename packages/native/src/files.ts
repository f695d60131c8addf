import { constants } from "node:os";
import { setTimeout } from "node:timers/promises";
import { addon, checked } from "./addon.ts";

const native = addon as {
  fileClose(fd: number): number;
  fileLock(fd: number, operation: number): number;
  fileSeek(fd: number, position: number, whence: number): number;
  fileAllocate(fd: number, mode: number, position: number, length: number): number;
};

const LOCK_OPERATIONS = { shared: 1, exclusive: 2 } as const;
const LOCK_RETRY_MS_MAX = 50;
const SEEK_DATA = 3;
const SEEK_HOLE = 4;
const KEEP_SIZE = 1;
const PUNCH_HOLE_AND_KEEP_SIZE = 3;

export type LockMode = keyof typeof LOCK_OPERATIONS;

/** Takes `flock` without waiting, and says whether it did. Closing the descriptor releases the lock. */
export function tryLock(fd: number, mode: LockMode = "exclusive"): boolean {
  const result = native.fileLock(fd, LOCK_OPERATIONS[mode]);
  return result !== -constants.errno.EAGAIN && checked(result, "flock") === 0;
}

/** Waits for `flock`. It polls, because a blocked call could not be aborted and would hold a thread of the pool. */
export async function lock(fd: number, mode: LockMode = "exclusive", signal?: AbortSignal): Promise<void> {
  signal?.throwIfAborted();
  for (let delayMs = 1; !tryLock(fd, mode); delayMs = Math.min(2 * delayMs, LOCK_RETRY_MS_MAX)) {
    await setTimeout(delayMs, undefined, { signal });
  }
}

/** The allocated parts of a sparse file from `position` on. It moves the descriptor's own position. */
export function* dataExtents(fd: number, position = 0): Generator<{ position: number; length: number }> {
  for (let end = position; ; ) {
    const start = native.fileSeek(fd, end, SEEK_DATA);
    if (start === -constants.errno.ENXIO) return;
    end = checked(native.fileSeek(fd, checked(start, "lseek"), SEEK_HOLE), "lseek");
    yield { position: start, length: end - start };
  }
}

/** Reserves disk space for a range, and lengthens the file to hold it. */
export function allocateSync(fd: number, position: number, length: number): void {
  checked(native.fileAllocate(fd, 0, position, length), "fallocate");
}

/** Reserves disk space for a range, past the end of the file too, and leaves its length alone. */
export function reserveSync(fd: number, position: number, length: number): void {
  checked(native.fileAllocate(fd, KEEP_SIZE, position, length), "fallocate");
}

/** Frees a range's disk space. It then reads as zeros, and the file keeps its length. */
export function punchHoleSync(fd: number, position: number, length: number): void {
  checked(native.fileAllocate(fd, PUNCH_HOLE_AND_KEEP_SIZE, position, length), "fallocate");
}

/** Closes a descriptor that `node:fs` did not open on this thread. In a worker, `closeSync` would print a warning. */
export function closeDescriptor(fd: number): void {
  checked(native.fileClose(fd), "close");
}
