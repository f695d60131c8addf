import { constants } from "node:os";
import { addon, systemError } from "./addon.ts";

const native = addon as {
  codecCompressBlocks(
    codec: number,
    level: number,
    seed: number,
    blockSize: number,
    source: Uint8Array,
    target: Uint8Array,
    lengths: Uint32Array,
  ): Promise<number>;
  codecDecompressBlock(
    codec: number,
    seed: number,
    source: Uint8Array,
    sourceOffset: number,
    sourceLength: number,
    target: Uint8Array,
    targetOffset: number,
    targetLength: number,
  ): number;
};

const CODECS = { lz4: 1, zstd: 2 } as const;
const NO_CHECKSUM = -1;
const BAD_CHECKSUM = -1;
const BAD_DATA = -2;
const NO_ROOM = -3;

export type Algorithm = keyof typeof CODECS;

/** Independent blocks, each a raw LZ4 block or a zstd frame. Every thread reuses one context for all its calls. */
export class BlockCodec {
  readonly #codec: number;
  readonly #seed: number;

  /** With `checksumSeed`, each stored block ends in the little-endian `crc32c` of its compressed bytes. */
  constructor(algorithm: Algorithm, checksumSeed?: number) {
    this.#codec = CODECS[algorithm];
    this.#seed = checksumSeed ?? NO_CHECKSUM;
  }

  /** The most that a block of this size takes when stored, with either algorithm and a checksum. */
  static storedSizeMax(blockSize: number): number {
    return blockSize + (blockSize >>> 7) + 128;
  }

  /**
   * Cuts `source` into blocks and stores them end to end in `target`, on the thread pool. Fills `lengths` with their
   * stored lengths and gives the total. Only zstd uses `level`.
   */
  async compress(
    source: Uint8Array,
    blockSize: number,
    level: number,
    target: Uint8Array,
    lengths: Uint32Array,
  ): Promise<number> {
    const result = await native.codecCompressBlocks(this.#codec, level, this.#seed, blockSize, source, target, lengths);
    if (result >= 0) return result;
    throw systemError(result === NO_ROOM ? -constants.errno.ENOBUFS : -constants.errno.ENOMEM, "compress");
  }

  /** Decodes one stored block, which must fill the target range exactly. It allocates nothing. */
  decompress(
    source: Uint8Array,
    sourceOffset: number,
    sourceLength: number,
    target: Uint8Array,
    targetOffset: number,
    targetLength: number,
  ): "ok" | "bad checksum" | "bad data" {
    const result = native.codecDecompressBlock(
      this.#codec,
      this.#seed,
      source,
      sourceOffset,
      sourceLength,
      target,
      targetOffset,
      targetLength,
    );
    if (result === 0) return "ok";
    if (result === BAD_CHECKSUM) return "bad checksum";
    if (result === BAD_DATA) return "bad data";
    throw systemError(-constants.errno.ENOMEM, "decompress");
  }
}
