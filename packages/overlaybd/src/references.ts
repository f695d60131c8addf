import { closed } from "./errors.ts";

/** Keeps a resource open until its last holder lets go. Whoever makes it is the first holder. */
export class References {
  readonly #name: string;
  readonly #close: () => PromiseLike<void>;
  #count = 0;
  readonly first: AsyncDisposable;

  constructor(name: string, close: () => PromiseLike<void>) {
    this.#name = name;
    this.#close = close;
    this.first = this.#hold();
  }

  get alive(): boolean {
    return this.#count > 0;
  }

  /** Disposing of the result a second time does nothing. */
  hold(): AsyncDisposable {
    if (!this.alive) throw closed(this.#name);
    return this.#hold();
  }

  #hold(): AsyncDisposable {
    this.#count++;
    let released: Promise<void> | undefined;
    const release = async (): Promise<void> => {
      if (--this.#count === 0) await this.#close();
    };
    return { [Symbol.asyncDispose]: () => (released ??= release()) };
  }
}
