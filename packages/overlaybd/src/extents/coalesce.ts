import { type Extents, LENGTH_MASK, WORDS } from "./extents.ts";

/** A 2 TiB device has fewer windows of this size than a layer may have entries. */
const WINDOW_SECTORS_MAX = 8192;

export interface Span {
  readonly start: number;
  readonly sectors: number;
}

/** Calls back for each aligned window in which several extents start, with the range from the first to the last. */
function visitWindows(
  extents: Extents,
  window: number,
  visit: (start: number, end: number, saved: number) => void,
): void {
  for (let first = 0, next = 0; first < extents.length; first = next) {
    const windowEnd = (Math.floor(extents[first] / window) + 1) * window;
    while (next < extents.length && extents[next] < windowEnd) next += WORDS;
    const end = extents[next - WORDS] + (extents[next - 1] & LENGTH_MASK);
    // An extent that runs out of the window leaves its tail behind.
    const saved = (next - first) / WORDS - (end > windowEnd ? 2 : 1);
    if (saved > 0) visit(extents[first], Math.min(end, windowEnd), saved);
  }
}

/**
 * Chooses ranges which, each rewritten as one extent with its gaps filled in, leave about `target` extents. It takes the
 * smallest windows that will do, to copy little.
 */
export function planCoalescing(extents: Extents, target: number): Span[] {
  let excess = extents.length / WORDS - target;
  let window = 2;
  for (; window < WINDOW_SECTORS_MAX; window *= 2) {
    let possible = 0;
    visitWindows(extents, window, (_start, _end, saved) => {
      possible += saved;
    });
    if (possible >= excess) break;
  }
  const spans: Span[] = [];
  visitWindows(extents, window, (start, end, saved) => {
    if (excess > 0) spans.push({ start, sectors: end - start });
    excess -= saved;
  });
  return spans;
}
