import { setImmediate } from "node:timers/promises";
import { BlockCodec, crc32c } from "@varve/native";
import type { ByteSource } from "../byte-source.ts";
import { corrupt } from "../errors.ts";
import { readBytes } from "../io/sources.ts";
import { ZFILE_HEADER_BYTES, ZFileFlag, type ZFileHeader } from "./header.ts";

// A group of the largest blocks stays below 2^31 bytes, so a block's place in its group takes four bytes.
const GROUP_SHIFT = 14;
const BLOCKS_PER_READ = 256 * 1024;

/** Where each block of a ZFile starts, and where the last one ends. Threads can share it. */
export interface JumpTable {
  readonly groups: Float64Array;
  readonly offsets: Uint32Array;
}

export function blockPosition(table: JumpTable, block: number): number {
  return table.groups[block >>> GROUP_SHIFT] + table.offsets[block];
}

/** REQUIRES: the header's index lies within the source. */
export async function readJumpTable(source: ByteSource, header: ZFileHeader, signal?: AbortSignal): Promise<JumpTable> {
  const { blocks, indexPosition } = header;
  // The system backs these pages only as they are filled, so a source that lies about its size costs nothing.
  const groups = new Float64Array(new SharedArrayBuffer(8 * ((blocks >>> GROUP_SHIFT) + 1)));
  const offsets = new Uint32Array(new SharedArrayBuffer(4 * (blocks + 1)));
  const shortest = header.checksums ? 5 : 1;
  const longest = BlockCodec.storedSizeMax(header.blockSize);
  let position = ZFILE_HEADER_BYTES + header.dictionaryBytes;
  let checksum = 0;
  groups[0] = position;
  for (let first = 0; first < blocks; first += BLOCKS_PER_READ) {
    if (first > 0) await setImmediate();
    const count = Math.min(BLOCKS_PER_READ, blocks - first);
    const bytes = await readBytes(source, indexPosition + 4 * first, 4 * count, signal);
    checksum = crc32c(checksum, bytes);
    const lengths = new Uint32Array(bytes.buffer, 0, count);
    for (let i = 0; i < count; i++) {
      const next = first + i + 1;
      position += lengths[i];
      if (lengths[i] < shortest || lengths[i] > longest || position > indexPosition) {
        throw corrupt(
          source.name,
          indexPosition + 4 * (first + i),
          `block ${first + i} cannot be ${lengths[i]} bytes long`,
        );
      }
      if (next % (1 << GROUP_SHIFT) === 0) groups[next >>> GROUP_SHIFT] = position;
      offsets[next] = position - groups[next >>> GROUP_SHIFT];
    }
  }
  if (header.flags & ZFileFlag.checksums && checksum !== header.indexChecksum) {
    throw corrupt(source.name, indexPosition, "its table of blocks fails its checksum");
  }
  return { groups, offsets };
}
