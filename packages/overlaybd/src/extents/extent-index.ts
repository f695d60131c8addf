import { sharedTable } from "@varve/native";
import { nextTurn } from "../tasks.ts";
import { EXTENTS_PER_TURN, type Extents, LENGTH_MASK, WORDS } from "./extents.ts";

/** Few enough buckets to stay in the processor's cache while data streams through it. */
const EXTENTS_PER_BUCKET = 8;

/** The arrays of an index, which threads can share. */
export interface IndexArrays {
  readonly extents: Extents;
  /** For each run of 2^shift sectors, the first extent that ends after the run starts. One more closes the table. */
  readonly buckets: Uint32Array;
  readonly shift: number;
}

function endOf(extents: Extents, extent: number): number {
  return extents[extent * WORDS] + (extents[extent * WORDS + 2] & LENGTH_MASK);
}

function fillBuckets({ extents, buckets, shift }: IndexArrays, first: number, end: number): void {
  let bucket = first === 0 ? 0 : ((endOf(extents, first - 1) - 1) >>> shift) + 1;
  for (let extent = first; extent < end; extent++) {
    for (const last = (endOf(extents, extent) - 1) >>> shift; bucket <= last; bucket++) buckets[bucket] = extent;
  }
}

export async function buildIndex(source: Extents, signal?: AbortSignal): Promise<IndexArrays> {
  const count = source.length / WORDS;
  const sectors = count === 0 ? 0 : endOf(source, count - 1);
  const shift = Math.min(30, Math.max(0, Math.ceil(Math.log2((EXTENTS_PER_BUCKET * sectors) / Math.max(count, 1)))));
  const index = {
    extents: sharedTable(source.length),
    buckets: sharedTable(Math.ceil(sectors / 2 ** shift) + 1),
    shift,
  };
  for (let first = 0; first < count; first += EXTENTS_PER_TURN) {
    if (first > 0) await nextTurn(signal);
    const end = Math.min(first + EXTENTS_PER_TURN, count);
    index.extents.set(source.subarray(first * WORDS, end * WORDS), first * WORDS);
    fillBuckets(index, first, end);
  }
  index.buckets[index.buckets.length - 1] = count;
  return index;
}

/** The place in `extents` of the first extent that ends after `sector`, or their length if there is none. */
export function findExtent({ extents, buckets, shift }: IndexArrays, sector: number): number {
  const bucket = sector >>> shift;
  if (bucket >= buckets.length - 1) return extents.length;
  let low = buckets[bucket] | 0;
  let high = buckets[bucket + 1] | 0;
  // Where extents are spread evenly, a guess in proportion is right or one off, and only one line of memory is fetched.
  const width = 1 << shift;
  let probe = low + ((((sector & (width - 1)) * (high - low)) / width) | 0);
  for (let step = 0; low < high; step++) {
    const after = endOf(extents, probe) > sector;
    if (after && extents[probe * WORDS] <= sector) return probe * WORDS;
    if (after) high = probe;
    else low = probe + 1;
    probe = step >= 2 ? (low + high) >>> 1 : after ? high - 1 : low;
  }
  return low * WORDS;
}
