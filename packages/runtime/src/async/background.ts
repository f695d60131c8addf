import { addAbortListener, setMaxListeners } from "node:events";
import { setTimeout } from "node:timers/promises";
import { messageOf } from "@varve/native/portable";
import type { Logger } from "pino";
import { RuntimeError } from "../errors.ts";

const RETRY_MS_MIN = 250;
const RETRY_MS_MAX = 10_000;

/** Work that no caller waits for. Disposal aborts it and waits for it to end. */
export class Background implements AsyncDisposable {
  readonly #stop = new AbortController();
  readonly #tasks = new Set<Promise<void>>();
  readonly #lastTries = new Set<() => void>();
  readonly #logger: Logger;
  readonly signal: AbortSignal = this.#stop.signal;

  constructor(logger: Logger) {
    this.#logger = logger;
    setMaxListeners(0, this.signal);
  }

  /** `what` completes "Could not …". */
  run(what: string, work: () => Promise<unknown>): void {
    if (this.signal.aborted) return;
    const task = work()
      .then(
        () => {},
        (error: unknown) => this.#report(what, error),
      )
      .finally(() => this.#tasks.delete(task));
    this.#tasks.add(task);
  }

  /** Tries until it succeeds, less and less often. */
  retry(what: string, work: () => Promise<unknown>, onFailure?: (error: unknown) => void): void {
    this.run(what, async () => {
      for (let delayMs = RETRY_MS_MIN; ; delayMs = Math.min(2 * delayMs, RETRY_MS_MAX)) {
        try {
          return await work();
        } catch (error) {
          onFailure?.(error);
          if (delayMs < RETRY_MS_MAX) this.#report(what, error);
          await this.sleep(delayMs);
        }
      }
    });
  }

  /** For a commit that must not fail its caller, as on a full disk. It is tried at once, and last at disposal. */
  insist(what: string, commit: () => void): void {
    try {
      commit();
    } catch {
      const again = (): void => {
        commit();
        this.#lastTries.delete(again);
      };
      this.#lastTries.add(again);
      this.retry(what, async () => again());
    }
  }

  every(periodMs: number, what: string, work: () => Promise<unknown> | unknown): void {
    this.run(what, async () => {
      for (;;) {
        await this.sleep(periodMs);
        try {
          await work();
        } catch (error) {
          this.#report(what, error);
        }
      }
    });
  }

  /** Stops waiting for `work` at disposal. It is for work that cannot be aborted and is harmless to leave. */
  async abandonable<T>(work: Promise<T>): Promise<T> {
    const { promise: stopped, reject } = Promise.withResolvers<never>();
    using _listener = addAbortListener(this.signal, () => reject(this.signal.reason));
    return await Promise.race([work, stopped]);
  }

  sleep(ms: number): Promise<void> {
    return setTimeout(ms, undefined, { signal: this.signal });
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#stop.abort(new RuntimeError("SHUTTING_DOWN", "The server is shutting down. Try again when it is back."));
    while (this.#tasks.size > 0) await Promise.all(this.#tasks);
    await Promise.allSettled([...this.#lastTries].map(async (commit) => commit()));
  }

  #report(what: string, error: unknown): void {
    if (!this.signal.aborted) this.#logger.warn(`Could not ${what}: ${messageOf(error)}`);
  }
}
