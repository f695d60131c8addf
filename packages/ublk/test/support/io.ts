import { execFile } from "node:child_process";
import { createCipheriv, hash } from "node:crypto";
import { constants } from "node:fs";
import { mkdir, open } from "node:fs/promises";
import { setTimeout } from "node:timers/promises";
import { promisify } from "node:util";

export const KiB = 1024;
export const MiB = 1024 * KiB;

/** Bytes that don't compress, the same for each seed. */
export function noise(seed: string, length: number): Buffer {
  return createCipheriv("aes-128-ctr", hash("md5", seed, "buffer"), Buffer.alloc(16)).update(Buffer.alloc(length));
}

/** Short, so that a mismatch doesn't print megabytes. */
export const digest = (bytes: Uint8Array): string => hash("sha1", bytes);

/** Gives the program's output, or rejects with its errors. */
export async function run(program: string, ...args: string[]): Promise<string> {
  return (await promisify(execFile)(program, args, { maxBuffer: 64 * MiB })).stdout;
}

export async function readAt(
  path: string,
  position: number,
  length: number,
  flags = constants.O_DIRECT,
): Promise<Buffer> {
  await using file = await open(path, constants.O_RDONLY | flags);
  const { buffer, bytesRead } = await file.read(Buffer.alloc(length), 0, length, position);
  return buffer.subarray(0, bytesRead);
}

export async function writeAt(
  path: string,
  position: number,
  bytes: Buffer,
  flags = constants.O_DIRECT,
): Promise<number> {
  await using file = await open(path, constants.O_WRONLY | flags);
  return (await file.write(bytes, 0, bytes.length, position)).bytesWritten;
}

export async function sync(path: string): Promise<void> {
  await using file = await open(path, "r+");
  await file.datasync();
}

export async function until(condition: () => boolean | Promise<boolean>): Promise<void> {
  for (const deadline = performance.now() + 300_000; !(await condition()); await setTimeout(20)) {
    if (performance.now() > deadline) throw new Error(`Never came true: ${condition}`);
  }
}

/** Mounts with these arguments of mount(8), which puts a loop device under a file by itself. */
export async function mount(directory: string, ...args: string[]): Promise<AsyncDisposable> {
  await mkdir(directory, { recursive: true });
  await run("mount", ...args, directory);
  return { [Symbol.asyncDispose]: async () => void (await run("umount", directory)) };
}
