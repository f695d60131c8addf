import type { ByteSource } from "./byte-source.ts";
import { findExtent, type IndexArrays } from "./extents/extent-index.ts";
import { LAYER_SHIFT, LENGTH_MASK, WORDS, ZEROED } from "./extents/extents.ts";
import { SECTOR } from "./limits.ts";
import { forEachConcurrently } from "./tasks.ts";
import type { TraceRecorder } from "./trace.ts";

const CONCURRENT_READS = 64;

/** A part of a read that has to wait. */
export interface Miss {
  readonly source: ByteSource;
  readonly position: number;
  readonly length: number;
  readonly targetOffset: number;
}

export function readMisses(misses: readonly Miss[], target: Uint8Array, signal?: AbortSignal): Promise<void> {
  return forEachConcurrently(misses, CONCURRENT_READS, ({ source, position, length, targetOffset }) =>
    source.read(position, length, target, targetOffset, signal),
  );
}

export interface View {
  /** Copies what needs no waiting. The rest goes on `misses` or, without that list, ends the read with `false`. */
  copy(
    position: number,
    length: number,
    target: Uint8Array,
    targetOffset: number,
    misses: Miss[] | undefined,
    trace: TraceRecorder | undefined,
  ): boolean;
}

/** Reads a device through one index. Where that is silent, `below` decides, or else the device reads as zeros. */
export class IndexView implements View {
  readonly #index: IndexArrays;
  readonly #sources: readonly ByteSource[];
  readonly #below: View | undefined;

  constructor(index: IndexArrays, sources: readonly ByteSource[], below?: View) {
    this.#index = index;
    this.#sources = sources;
    this.#below = below;
  }

  copy(
    position: number,
    length: number,
    target: Uint8Array,
    targetOffset: number,
    misses: Miss[] | undefined,
    trace: TraceRecorder | undefined,
  ): boolean {
    const { extents } = this.#index;
    let at = findExtent(this.#index, Math.floor(position / SECTOR));
    for (let done = 0; done < length; ) {
      const into = position + done - (at < extents.length ? extents[at] * SECTOR : position + length);
      const offset = targetOffset + done;
      if (into < 0) {
        const count = Math.min(length - done, -into);
        if (!this.#below) target.fill(0, offset, offset + count);
        else if (!this.#below.copy(position + done, count, target, offset, misses, trace)) return false;
        done += count;
        continue;
      }
      const meta = extents[at + 2];
      const count = Math.min(length - done, (meta & LENGTH_MASK) * SECTOR - into);
      if (meta & ZEROED) target.fill(0, offset, offset + count);
      else {
        const source = this.#sources[meta >>> LAYER_SHIFT];
        const from = extents[at + 1] * SECTOR + into;
        trace?.note(source, from, count);
        if (!source.tryRead(from, count, target, offset)) {
          if (!misses) return false;
          misses.push({ source, position: from, length: count, targetOffset: offset });
        }
      }
      done += count;
      at += WORDS;
    }
    return true;
  }
}
