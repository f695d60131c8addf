import { createHash } from "node:crypto";

/** Choices that a seed replays. */
export class Random {
  readonly #seed: string;
  #pool: Buffer = Buffer.alloc(0);
  #at = 0;
  #refills = 0;

  constructor(seed: number | string) {
    this.#seed = String(seed);
  }

  /** A whole number from 0 up to, but not including, `bound`. */
  below(bound: number): number {
    if (this.#at === this.#pool.length) [this.#pool, this.#at] = [this.bytes(1024), 0];
    this.#at += 4;
    return this.#pool.readUInt32LE(this.#at - 4) % bound;
  }

  pick<T>(items: readonly T[]): T {
    return items[this.below(items.length)];
  }

  bytes(length: number): Buffer {
    return createHash("shake128", { outputLength: length })
      .update(`${this.#seed}/${this.#refills++}`)
      .digest();
  }
}
