// SHA-256 digests of a blob's chunks, by which a part of it can be checked. docs/peers.md has the format.
import { createHash, hash } from "node:crypto";
import { CHUNK_SIZE } from "./slot-table.ts";

const DIGEST_BYTES = 32;
/** A page of the table is one chunk of it. */
export const DIGESTS_PER_PAGE = CHUNK_SIZE / DIGEST_BYTES;
/** A smaller blob costs no more to fetch than its table would. */
const BLOB_BYTES_MIN = CHUNK_SIZE + 1;
/** That makes a seal of 86 KiB. */
const BLOB_BYTES_MAX = 2 ** 38;
const SEAL = /^v1\.([0-9a-f]{64})\.([\w-]+)$/;

/** What a publisher records. The table lies beside the blob, and the seal goes wherever the blob's own digest does. */
export interface ChunkDigests {
  readonly table: Buffer;
  readonly seal: string;
}

export interface Seal {
  /** The table's digest and size. */
  readonly digest: string;
  readonly size: number;
  /** The digests of the table's pages, end to end. */
  readonly pages: Buffer;
}

export const takesChunkDigests = (size: number): boolean => size >= BLOB_BYTES_MIN && size <= BLOB_BYTES_MAX;

async function digestsOf(bytes: AsyncIterable<Uint8Array> | Iterable<Uint8Array>): Promise<Buffer> {
  const digests: Buffer[] = [];
  let [open, filled] = [createHash("sha256"), 0];
  for await (const piece of bytes) {
    for (let taken = 0; taken < piece.length; ) {
      const part = piece.subarray(taken, taken + CHUNK_SIZE - filled);
      open.update(part);
      taken += part.length;
      filled = (filled + part.length) % CHUNK_SIZE;
      if (filled > 0) continue;
      digests.push(open.digest());
      open = createHash("sha256");
    }
  }
  return Buffer.concat(filled > 0 ? [...digests, open.digest()] : digests);
}

export async function digestChunks(bytes: AsyncIterable<Uint8Array> | Iterable<Uint8Array>): Promise<ChunkDigests> {
  const table = await digestsOf(bytes);
  return { table, seal: `v1.${hash("sha256", table)}.${(await digestsOf([table])).toString("base64url")}` };
}

/** Gives `undefined` for a seal of a later version, or one that does not fit a blob of this size. */
export function parseSeal(seal: string | undefined, blobSize: number): Seal | undefined {
  const match = SEAL.exec(seal ?? "");
  if (!match || !takesChunkDigests(blobSize)) return undefined;
  const size = Math.ceil(blobSize / CHUNK_SIZE) * DIGEST_BYTES;
  const pages = Buffer.from(match[2], "base64url");
  const fits = pages.length === Math.ceil(size / CHUNK_SIZE) * DIGEST_BYTES;
  return fits ? { digest: `sha256:${match[1]}`, size, pages } : undefined;
}

/** Whether each chunk of `bytes` has the digest that stands in its place, from number `first` of `digests` on. */
export function chunksMatch(bytes: Uint8Array, digests: Buffer, first: number): boolean {
  for (let at = 0, place = first * DIGEST_BYTES; at < bytes.length; at += CHUNK_SIZE, place += DIGEST_BYTES) {
    const found = hash("sha256", bytes.subarray(at, at + CHUNK_SIZE), "buffer");
    if (!found.equals(digests.subarray(place, place + DIGEST_BYTES))) return false;
  }
  return true;
}
