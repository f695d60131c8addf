import { hash } from "node:crypto";

/** The same name always gives the same choices. */
export class Random {
  readonly #name: string;
  #draws = 0;

  constructor(name: string) {
    this.#name = name;
  }

  below(limit: number): number {
    return Math.floor((hash("sha1", `${this.#name}/${this.#draws++}`, "buffer").readUInt32LE() / 2 ** 32) * limit);
  }

  oneIn(count: number): boolean {
    return this.below(count) === 0;
  }

  pick<T>(items: readonly T[]): T {
    return items[this.below(items.length)];
  }

  /** Deals the cards for ever, shuffled anew each time that they run out. */
  *deal<T>(cards: readonly T[]): Generator<T, never> {
    for (;;) {
      const deck = [...cards];
      while (deck.length > 0) yield deck.splice(this.below(deck.length), 1)[0];
    }
  }
}
