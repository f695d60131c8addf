import { setImmediate } from "node:timers/promises";

/** Gives the event loop a turn. Node's own `signal` option would wrap an abort's reason in another error. */
export async function nextTurn(signal: AbortSignal | undefined): Promise<void> {
  await setImmediate();
  signal?.throwIfAborted();
}

/**
 * Runs `work` on each item, `width` at a time. After a failure it starts no more, and rejects only when the running ones
 * have ended, so that none is left writing to a buffer or holding a file.
 */
export async function forEachConcurrently<T>(
  items: readonly T[],
  width: number,
  work: (item: T, index: number) => Promise<void>,
): Promise<void> {
  const errors: unknown[] = [];
  let next = 0;
  const lane = async (): Promise<void> => {
    try {
      while (next < items.length && errors.length === 0) await work(items[next], next++);
    } catch (error) {
      errors.push(error);
    }
  };
  await Promise.all(Array.from({ length: Math.min(width, items.length) }, lane));
  if (errors.length > 0) throw errors[0];
}

/** How long work is watched and stopped. */
export interface WorkOptions {
  readonly signal?: AbortSignal;
  readonly onProgress?: (doneBytes: number, totalBytes: number) => void;
}
