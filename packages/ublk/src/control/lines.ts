import type { Socket } from "node:net";

const NEWLINE = 10;

/**
 * Calls `onLine` with each line that arrives. A line of more than `bytesMax` is never held: `onOversized` gets its
 * start as soon as it passes the limit, and the rest is skipped.
 */
export function readLines(
  socket: Socket,
  onLine: (line: string) => void,
  bytesMax = Number.POSITIVE_INFINITY,
  onOversized: (start: string) => void = () => {},
): void {
  let parts: Buffer[] = [];
  let length = 0;
  socket.on("data", (chunk: Buffer) => {
    for (let start = 0; start < chunk.length; ) {
      const newline = chunk.indexOf(NEWLINE, start);
      const end = newline === -1 ? chunk.length : newline;
      if (length <= bytesMax) {
        parts.push(chunk.subarray(start, end));
        length += end - start;
        if (length > bytesMax) onOversized(Buffer.concat(parts.splice(0), 64).toString());
      }
      if (newline !== -1) {
        if (length <= bytesMax) onLine(Buffer.concat(parts).toString());
        parts = [];
        length = 0;
      }
      start = end + 1;
    }
  });
}
