import { constants } from "node:os";
import { addon, systemError } from "./addon.ts";

const native = addon as {
  codecCompressBlocks(
    codec: number,
    seed: number,
    level: number,
    threads: number,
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

export type Algorithm = keyof typeof CODECS;

export interface CompressionSettings {
  readonly blockSize: number;
  /** 1 to 22. Only zstd has levels. */
  readonly level: number;
  /** 1 to 256. The output does not depend on it. */
  readonly threads: number;
}

/** Independent blocks, each a raw LZ4 block or a zstd frame. Codec contexts are reused between calls. */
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
   * Cuts `source` into blocks and stores them end to end in `target`, off this thread. Fills `lengths` with their stored
   * lengths and gives the total. `target` needs `storedSizeMax` for each block.
   */
  async compress(
    source: Uint8Array,
    target: Uint8Array,
    lengths: Uint32Array,
    { level, threads, blockSize }: CompressionSettings,
  ): Promise<number> {
    const result = await native.codecCompressBlocks(
      this.#codec,
      this.#seed,
      level,
      threads,
      blockSize,
      source,
      target,
      lengths,
    );
    if (result < 0) throw systemError(-constants.errno.ENOMEM, "compress");
    return result;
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
