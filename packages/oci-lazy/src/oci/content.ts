import { createHash, type Hash } from "node:crypto";
import { createReadStream } from "node:fs";
import { messageOf } from "@varve/native/portable";
import type { z } from "zod";
import { ImageError, quoted } from "../errors.ts";

export type Bytes = AsyncIterable<Uint8Array> | Iterable<Uint8Array>;

/** Names a blob by its content. */
export interface Content {
  readonly digest: string;
  readonly size: number;
}

/** Long enough to be cheap, and short enough to hash without holding up the event loop. */
export const PIECE_SIZE = 512 * 1024;

export function algorithmOf(digest: string): string {
  return digest.slice(0, digest.indexOf(":"));
}

export function hexOf(digest: string): string {
  return digest.slice(digest.indexOf(":") + 1);
}

export function digestOf(bytes: Uint8Array | string, algorithm = "sha256"): string {
  return `${algorithm}:${createHash(algorithm).update(bytes).digest("hex")}`;
}

export function contentOf(bytes: Uint8Array): Content {
  return { digest: digestOf(bytes), size: bytes.length };
}

/** Measures the bytes that pass through it. */
export class Meter {
  size = 0;
  readonly #algorithm: string;
  readonly #hash: Hash;

  constructor(algorithm = "sha256") {
    this.#algorithm = algorithm;
    this.#hash = createHash(algorithm);
  }

  get digest(): string {
    return `${this.#algorithm}:${this.#hash.copy().digest("hex")}`;
  }

  add(piece: Uint8Array): void {
    this.#hash.update(piece);
    this.size += piece.length;
  }

  async *pass(bytes: Bytes): AsyncGenerator<Uint8Array> {
    for await (const piece of bytes) {
      this.add(piece);
      yield piece;
    }
  }
}

/** Passes the bytes on, and throws before their end is seen unless they are the expected ones. */
export async function* verified(bytes: Bytes, expected: Content, image: string): AsyncGenerator<Uint8Array> {
  const meter = new Meter(algorithmOf(expected.digest));
  const mismatch = (what: string): ImageError =>
    new ImageError("IMAGE_DIGEST_MISMATCH", `${image}: digest mismatch: blob ${expected.digest} ${what}.`);
  for await (const piece of meter.pass(bytes)) {
    if (meter.size > expected.size) throw mismatch(`is longer than its stated size of ${expected.size} bytes`);
    yield piece;
  }
  if (meter.size < expected.size) throw mismatch(`is cut short, at ${meter.size} of ${expected.size} bytes`);
  if (meter.digest !== expected.digest) throw mismatch(`is damaged: its bytes hash to ${meter.digest}`);
}

export async function collect(bytes: Bytes, sizeMax: number, what: string): Promise<Buffer> {
  const pieces: Uint8Array[] = [];
  let size = 0;
  for await (const piece of bytes) {
    size += piece.length;
    if (size > sizeMax) throw new ImageError("IMAGE_LIMIT", `${what} is larger than the limit of ${sizeMax} bytes.`);
    pieces.push(piece);
  }
  return Buffer.concat(pieces);
}

export async function drain(bytes: Bytes): Promise<void> {
  for await (const _ of bytes);
}

/** Opens the file only once somebody reads. */
export async function* fileBytes(path: string, start = 0, length = Infinity): AsyncGenerator<Uint8Array> {
  if (length > 0) yield* createReadStream(path, { start, end: start + length - 1, highWaterMark: PIECE_SIZE });
}

export function parseJson<T>(schema: z.ZodType<T>, bytes: Uint8Array, what: string): T {
  let json: unknown;
  try {
    json = JSON.parse(new TextDecoder().decode(bytes));
  } catch (cause) {
    throw new ImageError("IMAGE_INVALID", `${what} is not JSON: ${quoted(messageOf(cause))}.`, { cause });
  }
  const result = schema.safeParse(json);
  if (result.success) return result.data;
  const [{ path, message }] = result.error.issues;
  throw new ImageError("IMAGE_INVALID", `${what} is not valid at ${quoted(path.join("."))}: ${message}.`);
}
