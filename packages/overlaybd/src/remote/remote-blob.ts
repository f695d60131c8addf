import type { ByteSource } from "../byte-source.ts";
import { checkWithin } from "../limits.ts";
import { TransientError } from "./errors.ts";
import { Attempts, isTransient, type RetryPolicy } from "./retry.ts";

export interface RangeResponse {
  /** The server ignored the range, and `body` is the whole blob. */
  readonly whole: boolean;
  readonly body: AsyncIterable<Uint8Array>;
}

/** Immutable bytes on a server. */
export interface RemoteBlob {
  /** Blobs with one id have the same bytes, and share their chunks in a cache. */
  readonly id: string;
  /** Names the blob in errors, so it holds no secret. */
  readonly name: string;
  /** Prefetching yields to reads from the same server. */
  readonly server: string;
  readonly size: number;
  /** Makes one attempt. Aborting `signal` must release the response. */
  request(position: number, length: number, signal: AbortSignal): Promise<RangeResponse>;
}

export interface StreamOptions extends RetryPolicy {
  readonly signal?: AbortSignal;
  /** When the caller began to wait, by `performance.now()`. */
  readonly since?: number;
  /** Called when the server ignores a range, before the unwanted bytes are skipped. It may throw. */
  readonly onRangeIgnored?: () => void;
}

/** Less than this between two deadlines is a trickle, not progress. */
const PROGRESS_BYTES = 64 * 1024;

/** Gives a range's bytes in order. After a stall or a cut it goes on from where it was. */
export async function* streamRange(
  blob: RemoteBlob,
  start: number,
  length: number,
  options: StreamOptions = {},
): AsyncGenerator<Uint8Array> {
  const attempts = new Attempts(blob.name, options);
  const end = start + length;
  let next = start;
  // How far any response has come. Skipping the same bytes again is no progress.
  let milestone: number | undefined;
  while (next < end) {
    try {
      using attempt = attempts.begin();
      const response = await attempt.watch(blob.request(next, end - next, attempt.signal));
      if (response.whole && end - next < blob.size) options.onRangeIgnored?.();
      const responseEnd = response.whole ? blob.size : end;
      const pieces = response.body[Symbol.asyncIterator]();
      let position = response.whole ? 0 : next;
      milestone ??= position;
      while (next < end) {
        const { done, value } = await attempt.watch(pieces.next()).catch((cause) => {
          throw isTransient(cause) ? cut(blob, position, cause) : cause;
        });
        if (done) throw cut(blob, position);
        const wanted = value.subarray(Math.max(0, next - position), end - position);
        position += value.length;
        next += wanted.length;
        if (position >= milestone + PROGRESS_BYTES) {
          milestone = position;
          attempts.progressed();
        }
        // Seeing the end lets the connection be used again.
        if (position === responseEnd) await attempt.watch(pieces.next()).catch(() => undefined);
        const pausedAt = performance.now();
        if (wanted.length > 0) yield wanted;
        attempts.excuse(performance.now() - pausedAt);
      }
    } catch (error) {
      await attempts.failed(error);
    }
  }
}

function cut({ size }: RemoteBlob, position: number, cause?: Error): TransientError {
  const reason = cause ? ` (${cause.message})` : "";
  return new TransientError(`the download was cut at byte ${position} of ${size}${reason}`, { cause });
}

/** Reads a blob with one request for each read. */
export function uncachedSource(blob: RemoteBlob, policy: RetryPolicy = {}): ByteSource {
  const closing = new AbortController();
  return {
    name: blob.name,
    size: blob.size,
    tryRead: () => false,
    async read(position, length, target, targetOffset, signal) {
      checkWithin(blob.name, position, length, blob.size);
      const either = AbortSignal.any(signal ? [signal, closing.signal] : [closing.signal]);
      let offset = targetOffset;
      for await (const piece of streamRange(blob, position, length, { ...policy, signal: either })) {
        target.set(piece, offset);
        offset += piece.length;
      }
    },
    // There is no copy to drop, but the reader's second try may be served better.
    invalidate: async () => {},
    [Symbol.asyncDispose]: async () => closing.abort(),
  };
}
