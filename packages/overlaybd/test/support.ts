import { createHash } from "node:crypto";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished } from "vitest";
import type { ByteSource } from "../src/index.ts";

export const KIB = 1024;
export const MIB = 1024 * KIB;
export const GIB = 1024 * MIB;

export function vector(name: string): string {
  return join(import.meta.dirname, "fixtures", "upstream", name);
}

/** Gives paths in a directory that lasts as long as the test. */
export function scratch(): (name?: string) => string {
  const directory = mkdtempSync(join(tmpdir(), "overlaybd-"));
  onTestFinished(() => rmSync(directory, { recursive: true, force: true }));
  return (name = "") => join(directory, name);
}

type Readable = Pick<ByteSource, "size" | "read">;

export async function contents(source: Readable, position = 0, length = source.size - position): Promise<Buffer> {
  const bytes = Buffer.alloc(length, 0xee);
  await source.read(position, length, bytes, 0);
  return bytes;
}

export function sha256(bytes: Uint8Array): string {
  return createHash("sha256").update(bytes).digest("hex");
}

/** Bytes that depend only on the seed, and do not compress. */
export function noise(length: number, seed = 0): Buffer {
  return createHash("shake128", { outputLength: length }).update(String(seed)).digest();
}

export function failure(code: string, message?: RegExp): object {
  return { code: `OVERLAYBD_${code}`, ...(message && { message: expect.stringMatching(message) }) };
}
