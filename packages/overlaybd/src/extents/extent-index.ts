import { type Extents, LENGTH_MASK, WORDS } from "./extents.ts";

/** The arrays of an index, which threads can share. */
export interface IndexArrays {
  readonly extents: Extents;
  /** For each run of 2^shift sectors, the first extent that ends after the run starts. One more closes the table. */
  readonly buckets: Uint32Array;
  readonly shift: number;
}

function sharedWords(count: number): Uint32Array {
  return new Uint32Array(new SharedArrayBuffer(4 * count));
}

export function buildIndex(source: Extents): IndexArrays {
  const count = source.length / WORDS;
  const extents = sharedWords(source.length);
  extents.set(source);
  const end = count === 0 ? 0 : source[source.length - WORDS] + (source[source.length - 1] & LENGTH_MASK);
  // At most a bucket for each extent: four bytes more, and a search of one or two steps where extents are spread evenly.
  const shift = Math.min(31, Math.max(0, Math.ceil(Math.log2(end / Math.max(count, 1)))));
  const buckets = sharedWords(Math.ceil(end / 2 ** shift) + 1);
  let bucket = 0;
  for (let extent = 0; extent < count; extent++) {
    const last = (source[extent * WORDS] + (source[extent * WORDS + 2] & LENGTH_MASK) - 1) >>> shift;
    while (bucket <= last) buckets[bucket++] = extent;
  }
  buckets[bucket] = count;
  return { extents, buckets, shift };
}

/** The place in `extents` of the first extent that ends after `sector`, or their length if there is none. */
export function findExtent({ extents, buckets, shift }: IndexArrays, sector: number): number {
  const bucket = sector >>> shift;
  if (bucket >= buckets.length - 1) return extents.length;
  let low = buckets[bucket] | 0;
  let high = buckets[bucket + 1] | 0;
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (extents[middle * WORDS] + (extents[middle * WORDS + 2] & LENGTH_MASK) > sector) high = middle;
    else low = middle + 1;
  }
  return low * WORDS;
}
