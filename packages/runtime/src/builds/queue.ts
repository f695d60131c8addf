import pLimit, { type LimitFunction } from "p-limit";

/** Runs a few works at once. No team has more than that many in the common line, so a long list of one's delays others little. */
export class TeamQueue {
  readonly #common: LimitFunction;
  readonly #teams = new Map<string, { limit: LimitFunction; count: number }>();

  constructor(concurrency: number) {
    this.#common = pLimit(concurrency);
  }

  /** How many works run or wait before one that the team adds now, or 0 if that would start at once. */
  aheadOf(team: string): number {
    const { concurrency } = this.#common;
    let ahead = 0;
    for (const [name, { count }] of this.#teams) ahead += name === team ? count : Math.min(count, concurrency);
    return ahead < concurrency ? 0 : ahead;
  }

  async run<T>(team: string, work: () => Promise<T>): Promise<T> {
    const own = this.#teams.get(team) ?? { limit: pLimit(this.#common.concurrency), count: 0 };
    this.#teams.set(team, own);
    own.count++;
    try {
      return await own.limit(() => this.#common(work));
    } finally {
      if (--own.count === 0) this.#teams.delete(team);
    }
  }
}
