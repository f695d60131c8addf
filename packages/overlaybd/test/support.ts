import { createHash } from "node:crypto";
import { mkdtempSync, readdirSync, readlinkSync, rmSync } from "node:fs";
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

/** The files under a directory that this process has open. */
export function openDescriptors(directory: string): string[] {
  const target = (fd: string): string => {
    try {
      return readlinkSync(`/proc/self/fd/${fd}`);
    } catch {
      return "";
    }
  };
  return readdirSync("/proc/self/fd")
    .map(target)
    .filter((path) => path.startsWith(directory));
}

/** A source like a remote one: it never answers at once, and a test can hold its answers back. */
export class GatedSource implements ByteSource {
  readonly name = "gated";
  readonly size: number;
  bytes: Buffer;
  reads = 0;
  disposals = 0;
  #gate = Promise.resolve();

  constructor(bytes: Buffer) {
    this.bytes = bytes;
    this.size = bytes.length;
  }

  hold(): () => void {
    const { promise, resolve } = Promise.withResolvers<void>();
    this.#gate = promise;
    return resolve;
  }

  tryRead(): boolean {
    return false;
  }

  async read(
    position: number,
    length: number,
    target: Uint8Array,
    offset: number,
    signal?: AbortSignal,
  ): Promise<void> {
    this.reads++;
    await this.#gate;
    signal?.throwIfAborted();
    this.bytes.copy(target, offset, position, position + length);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.disposals++;
  }
}

/** Runs a module, given as text, in a Node of its own. `engine` is this package there. */
export function nodeCommand(script: string, ...options: string[]): [program: string, args: string[]] {
  const prelude = `import * as engine from ${JSON.stringify(join(import.meta.dirname, "../src/index.ts"))};`;
  return [process.execPath, [...options, "--input-type=module", "--eval", `${prelude}\n${script}`]];
}
