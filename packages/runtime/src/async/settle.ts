import { addAbortListener } from "node:events";

/** `Promise.all` that rejects only once every promise has settled, so that nothing still runs during clean-up. */
export async function allOrFirstFailure<T extends readonly unknown[] | []>(
  promises: T,
): Promise<{ -readonly [K in keyof T]: Awaited<T[K]> }> {
  await Promise.allSettled(promises);
  return Promise.all(promises);
}

/** Rejects with `onTimeout()` if `work` takes longer than `ms`, or at an abort. The work itself goes on. */
export async function within<T>(
  ms: number,
  work: Promise<T>,
  onTimeout: () => Error,
  signal?: AbortSignal,
): Promise<T> {
  const { promise: late, reject } = Promise.withResolvers<never>();
  using _timer = setTimeout(() => reject(onTimeout()), ms);
  using _abort = signal && addAbortListener(signal, () => reject(signal.reason));
  return await Promise.race([work, late]);
}

/** Gives `work` up to `ms` to settle, and ignores its outcome. */
export async function waitAtMost(ms: number, work: Promise<unknown>): Promise<void> {
  await within(ms, work, () => new Error()).catch(() => {});
}
