import pLimit, { type LimitFunction } from "p-limit";
import { within } from "../async/settle.ts";
import { type AdmitOptions, nodeFull } from "./capacity.ts";

/** A launch that takes longer is waiting for a registry, the repository or a stuck guest, and not for a core. */
const TURN_MS = 10_000;

/** Lets a few VMs launch at once. A burst waits here, and not inside the deadline of each VM's first answer. */
export class LaunchQueue {
  readonly #ordinary: LimitFunction;
  /** So that a shelved sandbox waits for no create. */
  readonly #urgent: LimitFunction;
  readonly #turnMs: number;

  constructor(atOnce: number, turnMs = TURN_MS) {
    this.#turnMs = turnMs;
    this.#ordinary = pLimit(atOnce);
    this.#urgent = pLimit(atOnce);
  }

  /** Fails with `NODE_FULL` after `waitMs`. */
  async turn(waitMs: number, { signal, urgent }: AdmitOptions = {}): Promise<Disposable> {
    const queue = urgent ? this.#urgent : this.#ordinary;
    const [begun, ended] = [Promise.withResolvers<void>(), Promise.withResolvers<void>()];
    void queue(() => {
      begun.resolve();
      return ended.promise;
    });
    using turn = new DisposableStack();
    turn.defer(ended.resolve);
    const late = (): Error => nodeFull(`${queue.pendingCount} sandboxes are waiting to start`);
    await within(Math.max(1, waitMs), begun.promise, late, signal);
    turn.adopt(setTimeout(ended.resolve, this.#turnMs), clearTimeout);
    return turn.move();
  }
}
