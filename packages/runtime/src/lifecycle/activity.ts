/** When each sandbox was last wanted, so that the node knows which are idlest. */
export class Activity {
  readonly #open = new Map<string, number>();
  readonly #lastAt = new Map<string, number>();

  /** The sandbox counts as active until the result is disposed of. */
  use(id: string): Disposable {
    this.#open.set(id, (this.#open.get(id) ?? 0) + 1);
    return {
      [Symbol.dispose]: () => {
        const left = (this.#open.get(id) ?? 1) - 1;
        if (left > 0) this.#open.set(id, left);
        else this.#open.delete(id);
        if (this.#lastAt.has(id)) this.touch(id);
      },
    };
  }

  touch(id: string): void {
    this.#lastAt.set(id, Date.now());
  }

  activeAt(id: string): number {
    return this.#open.has(id) ? Date.now() : (this.#lastAt.get(id) ?? 0);
  }

  forget(id: string): void {
    this.#lastAt.delete(id);
  }
}
