import type { Runtime } from "@varve/runtime";
import type { Background } from "@varve/runtime/internal";
import pLimit from "p-limit";
import type { Logger } from "pino";
import { absent, type Condition, put, remove, unchanged } from "../etcd/etcd.ts";
import { Mirror } from "../etcd/mirror.ts";
import {
  BINDINGS,
  type Binding,
  CLEARING,
  MEMBERS,
  type Member,
  NODES,
  type NodeRecord,
  OWNED,
  USES,
} from "../records.ts";
import type { Bindings } from "./bindings.ts";
import type { Seat } from "./seat.ts";
import { timingOf } from "./timing.ts";

const LOOK_MS = 250;
const RETRY_MS = 2000;
const AT_ONCE = 16;

interface Parts {
  readonly runtime: Runtime;
  readonly seat: Seat;
  readonly bindings: Bindings;
  readonly background: Background;
  readonly logger: Logger;
  isDraining(): boolean;
  /** Resumes a sandbox that is shelved here, on the node that suits it. */
  wake(id: string): void;
}

/** Fences a node that has been gone for too long, and takes over what it had. Every node has one, and the first wins. */
export class Reaper implements AsyncDisposable {
  readonly #parts: Parts;
  readonly #nodes: Mirror<NodeRecord>;
  readonly #members: Mirror<Member>;
  /** When each missing member may be fenced. */
  readonly #dueAt = new Map<string, number>();
  /** By dead node, the bindings that were taken from it, through every attempt. */
  readonly #taken = new Map<string, Map<string, Binding>>();
  readonly #busy = new Set<string>();

  constructor(parts: Parts) {
    this.#parts = parts;
    this.#nodes = new Mirror(parts.seat.etcd, NODES, { onChange: (id) => this.#dueAt.delete(id) });
    this.#members = new Mirror(parts.seat.etcd, MEMBERS, {
      onChange: (id, member, before) => member?.left && !before?.left && this.#dueAt.delete(id),
    });
    parts.background.every(LOOK_MS, "look for dead nodes", () => this.#look());
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.all([this.#nodes[Symbol.asyncDispose](), this.#members[Symbol.asyncDispose]()]);
  }

  #look(): void {
    const { seat, background } = this.#parts;
    const [nodes, members] = [this.#nodes.values, this.#members.values];
    const leavesItToOthers = this.#parts.isDraining() && nodes.values().some((node) => !node.draining);
    // Time without etcd does not count, since the others were probably without it too.
    if (!seat.connected || !seat.taken || !this.#nodes.listed) {
      this.#dueAt.clear();
      return;
    }
    for (const id of this.#dueAt.keys()) if (!members.has(id)) this.#dueAt.delete(id);
    for (const [id, { timeoutMs, name, left }] of members) {
      if (nodes.has(id) || id === seat.nodeId || this.#busy.has(id) || (leavesItToOthers && !this.#taken.has(id)))
        continue;
      const { graceMs, leaseMs } = timingOf(timeoutMs);
      const dueAt = this.#dueAt.get(id) ?? performance.now() + graceMs + (left ? leaseMs : 0);
      this.#dueAt.set(id, dueAt);
      if (performance.now() < dueAt) continue;
      this.#busy.add(id);
      background.run(`take over from the node ${name}`, () =>
        this.#clear(id).finally(() => {
          this.#busy.delete(id);
          this.#dueAt.set(id, performance.now() + RETRY_MS);
        }),
      );
    }
  }

  async #clear(id: string): Promise<void> {
    const { seat, runtime, background, logger } = this.#parts;
    const { etcd } = seat;
    const [member, clearing] = await Promise.all([etcd.get(MEMBERS, id), etcd.get(CLEARING, id)]);
    if (!member || (clearing && clearing.value.node !== seat.nodeId)) return;
    const { epoch, name, timeoutMs } = member.value;
    const fenced = await seat.transact(
      [absent(NODES, id), unchanged(MEMBERS, id, member.revision), unchanged(CLEARING, id, clearing?.revision ?? 0)],
      [
        put(MEMBERS, id, { ...member.value, fenced: true }),
        put(CLEARING, id, { node: seat.nodeId }, seat.check().lease),
      ],
    );
    const lock = fenced && (await etcd.get(CLEARING, id));
    if (!lock || lock.value.node !== seat.nodeId) return;
    const held = unchanged(CLEARING, id, lock.revision);
    logger.warn(`The node ${name} has been gone for too long. This one fences it and takes over.`);
    await runtime.cluster.fence(id, epoch);
    const taken = this.#taken.get(id) ?? new Map<string, Binding>();
    this.#taken.set(id, taken);
    // What is paused and published runs nowhere, so only the rest must wait for the node to fall silent.
    await Promise.all([
      this.#takeAll(id, held, taken, (binding) => binding.pause !== undefined),
      background.sleep(timingOf(timeoutMs).fenceMs),
    ]);
    await this.#takeAll(id, held, taken, () => true);
    const cause = `Its node, ${name}, was lost.`;
    const shelved = await pLimit(AT_ONCE).map(taken.keys(), async (sandbox) =>
      (await runtime.cluster.inherit(sandbox, cause)) && !taken.get(sandbox)?.pause ? [sandbox] : [],
    );
    await runtime.volumes.releaseServer(id, (sandbox) => this.#fateOf(sandbox));
    for (const sandbox of shelved.flat()) this.#parts.wake(sandbox);
    const uses = (await etcd.list(USES)).entries.filter(({ key }) => key.endsWith(`/${id}`));
    for (const { key } of uses) await seat.transact([held], [remove(USES, key)]);
    await seat.transact([held], [remove(MEMBERS, id), remove(CLEARING, id)]);
    this.#taken.delete(id);
  }

  async #takeAll(
    node: string,
    held: Condition,
    taken: Map<string, Binding>,
    wanted: (binding: Binding) => boolean,
  ): Promise<void> {
    const { seat, bindings, runtime } = this.#parts;
    const { entries } = await seat.etcd.list(OWNED, `${node}/`);
    await pLimit(AT_ONCE).map(
      entries.filter(({ value }) => wanted(value)),
      async ({ key, value, revision }) => {
        const id = key.slice(node.length + 1);
        // A record from when the sandbox was last here must not pass for its present state.
        await runtime.cluster.recheck(id);
        // Noted first, as a write whose answer is lost may still land.
        taken.set(id, value);
        if (await bindings.take({ key: id, value, revision }, [held])) {
          if (value.pause) await runtime.cluster.inherit(id, "Its node was lost.");
        } else if ((await seat.etcd.get(BINDINGS, id))?.value.node === node) {
          throw new Error("Another node has taken the work over.");
        }
      },
    );
  }

  async #fateOf(id: string): Promise<"kept" | "gone"> {
    const binding = (await this.#parts.seat.etcd.get(BINDINGS, id))?.value;
    return !binding || binding.state === "lost" ? "gone" : "kept";
  }
}
