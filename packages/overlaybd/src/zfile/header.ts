import { type Algorithm, crc32c } from "@varve/native";
import { corrupt, OverlaybdError } from "../errors.ts";

export const ZFILE_HEADER_BYTES = 512;
export const BLOCK_CHECKSUM_SEED = 100007;
export const BLOCK_BYTES_MAX = 65536;
export const ZFileFlag = { header: 1, data: 2, sealed: 4, overwritten: 8, checksums: 16 } as const;

const MAGIC = Buffer.from("ZFile\0\x01\0tuji.yyf@Alibaba", "latin1");
const ALGORITHMS = [undefined, "lz4", "zstd"] as const;
const DIGEST_FIELD = 28;

export interface Compression {
  readonly algorithm: Algorithm;
  readonly blockSize: number;
  /** Whether each block carries a CRC-32C. */
  readonly checksums: boolean;
}

/** A header or a trailer: they share one layout. */
export interface ZFileHeader extends Compression {
  readonly flags: number;
  readonly indexPosition: number;
  readonly blocks: number;
  readonly originalSize: number;
  readonly indexChecksum: number;
  readonly dictionaryBytes: number;
}

export function isZFile(block: Buffer): boolean {
  return MAGIC.equals(block.subarray(0, MAGIC.length));
}

function digest(block: Buffer): number {
  return crc32c(0, Buffer.from(block.subarray(0, ZFILE_HEADER_BYTES)).fill(0, DIGEST_FIELD, DIGEST_FIELD + 4));
}

/** Checks a block's magic and digest, and gives its flags. Old writers left junk in all but the low five. */
export function checkedFlags(block: Buffer, name: string, position: number): number {
  const role = position === 0 ? "header" : "trailer";
  if (!isZFile(block)) throw corrupt(name, position, `its ZFile ${role} is missing, as if it were cut short`);
  const flags = block[32] & 31;
  if (flags & ZFileFlag.checksums && block.readUInt32LE(DIGEST_FIELD) !== digest(block)) {
    throw corrupt(name, position, `its ZFile ${role} fails its checksum`);
  }
  return flags;
}

export function decodeZFileHeader(block: Buffer, name: string, position: number): ZFileHeader {
  const flags = checkedFlags(block, name, position);
  const algorithm = ALGORITHMS[block[76]];
  if (algorithm === undefined || block[78] !== 0) {
    const feature = algorithm ? "a dictionary" : `algorithm ${block[76]}`;
    throw new OverlaybdError(
      "OVERLAYBD_UNSUPPORTED",
      `${name} is compressed with ${feature}. Compress it with plain lz4 or zstd.`,
    );
  }
  const blockSize = block.readUInt32LE(72);
  if (blockSize === 0 || blockSize > BLOCK_BYTES_MAX || (blockSize & (blockSize - 1)) !== 0) {
    throw corrupt(name, position + 72, `its block size, ${blockSize}, is not a power of two up to ${BLOCK_BYTES_MAX}`);
  }
  return {
    flags,
    algorithm,
    blockSize,
    indexPosition: Number(block.readBigUInt64LE(40)),
    blocks: Number(block.readBigUInt64LE(48)),
    originalSize: Number(block.readBigUInt64LE(56)),
    indexChecksum: block.readUInt32LE(64),
    dictionaryBytes: block.readUInt32LE(84),
    checksums: block[88] !== 0,
  };
}

export function encodeZFileHeader(header: Omit<ZFileHeader, "dictionaryBytes">): Buffer {
  const block = Buffer.alloc(ZFILE_HEADER_BYTES);
  MAGIC.copy(block);
  block.writeUInt32LE(96, 24);
  block[32] = header.flags;
  block.writeBigUInt64LE(BigInt(header.indexPosition), 40);
  block.writeBigUInt64LE(BigInt(header.blocks), 48);
  block.writeBigUInt64LE(BigInt(header.originalSize), 56);
  block.writeUInt32LE(header.indexChecksum, 64);
  block.writeUInt32LE(header.blockSize, 72);
  block[76] = ALGORITHMS.indexOf(header.algorithm);
  block[88] = Number(header.checksums);
  block.writeUInt32LE(digest(block), DIGEST_FIELD);
  return block;
}
