const PREFETCHES_WHEN_IDLE = 24;
const PREFETCHES_BESIDE_READS = 6;

/** The requests in flight to one server. Reads never wait here; prefetches make way for them. */
export class Traffic {
  #reads = 0;
  #prefetches = 0;
  readonly #waiting = new Set<() => void>();

  read(): Disposable {
    this.#reads++;
    return {
      [Symbol.dispose]: () => {
        this.#reads--;
        this.#admit();
      },
    };
  }

  /** Waits for a turn to prefetch. */
  prefetch(signal?: AbortSignal): Promise<Disposable> {
    return new Promise((resolve, reject) => {
      signal?.throwIfAborted();
      const leave = (): void => {
        this.#waiting.delete(enter);
        reject(signal?.reason);
      };
      const enter = (): void => {
        signal?.removeEventListener("abort", leave);
        resolve({
          [Symbol.dispose]: () => {
            this.#prefetches--;
            this.#admit();
          },
        });
      };
      signal?.addEventListener("abort", leave);
      this.#waiting.add(enter);
      this.#admit();
    });
  }

  #admit(): void {
    for (const enter of this.#waiting) {
      if (this.#prefetches >= (this.#reads > 0 ? PREFETCHES_BESIDE_READS : PREFETCHES_WHEN_IDLE)) return;
      this.#prefetches++;
      this.#waiting.delete(enter);
      enter();
    }
  }
}
