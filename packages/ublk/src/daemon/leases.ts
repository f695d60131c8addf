import { LRUCache } from "lru-cache";

export interface Lease<T> extends Disposable {
  readonly value: T;
}

interface Entry<T> {
  readonly opened: Promise<T>;
  holders: number;
}

/** Long enough for a resume to find what the pause left, and short enough that deleted files soon free their space. */
const IDLE_MS = 10_000;
const IDLE_ENTRIES_MAX = 64;

/** Opens each thing once for all who want it, and closes it a while after the last has let go. */
export class Leases<T extends AsyncDisposable> {
  readonly #entries = new Map<string, Entry<T>>();
  readonly #idle: LRUCache<string, Entry<T>>;

  constructor(onError: (error: unknown) => void) {
    this.#idle = new LRUCache({
      max: IDLE_ENTRIES_MAX,
      ttl: IDLE_MS,
      ttlAutopurge: true,
      dispose: (entry, key) => {
        if (entry.holders > 0) return;
        this.#entries.delete(key);
        entry.opened.then((value) => value[Symbol.asyncDispose]()).catch(onError);
      },
    });
  }

  /** Those that have a holder. */
  get held(): number {
    return this.#entries.size - this.#idle.size;
  }

  async acquire(key: string, open: () => Promise<T>): Promise<Lease<T>> {
    const entry = this.#entries.get(key) ?? { opened: open(), holders: 0 };
    this.#entries.set(key, entry);
    entry.holders++;
    this.#idle.delete(key);
    try {
      const value = await entry.opened;
      const release = new DisposableStack();
      release.defer(() => {
        if (--entry.holders === 0) this.#idle.set(key, entry);
      });
      return { value, [Symbol.dispose]: () => release.dispose() };
    } catch (error) {
      if (this.#entries.get(key) === entry) this.#entries.delete(key);
      throw error;
    }
  }
}
