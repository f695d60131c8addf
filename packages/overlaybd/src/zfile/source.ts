import { setImmediate } from "node:timers/promises";
import { BlockCodec } from "@varve/native";
import type { ByteSource } from "../byte-source.ts";
import { corrupt } from "../errors.ts";
import { readBytes, refetchingOnDamage } from "../io/sources.ts";
import { checkWithin, isWithin } from "../limits.ts";
import {
  BLOCK_BYTES_MAX,
  BLOCK_CHECKSUM_SEED,
  type Compression,
  checkedFlags,
  decodeZFileHeader,
  ZFILE_HEADER_BYTES,
  ZFileFlag,
  type ZFileHeader,
} from "./header.ts";
import { blockPosition, type JumpTable, readJumpTable } from "./jump-table.ts";

const BLOCKS_MAX = 1_000_000_000;
const BATCH_BYTES = 1024 * 1024;

// Only synchronous code uses these, so one of each serves every ZFile of a thread.
const storedScratch = Buffer.allocUnsafeSlow(256 * 1024);
const lastPartial = {
  bytes: Buffer.allocUnsafeSlow(BLOCK_BYTES_MAX),
  owner: undefined as object | undefined,
  block: 0,
};

export interface ZFileLayout {
  readonly header: ZFileHeader;
  readonly table: JumpTable;
}

function checkExtent(source: ByteSource, header: ZFileHeader, position: number): ZFileHeader {
  const { blocks, originalSize, blockSize, indexPosition } = header;
  if (blocks > BLOCKS_MAX || blocks !== Math.ceil(originalSize / blockSize)) {
    throw corrupt(source.name, position + 48, `${blocks} blocks of ${blockSize} bytes do not make ${originalSize}`);
  }
  if (indexPosition + 4 * blocks > source.size - ZFILE_HEADER_BYTES) {
    throw corrupt(source.name, source.size, "it ends before its table of blocks and its trailer do");
  }
  return header;
}

export function readZFileTrailer(source: ByteSource, signal?: AbortSignal): Promise<ZFileHeader> {
  const position = source.size - ZFILE_HEADER_BYTES;
  return refetchingOnDamage(source, position, ZFILE_HEADER_BYTES, async () => {
    const trailer = decodeZFileHeader(
      await readBytes(source, position, ZFILE_HEADER_BYTES, signal),
      source.name,
      position,
    );
    if ((trailer.flags & 7) !== (ZFileFlag.data | ZFileFlag.sealed)) {
      throw corrupt(source.name, position, "it does not end in a sealed ZFile trailer");
    }
    return checkExtent(source, trailer, position);
  });
}

export async function readZFileLayout(source: ByteSource, signal?: AbortSignal): Promise<ZFileLayout> {
  const complete = await refetchingOnDamage(source, 0, ZFILE_HEADER_BYTES, async () => {
    const block = await readBytes(source, 0, ZFILE_HEADER_BYTES, signal);
    const flags = checkedFlags(block, source.name, 0);
    if (!(flags & ZFileFlag.header)) throw corrupt(source.name, 32, "it starts with a ZFile trailer");
    return flags & ZFileFlag.overwritten ? checkExtent(source, decodeZFileHeader(block, source.name, 0), 0) : undefined;
  });
  const header = complete ?? (await readZFileTrailer(source, signal));
  const table = await refetchingOnDamage(source, header.indexPosition, 4 * header.blocks, () =>
    readJumpTable(source, header, signal),
  );
  return { header, table };
}

/** The decompressed bytes of a ZFile, whose source it does not own. */
export class ZFileSource implements ByteSource {
  readonly name: string;
  readonly size: number;
  readonly compression: Compression;
  readonly #source: ByteSource;
  readonly #table: JumpTable;
  readonly #codec: BlockCodec;
  readonly #blockSize: number;
  /** Stands for this source in `lastPartial`, which must not keep its table alive. */
  readonly #token = {};
  #damagedBlock = 0;

  constructor(source: ByteSource, { header, table }: ZFileLayout) {
    const { algorithm, blockSize, checksums } = header;
    this.name = `${source.name} (decompressed)`;
    this.size = header.originalSize;
    this.compression = { algorithm, blockSize, checksums };
    this.#source = source;
    this.#table = table;
    this.#codec = new BlockCodec(algorithm, checksums ? BLOCK_CHECKSUM_SEED : undefined);
    this.#blockSize = blockSize;
  }

  /** The compressed bytes that hold a range. */
  storedRange(position: number, length: number): { position: number; length: number } {
    const start = blockPosition(this.#table, Math.floor(position / this.#blockSize));
    const end = blockPosition(this.#table, Math.ceil((position + length) / this.#blockSize));
    return { position: start, length: length === 0 ? 0 : end - start };
  }

  tryRead(position: number, length: number, target: Uint8Array, targetOffset: number): boolean {
    if (!isWithin(position, length, this.size)) return false;
    const endBlock = Math.ceil((position + length) / this.#blockSize);
    for (let done = 0; done < length; ) {
      const first = Math.floor((position + done) / this.#blockSize);
      const start = blockPosition(this.#table, first);
      let next = first + 1;
      // Small reads in a row often share a large block.
      if (lastPartial.owner !== this.#token || lastPartial.block !== first) {
        while (next < endBlock && blockPosition(this.#table, next + 1) - start <= storedScratch.length) next++;
        if (!this.#source.tryRead(start, blockPosition(this.#table, next) - start, storedScratch, 0)) return false;
      }
      const count = Math.min(length - done, next * this.#blockSize - position - done);
      if (this.#decode(storedScratch, position + done, count, target, targetOffset + done) !== "ok") return false;
      done += count;
    }
    return true;
  }

  async read(
    position: number,
    length: number,
    target: Uint8Array,
    targetOffset: number,
    signal?: AbortSignal,
  ): Promise<void> {
    checkWithin(this.name, position, length, this.size);
    for (let done = 0; done < length; ) {
      if (done > 0) await setImmediate();
      const count = Math.min(length - done, BATCH_BYTES - ((position + done) % this.#blockSize));
      const range = this.storedRange(position + done, count);
      await refetchingOnDamage(this.#source, range.position, range.length, async () => {
        const stored = await readBytes(this.#source, range.position, range.length, signal);
        const result = this.#decode(stored, position + done, count, target, targetOffset + done);
        if (result === "ok") return;
        const problem = result === "bad checksum" ? "fails its checksum" : "cannot be decompressed";
        const block = this.#damagedBlock;
        throw corrupt(this.#source.name, blockPosition(this.#table, block), `block ${block} ${problem}`);
      });
      done += count;
    }
  }

  /** `stored` starts with the block that holds `position`. */
  #decode(
    stored: Uint8Array,
    position: number,
    length: number,
    target: Uint8Array,
    targetOffset: number,
  ): ReturnType<BlockCodec["decompress"]> {
    let block = Math.floor(position / this.#blockSize);
    for (let done = 0, at = 0; done < length; block++) {
      const storedBytes = blockPosition(this.#table, block + 1) - blockPosition(this.#table, block);
      const blockBytes = Math.min(this.#blockSize, this.size - block * this.#blockSize);
      const skip = position + done - block * this.#blockSize;
      const count = Math.min(length - done, blockBytes - skip);
      let result: ReturnType<BlockCodec["decompress"]> = "ok";
      if (lastPartial.owner === this.#token && lastPartial.block === block) {
        copyBytes(lastPartial.bytes, skip, count, target, targetOffset + done);
      } else if (count === blockBytes) {
        result = this.#codec.decompress(stored, at, storedBytes, target, targetOffset + done, count);
      } else {
        result = this.#codec.decompress(stored, at, storedBytes, lastPartial.bytes, 0, blockBytes);
        lastPartial.owner = result === "ok" ? this.#token : undefined;
        lastPartial.block = block;
        copyBytes(lastPartial.bytes, skip, count, target, targetOffset + done);
      }
      if (result !== "ok") {
        this.#damagedBlock = block;
        return result;
      }
      done += count;
      at += storedBytes;
    }
    return "ok";
  }

  async [Symbol.asyncDispose](): Promise<void> {}
}

/** Unlike `set` with `subarray`, this makes no object. */
function copyBytes(source: Buffer, offset: number, length: number, target: Uint8Array, targetOffset: number): void {
  source.copy(target, targetOffset, offset, offset + length);
}
