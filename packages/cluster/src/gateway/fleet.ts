import { hash, randomInt } from "node:crypto";
import { RuntimeError } from "@varve/runtime";
import { codeOf, messageOf } from "@varve/runtime/internal";
import pLimit from "p-limit";
import type { Logger } from "pino";
import type { ClusterAccess } from "../access.ts";
import { type CallAnswer, type CallName, type CallRequest, NodeClient } from "../calls.ts";
import type { KnownNode, Scheduler } from "../scheduler/scheduler.ts";
import { Upstream } from "./upstream.ts";

const TICK_MS = 1000;
/** How long a call that any node could answer waits for one. */
const CALL_MS = 3000;
const CALLED_NODES_MAX = 3;
const CONCURRENT_CALLS = 256;

export interface Member {
  readonly id: string;
  /** It holds its lease. One that does not may still answer for its sandboxes. */
  readonly alive: boolean;
  readonly draining: boolean;
  /** None if this gateway never learnt its address, or it is fenced. */
  readonly upstream?: Upstream;
}

export interface FleetOptions {
  readonly scheduler: Scheduler;
  readonly access: ClusterAccess;
  readonly logger: Logger;
  readonly silenceMs: number;
}

/** The nodes, as the scheduler last listed them. That stays in force while it or etcd is down. */
export class Fleet implements AsyncDisposable {
  readonly #options: FleetOptions;
  readonly #client: NodeClient;
  readonly #timer = setInterval(() => this.#tick(), TICK_MS).unref();
  #members = new Map<string, Member>();
  #listing: Promise<void> | undefined;
  #next: Promise<void> | undefined;
  #problem: string | undefined;

  constructor(options: FleetOptions) {
    this.#options = options;
    this.#client = new NodeClient(options.access);
  }

  get members(): Member[] {
    return [...this.#members.values()];
  }

  /** Whether the latest listing succeeded. If not, the scheduler may take long to fail again. */
  get isListed(): boolean {
    return this.#problem === undefined;
  }

  get(id: string): Upstream | undefined {
    return this.#members.get(id)?.upstream;
  }

  /** Whether the node can be expected to answer. */
  isSound(id: string): boolean {
    const { alive, upstream } = this.#members.get(id) ?? {};
    return alive === true && upstream?.isSuspect === false;
  }

  /** Also finds a node that has only just joined. */
  async find(id: string): Promise<Upstream | undefined> {
    if (!this.get(id)) await this.refresh();
    return this.get(id);
  }

  /** One of the fittest nodes. All gateways give the same one for the same `affinity`. */
  async any(failed: ReadonlySet<string>, affinity?: string): Promise<Upstream> {
    const untried = (): Member[] => this.members.filter(({ id, upstream }) => upstream && !failed.has(id));
    if (!untried().some(({ id }) => this.isSound(id))) await this.refresh();
    const all = untried();
    const sound = all.filter(({ id }) => this.isSound(id));
    const fittest = [sound.filter(({ draining }) => !draining), sound, all].find(({ length }) => length > 0);
    if (!fittest) {
      const cause = this.#problem ?? "No node of the cluster answers. See the nodes' logs, and try again.";
      throw new RuntimeError("CLUSTER_UNAVAILABLE", cause);
    }
    const weights = fittest.map(({ id }) => (affinity === undefined ? "" : hash("sha1", `${affinity}/${id}`)));
    const index = affinity === undefined ? randomInt(fittest.length) : weights.indexOf(weights.toSorted()[0]);
    return fittest[index].upstream as Upstream;
  }

  call<Name extends CallName>(
    node: Upstream,
    name: Name,
    body: CallRequest<Name>,
    timeoutMs: number,
  ): Promise<CallAnswer<Name>> {
    return this.#client.call(node.url, name, body, timeoutMs);
  }

  /** Only for calls that change nothing. */
  async callAny<Name extends CallName>(name: Name, body: CallRequest<Name>): Promise<CallAnswer<Name>> {
    for (const failed = new Set<string>(); ; ) {
      const node = await this.any(failed);
      try {
        return await this.call(node, name, body, CALL_MS);
      } catch (error) {
        const isTheNodes = ["UNAVAILABLE", "CLUSTER_UNAVAILABLE"].includes(codeOf(error) ?? "");
        if (!isTheNodes || failed.add(node.id).size >= CALLED_NODES_MAX) throw error;
      }
    }
  }

  /** Gives each member's outcome. One without an address has failed. */
  onEach<T>(
    work: (node: Upstream) => Promise<T>,
    members: readonly Member[] = this.members,
    concurrency = CONCURRENT_CALLS,
  ): Promise<{ readonly id: string; readonly value?: T }[]> {
    return pLimit(concurrency).map(members, async ({ id, upstream }) => ({
      id,
      value: upstream && (await work(upstream).catch(() => undefined)),
    }));
  }

  /** Lists the nodes as they are from now. It never fails. */
  refresh(): Promise<void> {
    if (this.#listing) {
      this.#next ??= this.#listing.then(() => {
        this.#next = undefined;
        return this.refresh();
      });
      return this.#next;
    }
    this.#listing = this.#list().finally(() => {
      this.#listing = undefined;
    });
    return this.#listing;
  }

  /** As `refresh`, but it does not wait for a scheduler that is known to be down. */
  async refreshIfQuick(): Promise<void> {
    if (this.isListed) await this.refresh();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    clearInterval(this.#timer);
    for (const { upstream } of this.#members.values()) upstream?.[Symbol.dispose]();
    await this.#client[Symbol.asyncDispose]();
  }

  #tick(): void {
    if (!this.#listing) void this.refresh();
    for (const { upstream } of this.#members.values()) upstream?.tick();
  }

  async #list(): Promise<void> {
    const { scheduler, logger } = this.#options;
    try {
      const members = new Map((await scheduler.listNodes()).map((node) => [node.id, this.#memberOf(node)]));
      for (const [id, { upstream }] of this.#members) {
        if (members.get(id)?.upstream !== upstream) upstream?.[Symbol.dispose]();
      }
      this.#members = members;
      if (this.#problem !== undefined) logger.info("The scheduler answers again.");
      this.#problem = undefined;
    } catch (error) {
      if (this.#problem === undefined) logger.warn(`Cannot list the nodes: ${messageOf(error)}`);
      this.#problem = messageOf(error);
    }
  }

  #memberOf({ id, name, url, alive, draining, fenced }: KnownNode): Member {
    const { access, logger, silenceMs } = this.#options;
    const known = this.get(id);
    if (fenced) return { id, alive: false, draining };
    if (!url || known?.url === url || !URL.canParse(url)) return { id, alive, draining, upstream: known };
    const onCut = (reason: string): void => logger.warn(`Connections to the node ${name} are cut: ${reason}.`);
    const options = { ca: access.ca, silentTicksMax: Math.ceil(silenceMs / TICK_MS), onCut };
    return { id, alive, draining, upstream: new Upstream({ id, name, url }, options) };
  }
}
