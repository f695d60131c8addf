import { setTimeout as sleep } from "node:timers/promises";
import { RemoteError, TransientError } from "./errors.ts";

export interface RetryPolicy {
  /** How long work may go without progress before it fails: 60 s by default. */
  readonly deadlineMs?: number;
  /** How long one attempt may stay silent before another replaces it: 10 s by default. */
  readonly stallMs?: number;
}

const DEADLINE_MS = 60_000;
const STALL_MS = 10_000;
const BACKOFF_MS_MIN = 50;
const BACKOFF_MS_MAX = 4000;

const FINISHED = new Error("The attempt is over.");

const NETWORK_FAULTS = new Set([
  "EAI_AGAIN",
  "EADDRNOTAVAIL",
  "ECONNABORTED",
  "ECONNREFUSED",
  "ECONNRESET",
  "EHOSTUNREACH",
  "EMFILE",
  "ENETDOWN",
  "ENETUNREACH",
  "ENOTFOUND",
  "EPIPE",
  "ETIMEDOUT",
  "UND_ERR_BODY_TIMEOUT",
  "UND_ERR_CONNECT_TIMEOUT",
  "UND_ERR_HEADERS_TIMEOUT",
  "UND_ERR_RES_CONTENT_LENGTH_MISMATCH",
  "UND_ERR_SOCKET",
]);

export function isTransient(error: unknown): error is Error {
  if (error instanceof TransientError) return true;
  if (!(error instanceof Error)) return false;
  return error.name === "HTTPParserError" || ("code" in error && NETWORK_FAULTS.has(String(error.code)));
}

/** The clock of one piece of work that is tried again and again. */
export class Attempts {
  readonly #name: string;
  readonly #deadlineMs: number;
  readonly #stallMs: number;
  readonly #signal: AbortSignal | undefined;
  #expiresAt: number;
  #backoffMs = BACKOFF_MS_MIN;
  #lastFailure: Error | undefined;

  /** `since` is when the caller began to wait, by `performance.now()`. */
  constructor(name: string, options: RetryPolicy & { signal?: AbortSignal; since?: number }) {
    this.#name = name;
    this.#deadlineMs = options.deadlineMs ?? DEADLINE_MS;
    this.#stallMs = options.stallMs ?? STALL_MS;
    this.#signal = options.signal;
    this.#expiresAt = (options.since ?? performance.now()) + this.#deadlineMs;
  }

  /** Starts an attempt. Disposing of it aborts whatever still uses its signal. */
  begin(): Attempt {
    this.#signal?.throwIfAborted();
    return new Attempt(this.#signal, () => Math.max(1, Math.min(this.#stallMs, this.#expiresAt - performance.now())));
  }

  progressed(): void {
    this.#expiresAt = performance.now() + this.#deadlineMs;
    this.#backoffMs = BACKOFF_MS_MIN;
    this.#lastFailure = undefined;
  }

  /** Takes time that was not spent waiting for the server off the clock. */
  excuse(elapsedMs: number): void {
    this.#expiresAt += elapsedMs;
  }

  /** Waits until the next attempt is due, or throws if there is to be none. */
  async failed(error: unknown): Promise<void> {
    this.#signal?.throwIfAborted();
    if (!isTransient(error)) throw error;
    const askedMs = error instanceof TransientError ? error.retryAfterMs : 0;
    const delayMs = Math.max(askedMs, this.#backoffMs * (0.5 + Math.random() / 2));
    this.#backoffMs = Math.min(2 * this.#backoffMs, BACKOFF_MS_MAX);
    const leftMs = this.#expiresAt - performance.now();
    // An attempt that the deadline cut off says less about the server than the one before it.
    const cause = leftMs < BACKOFF_MS_MIN ? (this.#lastFailure ?? error) : error;
    this.#lastFailure = error;
    if (delayMs >= leftMs) {
      // Trying several addresses in turn gives an AggregateError with no message of its own.
      const reason = cause instanceof AggregateError ? cause.errors[0].message : cause.message;
      const message = `${this.#name}: ${reason}. Gave up, because the deadline is ${this.#deadlineMs / 1000} s.`;
      throw new RemoteError("REMOTE_UNAVAILABLE", message, { cause });
    }
    await sleep(delayMs, undefined, { signal: this.#signal }).catch(() => this.#signal?.throwIfAborted());
  }
}

class Attempt implements Disposable {
  readonly #controller = new AbortController();
  readonly #outer: AbortSignal | undefined;
  readonly #patienceMs: () => number;
  readonly #forward = (): void => this.#controller.abort(this.#outer?.reason);

  constructor(outer: AbortSignal | undefined, patienceMs: () => number) {
    this.#outer = outer;
    this.#patienceMs = patienceMs;
    outer?.addEventListener("abort", this.#forward);
  }

  get signal(): AbortSignal {
    return this.#controller.signal;
  }

  /** Awaits one step, and aborts the attempt if the step stalls. */
  async watch<T>(step: Promise<T>): Promise<T> {
    const timer = setTimeout(
      () => this.#controller.abort(new TransientError("the server stopped answering")),
      this.#patienceMs(),
    );
    try {
      return await abortable(step, this.signal);
    } finally {
      clearTimeout(timer);
    }
  }

  [Symbol.dispose](): void {
    this.#outer?.removeEventListener("abort", this.#forward);
    this.#controller.abort(FINISHED);
  }
}

/** Stops waiting when the signal aborts. The work itself goes on. */
export function abortable<T>(work: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
  if (!signal) return work;
  return new Promise((resolve, reject) => {
    const abort = (): void => reject(signal.reason);
    if (signal.aborted) abort();
    else signal.addEventListener("abort", abort);
    work.then(resolve, reject).finally(() => signal.removeEventListener("abort", abort));
  });
}

/** Runs short work until it succeeds, fails for good, or passes the deadline. */
export async function retry<T>(
  name: string,
  work: (signal: AbortSignal) => Promise<T>,
  options: RetryPolicy & { signal?: AbortSignal } = {},
): Promise<T> {
  const attempts = new Attempts(name, options);
  for (;;) {
    try {
      using attempt = attempts.begin();
      return await attempt.watch(work(attempt.signal));
    } catch (error) {
      await attempts.failed(error);
    }
  }
}
