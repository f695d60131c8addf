import { setTimeout } from "node:timers/promises";
import { causeCodes, isFullDisk } from "../../errors.ts";

const RETRY_DELAY_MS = 1000;

export function isOutage(error: unknown): boolean {
  return causeCodes(error).includes("REMOTE_UNAVAILABLE");
}

/** One device's requests that are under way, which may be ended so that their process can die. */
export class Waiting {
  /** When each began. */
  readonly #requests = new Map<AbortController, number>();
  readonly #onRetry: (error: unknown) => void;
  readonly #patient: boolean;

  /** If it is `patient`, work that fails because a remote store is unreachable is tried again. */
  constructor(onRetry: (error: unknown) => void, patient: boolean) {
    this.#onRetry = onRetry;
    this.#patient = patient;
  }

  async run(work: (signal: AbortSignal) => Promise<void>, waitsForSpace: boolean): Promise<void> {
    const ending = new AbortController();
    const { signal } = ending;
    this.#requests.set(ending, performance.now());
    try {
      for (;;) {
        try {
          return await work(signal);
        } catch (error) {
          if (!(this.#patient && isOutage(error)) && !(waitsForSpace && isFullDisk(error))) throw error;
          this.#onRetry(error);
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
