import { addAbortListener } from "node:events";
import { addon, checked } from "./addon.ts";

const native = addon as {
  descriptorRead(fd: number, target: Uint8Array, offset: number, length: number): number;
  descriptorWrite(fd: number, source: Uint8Array, offset: number, length: number): number;
  deviceMountFuse(path: string, options: string, readOnly: boolean): number;
  deviceUnmount(path: string): Promise<number>;
  deviceFindOpener(path: string): Promise<number>;
  deviceLoadPages(path: string, ranges: Float64Array, stop: Uint8Array): Promise<number>;
  deviceBecomeFlusher(): number;
};

/** One `read`, which allocates nothing. Gives the count or a negated errno. */
export const readMessage = native.descriptorRead;

/** One `write`, which allocates nothing. Gives the count or a negated errno. */
export const writeMessage = native.descriptorWrite;

export function mountFuse(path: string, options: string, readOnly: boolean): void {
  checked(native.deviceMountFuse(path, options, readOnly), "mount");
}

/** Aborts a FUSE connection and takes its mount away, in use or not. */
export async function forceUnmount(path: string): Promise<void> {
  checked(await native.deviceUnmount(path), "umount");
}

/** Finds a process with a descriptor on this block device, through whichever node. */
export async function findOpener(path: string): Promise<number | undefined> {
  return checked(await native.deviceFindOpener(path), "statx") || undefined;
}

/**
 * Reads ranges of a file into the page cache, in order and a few at a time, on one thread of the pool. `ranges` holds
 * pairs of a position and a length of at most the file's read-ahead. An abort ends it early, with success.
 */
export async function loadPages(path: string, ranges: Float64Array, signal: AbortSignal): Promise<void> {
  const stop = new Uint8Array(new SharedArrayBuffer(1));
  using _ = addAbortListener(signal, () => Atomics.store(stop, 0, 1));
  checked(await native.deviceLoadPages(path, ranges, stop), "read");
}

/**
 * Tells the kernel that this thread, and those it starts, serve block I/O: their allocations must never wait for
 * writeback. Gives false without `CAP_SYS_RESOURCE`.
 */
export function becomeIoFlusher(): boolean {
  return native.deviceBecomeFlusher() === 0;
}
