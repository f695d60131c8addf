import { setTimeout } from "node:timers/promises";
import { causeCodes } from "../../errors.ts";

const RETRY_DELAY_MS = 1000;

export function isOutage(error: unknown): boolean {
  return causeCodes(error).includes("REMOTE_UNAVAILABLE");
}

/** One device's requests that are under way, which may be ended so that their process can die. */
export class Waiting {
  /** When each began. */
  readonly #requests = new Map<AbortController, number>();
  readonly #onOutage: ((error: unknown) => void) | undefined;

  /** With `onOutage`, work that fails because a remote store is unreachable is reported there and tried again. */
  constructor(onOutage?: (error: unknown) => void) {
    this.#onOutage = onOutage;
  }

  async run(work: (signal: AbortSignal) => Promise<void>): Promise<void> {
    const ending = new AbortController();
    const { signal } = ending;
    this.#requests.set(ending, performance.now());
    try {
      for (;;) {
        try {
          return await work(signal);
        } catch (error) {
          if (this.#onOutage === undefined || !isOutage(error)) throw error;
          this.#onOutage(error);
        }
        await setTimeout(RETRY_DELAY_MS, undefined, { signal });
      }
    } catch (error) {
      throw signal.reason ?? error;
    } finally {
      this.#requests.delete(ending);
    }
  }

  end(reason: Error, waitedMsMin = 0): void {
    for (const [ending, began] of this.#requests) if (performance.now() - began >= waitedMsMin) ending.abort(reason);
  }
}
