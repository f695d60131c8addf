import { read } from "node:fs";
import { readCached } from "@varve/native";
import type { ByteSource } from "../byte-source.ts";
import { checkWithin } from "../limits.ts";
import { countRead, HIT, MISS } from "./read-counts.ts";
import { abortable } from "./retry.ts";
import { CHUNK_SIZE, NONE, type SlotTable } from "./slot-table.ts";

/** Longer reads go piece by piece, so that they hold no second copy of their bytes. */
const PIECE_SIZE_MAX = 64 * CHUNK_SIZE;

/** What only the thread that owns the cache can do for a source. */
export interface Loader extends AsyncDisposable {
  readonly key: Int32Array;
  readonly blob: { readonly name: string; readonly size: number };
  load(position: number, length: number): Promise<Uint8Array>;
  /** Says that a reader has come to a marked chunk. */
  readAhead(chunk: number): void;
  invalidate(position: number, length: number): Promise<void>;
}

/** A remote blob as any thread sees it. Hits are read straight from the cache's file. */
export class CachedSource implements ByteSource {
  readonly name: string;
  readonly size: number;
  readonly #table: SlotTable;
  readonly #fd: number;
  readonly #key: Int32Array;
  readonly #loader: Loader;
  readonly #tally: Float64Array;
  #lastChunk = NONE;

  constructor(table: SlotTable, fd: number, loader: Loader, tally: Float64Array) {
    this.name = loader.blob.name;
    this.size = loader.blob.size;
    this.#table = table;
    this.#fd = fd;
    this.#key = loader.key;
    this.#loader = loader;
    this.#tally = tally;
  }

  tryRead(position: number, length: number, target: Uint8Array, targetOffset: number): boolean {
    if (!(position >= 0 && position + length <= this.size)) return false;
    const table = this.#table;
    for (let done = 0; done < length; ) {
      const chunk = Math.floor((position + done) / CHUNK_SIZE);
      const skipped = position + done - chunk * CHUNK_SIZE;
      const count = Math.min(length - done, CHUNK_SIZE - skipped);
      const slot = table.find(this.#key, chunk);
      const version = table.beginRead(slot, this.#key, chunk);
      if (version === 0) return false;
      if (!readCached(this.#fd, slot * CHUNK_SIZE + skipped, count, target, targetOffset + done)) return false;
      if (!table.isCurrent(slot, version)) return false;
      done += count;
    }
    // Only now, because the `read` that follows a miss would look like a second use.
    this.#touch(position, length);
    countRead(this.#tally, HIT, length);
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
    signal?.throwIfAborted();
    for (let done = 0; done < length; ) {
      const start = position + done;
      const count = Math.min(length - done, PIECE_SIZE_MAX - (start % CHUNK_SIZE));
      const offset = targetOffset + done;
      if (!this.tryRead(start, count, target, offset)) {
        const isStored = await this.#readStored(start, count, target, offset);
        countRead(this.#tally, isStored ? HIT : MISS, count);
        if (!isStored) target.set(await abortable(this.#loader.load(start, count), signal), offset);
        this.#touch(start, count);
      }
      done += count;
    }
  }

  invalidate(position: number, length: number): Promise<void> {
    return this.#loader.invalidate(position, length);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.#loader[Symbol.asyncDispose]();
  }

  /** Reads chunks that the cache has and the page cache has not. */
  async #readStored(position: number, length: number, target: Uint8Array, targetOffset: number): Promise<boolean> {
    const reads: (() => Promise<boolean>)[] = [];
    for (let done = 0; done < length; ) {
      const chunk = Math.floor((position + done) / CHUNK_SIZE);
      const skipped = position + done - chunk * CHUNK_SIZE;
      const count = Math.min(length - done, CHUNK_SIZE - skipped);
      const offset = targetOffset + done;
      const slot = this.#table.find(this.#key, chunk);
      const version = this.#table.beginRead(slot, this.#key, chunk);
      if (version === 0) return false;
      reads.push(
        () =>
          new Promise((resolve) => {
            read(this.#fd, target, offset, count, slot * CHUNK_SIZE + skipped, (error, bytesRead) => {
              resolve(!error && bytesRead === count && this.#table.isCurrent(slot, version));
            });
          }),
      );
      done += count;
    }
    return (await Promise.all(reads.map((start) => start()))).every(Boolean);
  }

  #touch(position: number, length: number): void {
    for (let chunk = Math.floor(position / CHUNK_SIZE); chunk * CHUNK_SIZE < position + length; chunk++) {
      const slot = this.#table.find(this.#key, chunk);
      if (slot !== NONE && this.#table.touch(slot, this.#key, chunk !== this.#lastChunk)) this.#loader.readAhead(chunk);
      this.#lastChunk = chunk;
    }
  }
}
