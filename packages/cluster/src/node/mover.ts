import type { Runtime } from "@varve/runtime";
import { type Background, type ForkShare, messageOf } from "@varve/runtime/internal";
import pLimit from "p-limit";
import type { Logger } from "pino";
import type { NodeClient } from "../calls.ts";
import { LAYERS, LOADS, type Needs, NODES } from "../records.ts";
import { Placer } from "../scheduler/placement.ts";
import type { Seat } from "./seat.ts";

/** A smaller fork is quicker on one node, where its children share memory and nothing is uploaded. */
const LOCAL_FORK_MAX = 8;
const MOVES_AT_ONCE = 4;
const DRAIN_MS = 250;
const RETRY_MS = 5000;
/** Beyond a node's longest wait for room, and a VM's first answer. */
const START_MS = 180_000;
const GREETING_MS = 2000;

interface Parts {
  readonly runtime: Runtime;
  readonly seat: Seat;
  readonly client: NodeClient;
  readonly background: Background;
  readonly logger: Logger;
}

/** Sends work from this node to others: a drain's sandboxes, a restored one, and a large fork's children. */
export class Mover {
  draining = false;
  /** Why the drain is not getting on. */
  problem: string | undefined;
  readonly #parts: Parts;
  readonly #moves = pLimit(MOVES_AT_ONCE);

  constructor(parts: Parts) {
    this.#parts = parts;
    parts.background.every(DRAIN_MS, "drain the node", () => this.#drain());
  }

  setDraining(draining: boolean): void {
    if (draining !== this.draining) this.problem = draining ? "It has only just begun." : undefined;
    this.draining = draining;
  }

  async spread(needs: Needs, count: number): Promise<ForkShare[]> {
    const { seat, client } = this.#parts;
    if (count <= LOCAL_FORK_MAX && !this.draining) return [];
    const placer = await this.#placer();
    const chosen = Array.from({ length: count }, () => placer.place(needs));
    const shares = [...Map.groupBy(chosen, ({ id }) => id)].filter(([id]) => id !== seat.nodeId);
    const living = await Promise.all(
      shares.map(async ([, { length, 0: node }]): Promise<ForkShare[]> => {
        if (!(await this.#answers(node.url))) return [];
        const start: ForkShare["start"] = (seed, timeoutMs) =>
          client.call(node.url, "fork", { seed, count: length, timeoutMs }, START_MS);
        return [{ count: length, start }];
      }),
    );
    return living.flat();
  }

  /** If that fails, the sandbox's next use wakes it here. */
  wake(id: string): void {
    const { runtime, seat, client, background } = this.#parts;
    background.run(`resume sandbox ${id}`, () =>
      this.#moves(async () => {
        const node = (await this.#placer()).place(await runtime.cluster.needsOfSandbox(id));
        if (node.id === seat.nodeId) await runtime.cluster.take(id);
        else await client.call(node.url, "take", { sandbox: id }, START_MS).catch(() => runtime.cluster.take(id));
      }),
    );
  }

  async #drain(): Promise<void> {
    const { runtime, background, logger, client } = this.#parts;
    if (!this.draining) return;
    const ids = runtime.cluster.sandboxIds();
    const problems: string[] = [];
    let placer: { readonly at: number; readonly made: Promise<Placer> } | undefined;
    const choose = async (needs: Needs, sandbox: string): Promise<() => Promise<unknown>> => {
      if (!placer || performance.now() - placer.at > RETRY_MS) placer = { at: performance.now(), made: this.#placer() };
      const { url } = (await placer.made).place(needs, [this.#parts.seat.nodeId]);
      // Asked first, so that a sandbox is not paused for a node that has just died.
      await client.call(url, "status", {}, GREETING_MS);
      return () => client.call(url, "take", { sandbox }, START_MS);
    };
    await this.#moves.map(ids, async (id) => {
      if (!this.draining) return;
      await runtime.cluster
        .handOver(id, (needs) => choose(needs, id))
        .catch((error) => problems.push(`${id}: ${messageOf(error)}`));
    });
    // A node that is drained may be switched off, so nothing may be left on its disk alone.
    await runtime.publishAll().catch((error) => problems.push(messageOf(error)));
    this.problem = this.draining ? problems[0] : undefined;
    if (problems.length === 0) return;
    logger.warn(`The drain is held up in ${problems.length} places. ${problems[0]}`);
    await background.sleep(RETRY_MS);
  }

  #answers(url: string): Promise<boolean> {
    return this.#parts.client.call(url, "status", {}, GREETING_MS).then(
      () => true,
      () => false,
    );
  }

  /** Read when needed: if each node watched every other's load, etcd's work would grow with the square of their number. */
  async #placer(): Promise<Placer> {
    const { seat } = this.#parts;
    seat.check();
    const [nodes, loads, layers] = await Promise.all([
      seat.etcd.list(NODES),
      seat.etcd.list(LOADS),
      seat.etcd.list(LAYERS),
    ]);
    const placer = new Placer();
    for (const { value } of nodes.entries) placer.setNode(value);
    for (const { key, value } of loads.entries) placer.setLoad(key, value);
    for (const { key, value } of layers.entries) placer.setLayers(key, value.summary);
    return placer;
  }
}
