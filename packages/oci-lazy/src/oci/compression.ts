import { pipeline, Readable, type Transform } from "node:stream";
import { createGunzip, createZstdDecompress } from "node:zlib";
import { codeOf, messageOf } from "@varve/native/portable";
import { ImageError } from "../errors.ts";
import { type Bytes, PIECE_SIZE } from "./content.ts";
import { cutAtFrames } from "./zstd-frames.ts";

export type Compression = "gzip" | "zstd" | "none";

export const MAGIC_SIZE = 10;
/** Lets the decoder run on the thread pool while its last pieces are still being used. */
const DECODER_OPTIONS = { chunkSize: PIECE_SIZE, highWaterMark: 8 * PIECE_SIZE };

export function detectCompression(head: Uint8Array, what: string): Compression {
  const hex = Buffer.from(head.subarray(0, MAGIC_SIZE)).toString("hex");
  if (hex.startsWith("1f8b08")) return "gzip";
  if (/^(28b52ffd|5.2a4d18)/.test(hex)) return "zstd";
  const other = /^425a683.314159265359/.test(hex) ? "bzip2" : hex.startsWith("fd377a585a00") ? "xz" : undefined;
  if (!other) return "none";
  throw new ImageError("IMAGE_UNSUPPORTED", `${what} is compressed with ${other}. Use gzip, zstd or no compression.`);
}

/** Decodes gzip or zstd, told by content, and passes anything else on. */
export async function* decompressed(bytes: Bytes, what: string): AsyncGenerator<Uint8Array> {
  await using pieces = (async function* () {
    yield* bytes;
  })();
  let head = Buffer.alloc(0);
  while (head.length < MAGIC_SIZE) {
    const { done, value } = await pieces.next();
    if (done) break;
    head = Buffer.concat([head, value]);
  }
  async function* whole(): AsyncGenerator<Uint8Array> {
    yield head;
    yield* pieces;
  }
  const compression = detectCompression(head, what);
  if (compression === "none") return yield* whole();
  const decoder: Transform = (compression === "gzip" ? createGunzip : createZstdDecompress)(DECODER_OPTIONS);
  try {
    yield* pipeline(
      Readable.from(compression === "gzip" ? whole() : cutAtFrames(whole()), { highWaterMark: 2 }),
      decoder,
      () => {},
    );
  } catch (cause) {
    if (!/^(Z_|ZSTD_)/.test(codeOf(cause) ?? "")) throw cause;
    throw new ImageError("IMAGE_INVALID", `${what} is not valid ${compression}: ${messageOf(cause)}.`, { cause });
  }
}
