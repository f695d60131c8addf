import { RuntimeError } from "@varve/runtime";
import { Background, messageOf } from "@varve/runtime/internal";
import pLimit from "p-limit";
import type { Logger } from "pino";
import type { ClusterAccess } from "../access.ts";
import { NodeClient } from "../calls.ts";
import type { Binding } from "../records.ts";
import type { Placer } from "./placement.ts";
import type { Discovery, KnownNode } from "./scheduler.ts";

const POLL_MS = 1000;
const ANSWER_MS = 2000;
const AT_ONCE = 128;
const ASKED_MAX = 3;

/** Gives the addresses of the nodes. */
export type AddressSource = () => Promise<readonly string[]>;

interface Parts {
  readonly source: AddressSource;
  readonly placer: Placer;
  readonly access: ClusterAccess;
  readonly logger: Logger;
}

/** Asks each address of a list how it is. It needs no etcd of its own: a node looks sandboxes up for it. */
export class PolledDiscovery implements Discovery {
  readonly #parts: Parts;
  readonly #client: NodeClient;
  readonly #background: Background;
  readonly #firstPoll: Promise<void>;
  /** By address. One that has never answered has its address for an ID. */
  readonly #known = new Map<string, KnownNode>();
  readonly #complaints = new Map<string, string>();
  #addresses: readonly string[] = [];

  constructor(parts: Parts) {
    this.#parts = parts;
    this.#client = new NodeClient(parts.access);
    this.#background = new Background(parts.logger);
    this.#firstPoll = this.#poll().then(() =>
      this.#background.every(POLL_MS, "ask the nodes", () => this.#background.abandonable(this.#poll())),
    );
  }

  ready(): Promise<void> {
    return this.#firstPoll;
  }

  async nodes(): Promise<KnownNode[]> {
    await this.#firstPoll;
    // A node that has moved may for a while be listed at both addresses.
    const byLife = [...this.#known.values()].sort((a, b) => Number(a.alive) - Number(b.alive));
    return [...new Map(byLife.map((node) => [node.id, node])).values()];
  }

  async lookUp(sandbox: string): Promise<Binding | undefined> {
    const urls = (await this.nodes()).flatMap(({ alive, url }) => (alive && url ? [url] : []));
    const start = Math.floor(Math.random() * urls.length);
    let failure: unknown = new RuntimeError("CLUSTER_UNAVAILABLE", "No node of the cluster answers. See their logs.");
    for (let asked = 0; asked < Math.min(ASKED_MAX, urls.length); asked++) {
      try {
        return (await this.#client.call(urls[(start + asked) % urls.length], "lookUp", { sandbox }, ANSWER_MS)).binding;
      } catch (error) {
        failure = error;
      }
    }
    throw failure;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.#background[Symbol.asyncDispose]();
    await this.#client[Symbol.asyncDispose]();
  }

  async #poll(): Promise<void> {
    this.#addresses = (await this.#attempt("the list of nodes", this.#parts.source)) ?? this.#addresses;
    const listed = new Set(this.#addresses);
    for (const url of this.#known.keys()) {
      if (listed.has(url)) continue;
      this.#note(url, undefined);
      this.#complaints.delete(url);
    }
    await pLimit(AT_ONCE).map(listed, (url) => this.#ask(url));
  }

  async #ask(url: string): Promise<void> {
    const { placer } = this.#parts;
    const status = await this.#attempt(url, () => this.#client.call(url, "status", {}, ANSWER_MS));
    const { id = url, name = url, draining = false } = status?.node ?? this.#known.get(url) ?? {};
    this.#note(url, { id, name, url, alive: status !== undefined, draining, fenced: false });
    if (!status) return;
    placer.setNode({ ...status.node, url });
    placer.setLoad(id, status.load);
    placer.setLayers(id, status.layers);
  }

  #note(url: string, node: KnownNode | undefined): void {
    const before = this.#known.get(url);
    if (node) this.#known.set(url, node);
    else this.#known.delete(url);
    if (before?.alive && !(node?.alive && node.id === before.id)) this.#parts.placer.delete(before.id);
  }

  /** Logs a failure once, for as long as it stays the same. */
  async #attempt<T>(what: string, work: () => Promise<T>): Promise<T | undefined> {
    try {
      const result = await work();
      this.#complaints.delete(what);
      return result;
    } catch (error) {
      const isNew = this.#complaints.get(what) !== messageOf(error) && !this.#background.signal.aborted;
      if (isNew) this.#parts.logger.warn(`Cannot read ${what}: ${messageOf(error)}`);
      this.#complaints.set(what, messageOf(error));
      return undefined;
    }
  }
}
