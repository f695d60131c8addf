const CONCURRENCY = 32;
/** Work that takes longer is waiting for something, and gives its place to the next. */
const PATIENCE_MS = 1000;
const BACKOFF_MS = { first: 100, max: 60_000 };
const DELAY_MS_MAX = 2 ** 31 - 1;

/** Gives the time after which it wants to run again, if any. If it throws, it runs again ever more rarely. */
export type Work = (key: string) => Promise<number | undefined>;

/** Runs one piece of work for each key at a time. Keys are `GROUP/NAME`, and groups take turns. */
export class WorkQueue {
  readonly #work: Work;
  readonly #waiting = new Map<string, Set<string>>();
  /** Whether each was added again meanwhile. */
  readonly #running = new Map<string, boolean>();
  readonly #timers = new Map<string, { readonly at: number; readonly timer: NodeJS.Timeout }>();
  readonly #failures = new Map<string, number>();
  #places = 0;
  #stopped = false;

  constructor(work: Work) {
    this.#work = work;
  }

  get depth(): number {
    return this.#waiting.values().reduce((sum, keys) => sum + keys.size, 0);
  }

  /** Until then keys only gather. */
  start(signal: AbortSignal): void {
    signal.addEventListener("abort", () => {
      this.#stopped = true;
      for (const { timer } of this.#timers.values()) clearTimeout(timer);
    });
    this.#places = CONCURRENCY;
    this.#dispatch();
  }

  add(key: string, delayMs = 0): void {
    if (this.#stopped) return;
    if (delayMs > 0) this.#addLater(key, Math.min(delayMs, DELAY_MS_MAX));
    else if (this.#running.has(key)) this.#running.set(key, true);
    else {
      const group = key.slice(0, key.indexOf("/"));
      this.#waiting.set(group, (this.#waiting.get(group) ?? new Set<string>()).add(key));
      // Not at once, so that every listener has heard of a change before anything acts on it.
      queueMicrotask(() => this.#dispatch());
    }
  }

  #addLater(key: string, delayMs: number): void {
    const at = performance.now() + delayMs;
    if ((this.#timers.get(key)?.at ?? Infinity) <= at) return;
    this.#cancelTimer(key);
    const timer = setTimeout(() => {
      this.#timers.delete(key);
      this.add(key);
    }, delayMs);
    this.#timers.set(key, { at, timer: timer.unref() });
  }

  #cancelTimer(key: string): void {
    clearTimeout(this.#timers.get(key)?.timer);
    this.#timers.delete(key);
  }

  #dispatch(): void {
    for (const [group, keys] of this.#waiting) {
      if (this.#places === 0 || this.#stopped) return;
      const [key] = keys;
      keys.delete(key);
      this.#waiting.delete(group);
      if (keys.size > 0) this.#waiting.set(group, keys);
      void this.#run(key);
    }
  }

  async #run(key: string): Promise<void> {
    this.#places--;
    this.#running.set(key, false);
    this.#cancelTimer(key);
    let hasPlace = true;
    const givePlace = (): void => {
      if (hasPlace) this.#places++;
      hasPlace = false;
      this.#dispatch();
    };
    const patience = setTimeout(givePlace, PATIENCE_MS);
    const delayMs = await this.#work(key).then(
      (wanted) => {
        this.#failures.delete(key);
        return wanted;
      },
      () => this.#backoffMs(key),
    );
    clearTimeout(patience);
    const again = this.#running.get(key);
    this.#running.delete(key);
    if (again || delayMs !== undefined) this.add(key, again ? 0 : delayMs);
    givePlace();
  }

  #backoffMs(key: string): number {
    const failures = this.#failures.get(key) ?? 0;
    this.#failures.set(key, failures + 1);
    return Math.min(BACKOFF_MS.max, BACKOFF_MS.first * 2 ** failures) * (1 - Math.random() / 4);
  }
}
