import { closeSync, openSync, readSync, unlinkSync } from "node:fs";
import { writeFully } from "@varve/native";
import { BLOCK_SIZE, GROUP_BLOCKS } from "./geometry.ts";
import type { Device } from "./volume.ts";

const CACHED_BLOCKS_MAX = 16384;

interface CachedBlock {
  readonly bytes: Buffer;
  dirty: boolean;
}

/**
 * The disk while one layer is applied: the layers below, and over them the changed blocks in a sparse file with no
 * name. libext2fs rewrites much that it has not changed, so a write counts only if it makes a difference.
 */
export class ScratchDevice implements Device, Disposable {
  readonly #below: Device | undefined;
  readonly #fd: number;
  /** For each group of blocks that has any, a byte for each block: whether the file holds it. */
  readonly #changed = new Map<number, Uint8Array>();
  readonly #cache = new Map<number, CachedBlock>();

  constructor(path: string, below: Device | undefined) {
    this.#below = below;
    this.#fd = openSync(path, "wx+", 0o600);
    unlinkSync(path);
  }

  read(position: number, length: number, target: Uint8Array): void {
    for (let done = 0; done < length; ) {
      const skipped = (position + done) % BLOCK_SIZE;
      const count = Math.min(length - done, BLOCK_SIZE - skipped);
      done += this.#load(position + done - skipped).bytes.copy(target, done, skipped, skipped + count);
    }
  }

  write(position: number, length: number, source: Uint8Array): void {
    for (let done = 0; done < length; ) {
      const skipped = (position + done) % BLOCK_SIZE;
      const part = source.subarray(done, Math.min(length, done + BLOCK_SIZE - skipped));
      const block = this.#load(position + done - skipped);
      block.dirty ||= block.bytes.compare(part, 0, part.length, skipped, skipped + part.length) !== 0;
      block.bytes.set(part, skipped);
      done += part.length;
    }
  }

  /** Writes a file's blocks, past the cache. */
  writeBlocks(first: number, count: number, source: Uint8Array, offset: number): void {
    writeFully(this.#fd, first * BLOCK_SIZE, count * BLOCK_SIZE, source, offset);
    for (let block = first; block < first + count; block++) {
      this.#cache.delete(block);
      this.#groupOf(block)[block % GROUP_BLOCKS] = 1;
    }
  }

  /** Gives the changed blocks in ascending runs. Each run's bytes are valid until the next is asked for. */
  *changes(buffer: Buffer): Generator<{ position: number; bytes: Buffer }> {
    this.#spill();
    for (const [group, flags] of [...this.#changed].sort(([a], [b]) => a - b)) {
      for (let start = flags.indexOf(1); start >= 0; ) {
        const longest = flags.subarray(start, start + buffer.length / BLOCK_SIZE);
        const gap = longest.indexOf(0);
        const count = gap < 0 ? longest.length : gap;
        const position = (group * GROUP_BLOCKS + start) * BLOCK_SIZE;
        yield { position, bytes: this.#readFile(position, buffer.subarray(0, count * BLOCK_SIZE)) };
        start = flags.indexOf(1, start + count);
      }
    }
  }

  [Symbol.dispose](): void {
    closeSync(this.#fd);
  }

  #load(position: number): CachedBlock {
    const number = position / BLOCK_SIZE;
    const cached = this.#cache.get(number);
    if (cached) return cached;
    if (this.#cache.size >= CACHED_BLOCKS_MAX) this.#spill();
    const block = { bytes: Buffer.alloc(BLOCK_SIZE), dirty: false };
    const isChanged = this.#changed.get(Math.floor(number / GROUP_BLOCKS))?.[number % GROUP_BLOCKS];
    if (isChanged) this.#readFile(position, block.bytes);
    else this.#below?.read(position, BLOCK_SIZE, block.bytes);
    this.#cache.set(number, block);
    return block;
  }

  #spill(): void {
    for (const [number, { bytes, dirty }] of this.#cache) if (dirty) this.writeBlocks(number, 1, bytes, 0);
    this.#cache.clear();
  }

  #readFile(position: number, target: Buffer): Buffer {
    if (readSync(this.#fd, target, 0, target.length, position) < target.length) {
      throw new Error(`The scratch file ends before byte ${position + target.length}.`);
    }
    return target;
  }

  #groupOf(block: number): Uint8Array {
    const group = Math.floor(block / GROUP_BLOCKS);
    let flags = this.#changed.get(group);
    if (!flags) {
      flags = new Uint8Array(GROUP_BLOCKS);
      this.#changed.set(group, flags);
    }
    return flags;
  }
}
