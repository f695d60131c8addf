/** Two clocks, as the steady one stands still while the machine is suspended, and the other can be set back. */
export interface Moment {
  readonly steady: number;
  readonly wall: number;
}

export const now = (): Moment => ({ steady: performance.now(), wall: Date.now() });

/**
 * A node's leave to answer. It counts from before the question that showed the node not to be fenced, so whoever fences
 * it and then waits this long knows that it has run out, even on a node that was frozen meanwhile.
 */
export class Permit {
  readonly #lengthMs: number;
  #from: Moment | undefined;

  constructor(lengthMs: number) {
    this.#lengthMs = lengthMs;
  }

  get leftMs(): number {
    if (!this.#from) return 0;
    const { steady, wall } = now();
    return Math.max(0, this.#lengthMs - Math.max(steady - this.#from.steady, wall - this.#from.wall));
  }

  extend(askedAt: Moment): void {
    if (askedAt.steady > (this.#from?.steady ?? -1)) this.#from = askedAt;
  }

  revoke(): void {
    this.#from = undefined;
  }
}
