// Which layers a node has cached, in a few kilobytes: the first 30 bits of each digest. A chance match costs a cold read.
export const SUMMARISED_MAX = 2048;

/** Small enough for V8 to keep unboxed. */
export function markOf(digest: string): number {
  const start = digest.indexOf(":") + 1;
  return Number.parseInt(digest.slice(start, start + 8), 16) >>> 2;
}

/** `digests` has the most useful first. Their order does not show, so that it alone causes no write. */
export function summarise(digests: readonly string[]): string {
  const marks = Uint32Array.from(digests.slice(0, SUMMARISED_MAX), markOf).sort();
  return Buffer.from(marks.buffer).toString("base64");
}

export function marksIn(summary: string): Set<number> {
  const bytes = Buffer.from(summary, "base64");
  return new Set(
    Array.from({ length: Math.min(bytes.length >> 2, SUMMARISED_MAX) }, (_, at) => bytes.readUInt32LE(4 * at)),
  );
}
