import { setTimeout } from "node:timers/promises";
import type { Folder } from "../records.ts";
import type { Change, Etcd } from "./etcd.ts";

const RETRY_MS = 500;
/** A member that has lost its quorum still answers pings, but reports nothing. A new watch may reach another. */
const WATCH_MS = 60_000;

export interface MirrorOptions<T> {
  /** Only the keys that begin so. */
  readonly start?: string;
  /** Called for each entry of the first listing too. It must not throw. */
  readonly onChange?: (key: string, value: T | undefined, before: T | undefined) => void;
}

/** A folder of etcd's, kept in memory by a watch. While etcd is out of reach it keeps what it last saw. */
export class Mirror<T> implements AsyncDisposable {
  /** Resolves after the first listing, however long etcd is down. */
  readonly ready: Promise<void>;
  readonly #etcd: Etcd;
  readonly #folder: Folder<T>;
  readonly #options: MirrorOptions<T>;
  readonly #values = new Map<string, T>();
  /** The keys that `learn` has put ahead of the watch, and by how far. */
  readonly #ahead = new Map<string, number>();
  readonly #stop = new AbortController();
  #revision = 0;
  #listed = false;

  constructor(etcd: Etcd, folder: Folder<T>, options: MirrorOptions<T> = {}) {
    this.#etcd = etcd;
    this.#folder = folder;
    this.#options = options;
    this.ready = new Promise((resolve) => void this.#follow(resolve));
  }

  get values(): ReadonlyMap<string, T> {
    return this.#values;
  }

  /** Whether `ready` has resolved. */
  get listed(): boolean {
    return this.#listed;
  }

  /** Takes in a read or a write of the caller's, which the watch may not have brought yet. */
  learn({ key, value, revision }: Change<T>): void {
    if (revision <= (this.#ahead.get(key) ?? this.#revision)) return;
    this.#ahead.set(key, revision);
    this.#set(key, value);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#stop.abort();
  }

  async #follow(onListed: () => void): Promise<void> {
    const stop = this.#stop.signal;
    const { start = "" } = this.#options;
    for (let whole = false; !stop.aborted; ) {
      try {
        if (!whole) await this.#list(start);
        whole = true;
        onListed();
        const late = new AbortController();
        using _timer = globalThis.setTimeout(() => late.abort(), WATCH_MS);
        const span = { start, revision: this.#revision, signal: AbortSignal.any([stop, late.signal]) };
        whole = (await this.#etcd.watch(this.#folder, span, (changes) => this.#apply(changes))) !== "gap";
        if (whole) continue;
      } catch {}
      await setTimeout(RETRY_MS * (0.5 + Math.random()), undefined, { signal: stop }).catch(() => {});
    }
  }

  async #list(start: string): Promise<void> {
    const { entries, revision } = await this.#etcd.list(this.#folder, start);
    this.#stop.signal.throwIfAborted();
    if (revision < this.#revision) this.#ahead.clear();
    const present = new Set(entries.map(({ key }) => key));
    const gone = [...this.#values.keys()].filter((key) => !present.has(key));
    this.#apply([...gone.map((key) => ({ key })), ...entries].map((change) => ({ ...change, revision })));
    this.#revision = revision;
    for (const [key, learnt] of this.#ahead) if (learnt <= revision) this.#ahead.delete(key);
    this.#listed = true;
  }

  #apply(changes: readonly Change<T>[]): void {
    for (const { key, value, revision } of changes) {
      this.#revision = revision;
      const learnt = this.#ahead.get(key) ?? 0;
      if (learnt <= revision) this.#ahead.delete(key);
      if (learnt < revision) this.#set(key, value);
    }
  }

  #set(key: string, value: T | undefined): void {
    const before = this.#values.get(key);
    if (value === undefined) this.#values.delete(key);
    else this.#values.set(key, value);
    if (value !== before) this.#options.onChange?.(key, value, before);
  }
}
