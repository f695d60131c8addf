import { setTimeout as sleep } from "node:timers/promises";
import { Watch } from "@kubernetes/client-node";
import { LRUCache } from "lru-cache";
import type { Logger } from "pino";
import type { KubeClient } from "./kube-client.ts";
import { type Address, type Kind, type KubeObject, keyOf, pathOf } from "./objects.ts";

const PAGE_SIZE = 500;
const RETRY_MS = { first: 200, max: 10_000 };
const DELETED_MAX = 50_000;
const EXPIRED = 410;

/** A new object has no `before`, and a deleted one no `after`. */
export type Listener<Item> = (after: Item | undefined, before: Item | undefined) => void;

interface Page<Item> {
  readonly items: Item[];
  readonly metadata: { readonly resourceVersion: string; readonly continue?: string };
}

const isNewer = ({ metadata }: KubeObject, version: string): boolean =>
  BigInt(metadata.resourceVersion) > BigInt(version);

/**
 * All objects of a kind, kept current by a watch. Unlike the library's informer it also takes in the answers to the
 * controller's own writes, so no reconciler acts on a state that is older than what it has just written.
 */
export class Informer<Item extends KubeObject> {
  readonly #kube: KubeClient;
  readonly #kind: Kind<Item>;
  readonly #items = new Map<string, Item>();
  /** By UID, so that a late answer to a write revives none. */
  readonly #deleted = new LRUCache<string, true>({ max: DELETED_MAX });
  readonly #listeners: Listener<Item>[] = [];
  readonly #listed = Promise.withResolvers<void>();
  /** Where the watch goes on. Without one the kind is listed again. */
  #version: string | undefined;

  constructor(kube: KubeClient, kind: Kind<Item>) {
    this.#kube = kube;
    this.#kind = kind;
  }

  get listed(): Promise<void> {
    return this.#listed.promise;
  }

  get(address: Address): Item | undefined {
    return this.#items.get(keyOf(address));
  }

  all(): Item[] {
    return [...this.#items.values()];
  }

  onChange(listener: Listener<Item>): void {
    this.#listeners.push(listener);
  }

  /** Gives a look-up by whatever `valueFor` says of an object. Call it before the informer runs. */
  index(valueFor: (item: Item) => string | undefined): (value: string) => Item[] {
    const groups = new Map<string | undefined, Map<string, Item>>();
    this.#listeners.unshift((after, before) => {
      const [was, is] = [before && valueFor(before), after && valueFor(after)];
      if (before) groups.get(was)?.delete(before.metadata.uid);
      if (groups.get(was)?.size === 0) groups.delete(was);
      if (after && is !== undefined) groups.set(is, (groups.get(is) ?? new Map()).set(after.metadata.uid, after));
    });
    return (value) => [...(groups.get(value)?.values() ?? [])];
  }

  /** Takes in a state of an object, unless a later one is known. */
  absorb(given: Item): Item {
    const item = { ...given, metadata: { ...given.metadata, managedFields: undefined } };
    const known = this.get(item.metadata);
    if (this.#deleted.has(item.metadata.uid) || (known && !isNewer(item, known.metadata.resourceVersion))) return item;
    if (known && known.metadata.uid !== item.metadata.uid) this.forget(known);
    const before = this.get(item.metadata);
    this.#items.set(keyOf(item.metadata), item);
    for (const listener of this.#listeners) listener(item, before);
    return item;
  }

  forget({ metadata }: Item): void {
    this.#deleted.set(metadata.uid, true);
    const before = this.get(metadata);
    if (before?.metadata.uid !== metadata.uid) return;
    this.#items.delete(keyOf(metadata));
    for (const listener of this.#listeners) listener(undefined, before);
  }

  async run(signal: AbortSignal, log: Logger): Promise<void> {
    for (let waitMs = RETRY_MS.first; !signal.aborted; ) {
      try {
        if (this.#version === undefined) await this.#list();
        // The pause keeps a server that ends each watch at once from making a tight loop.
        await Promise.all([this.#watch(signal), sleep(RETRY_MS.first)]);
        waitMs = RETRY_MS.first;
      } catch (error) {
        if (!signal.aborted) log.warn(`Cannot follow ${this.#kind.plural}: ${(error as Error).message}`);
        waitMs = Math.min(RETRY_MS.max, 2 * waitMs);
        await sleep(waitMs, undefined, { signal }).catch(() => {});
      }
    }
  }

  async #list(): Promise<void> {
    const seen = new Set<string>();
    let page: Page<Item> | undefined;
    do {
      const query = new URLSearchParams({ limit: `${PAGE_SIZE}`, continue: page?.metadata.continue ?? "" });
      page = await this.#kube.request<Page<Item>>("GET", `${pathOf(this.#kind)}?${query}`);
      for (const item of page.items) seen.add(this.absorb(item).metadata.uid);
    } while (page.metadata.continue);
    const version = page.metadata.resourceVersion;
    for (const item of this.all()) if (!seen.has(item.metadata.uid) && !isNewer(item, version)) this.forget(item);
    this.#version = version;
    this.#listed.resolve();
  }

  async #watch(signal: AbortSignal): Promise<void> {
    const ended = Promise.withResolvers<(Error & { statusCode?: number }) | null>();
    const onEvent = (type: string, object: Item & { code?: number; message?: string }): void => {
      if (type === "ERROR") {
        ended.resolve(Object.assign(new Error(object.message), { statusCode: object.code }));
        return;
      }
      if (type === "DELETED") this.forget(object);
      else if (type !== "BOOKMARK") this.absorb(object);
      this.#version = object.metadata.resourceVersion;
    };
    const query = { resourceVersion: this.#version, allowWatchBookmarks: true };
    const stop = (): void => ended.resolve(null);
    using cleanup = new DisposableStack();
    signal.throwIfAborted();
    signal.addEventListener("abort", stop);
    cleanup.defer(() => signal.removeEventListener("abort", stop));
    const request = new Watch(this.#kube.config).watch(pathOf(this.#kind), query, onEvent, ended.resolve);
    cleanup.defer(() => void request.then((controller) => controller.abort(), stop));
    request.catch(ended.resolve);
    const error = await ended.promise;
    if (error?.statusCode === EXPIRED) this.#version = undefined;
    // The library ends a watch that has been quiet for a while.
    else if (error && error.name !== "TimeoutError") throw error;
  }
}
