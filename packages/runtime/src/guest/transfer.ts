// Files move in blocks, a few at a time. That bounds memory on both sides and leaves the channel free in between.

export const BLOCK_BYTES = 512 << 10;
export const BLOCKS_IN_FLIGHT = 4;

/** Requests that were started in order and are awaited in order. */
export class Pipeline<Result> {
  readonly #pending: Promise<Result>[] = [];

  get isFull(): boolean {
    return this.#pending.length >= BLOCKS_IN_FLIGHT;
  }

  add(request: Promise<Result>): void {
    // Its failure is thrown when its turn comes.
    request.catch(() => {});
    this.#pending.push(request);
  }

  shift(): Promise<Result> | undefined {
    return this.#pending.shift();
  }

  /** A descriptor's number may be reused once it is closed, so every request on it must be over first. */
  async settle(): Promise<void> {
    await Promise.allSettled(this.#pending.splice(0));
  }
}
