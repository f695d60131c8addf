import type { Volume } from "../ext4/volume.ts";

const PIECE_SIZE = 256 * 1024;

/** Compares files of two file systems, and reads only the parts that may differ. */
export class ContentComparer {
  readonly #volumes: readonly [Volume, Volume];
  readonly #differing: readonly number[];
  readonly #blockSize: number | undefined;
  readonly #buffers = [Buffer.alloc(PIECE_SIZE), Buffer.alloc(PIECE_SIZE)];

  /** Outside the ranges of `differing`, both devices hold the same bytes. */
  constructor(first: Volume, second: Volume, differing: readonly number[]) {
    this.#volumes = [first, second];
    this.#differing = differing;
    this.#blockSize = first.blockSize === second.blockSize ? first.blockSize : undefined;
  }

  equal(first: number, second: number, size: number): boolean {
    const blockSize = this.#blockSize;
    const [older, newer] = [this.#volumes[0].extents(first), this.#volumes[1].extents(second)];
    if (!older || !newer || !blockSize) return this.#equalBytes(first, second, 0, size);
    const cursors = [new ExtentCursor(older), new ExtentCursor(newer)];
    for (let block = 0; block * blockSize < size; ) {
      const [a, b] = cursors.map((cursor) => cursor.at(block));
      const end = Math.min(a.end, b.end);
      const shared =
        a.physical === b.physical &&
        (a.physical === undefined || !this.#mayDiffer(a.physical * blockSize, (end - block) * blockSize));
      if (!shared && !this.#equalBytes(first, second, block * blockSize, Math.min(size, end * blockSize))) return false;
      block = end;
    }
    return true;
  }

  #mayDiffer(position: number, length: number): boolean {
    const ranges = this.#differing;
    // Finds the first range that ends after `position`.
    let low = 0;
    for (let high = ranges.length / 2; low < high; ) {
      const middle = (low + high) >>> 1;
      if (ranges[2 * middle] + ranges[2 * middle + 1] <= position) low = middle + 1;
      else high = middle;
    }
    return 2 * low < ranges.length && ranges[2 * low] < position + length;
  }

  #equalBytes(first: number, second: number, start: number, end: number): boolean {
    for (let position = start; position < end; position += PIECE_SIZE) {
      const [a, b] = [first, second].map((inode, side) => {
        const piece = this.#buffers[side].subarray(0, end - position);
        return piece.subarray(0, this.#volumes[side].read(inode, position, piece));
      });
      if (!a.equals(b)) return false;
    }
    return true;
  }
}

class ExtentCursor {
  readonly #extents: readonly number[];
  #at = 0;

  constructor(extents: readonly number[]) {
    this.#extents = extents;
  }

  /** Where a block lies, unless in a hole, and the block at which that stops holding. Blocks must come in order. */
  at(block: number): { physical?: number; end: number } {
    for (; this.#at < this.#extents.length; this.#at += 3) {
      const [logical, physical, count] = this.#extents.slice(this.#at, this.#at + 3);
      if (block < logical) return { end: logical };
      if (block < logical + count) return { physical: physical + block - logical, end: logical + count };
    }
    return { end: Infinity };
  }
}
