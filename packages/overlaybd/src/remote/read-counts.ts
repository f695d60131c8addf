/** Since the cache was opened. A miss is a read that had to wait for a fetch, or for the check of an earlier run's chunk. */
export interface CacheCounts {
  readonly hits: number;
  readonly hitBytes: number;
  readonly misses: number;
  readonly missBytes: number;
  /** Prefetches and read-ahead among them. */
  readonly fetchedBytes: number;
}

/** Where a count is in a tally. Its bytes come next. */
export const HIT = 0;
export const MISS = 2;

/** One thread's reads. Only that thread writes to it, so counting needs no lock and allocates nothing. */
export const newTally = (): Float64Array => new Float64Array(new SharedArrayBuffer(4 * Float64Array.BYTES_PER_ELEMENT));

export function countRead(tally: Float64Array, result: typeof HIT | typeof MISS, bytes: number): void {
  tally[result]++;
  tally[result + 1] += bytes;
}

export function sumTallies(tallies: readonly Float64Array[]): Omit<CacheCounts, "fetchedBytes"> {
  const sum = (index: number): number => tallies.reduce((total, tally) => total + tally[index], 0);
  return { hits: sum(HIT), hitBytes: sum(HIT + 1), misses: sum(MISS), missBytes: sum(MISS + 1) };
}
