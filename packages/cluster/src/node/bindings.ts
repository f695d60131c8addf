import { RuntimeError } from "@varve/runtime";
import type { Found, Holding } from "@varve/runtime/internal";
import { absent, type Condition, type Entry, put, remove, unchanged, type Write } from "../etcd/etcd.ts";
import { BINDINGS, type Binding, OWNED } from "../records.ts";
import type { Seat } from "./seat.ts";

export function holdingOf({ node: _node, ...holding }: Binding): Holding {
  return holding;
}

/** One node's reads and writes of who owns which sandbox. */
export class Bindings {
  /** False until a node that joins for the first time has offered all that it has. */
  complete = true;
  readonly #seat: Seat;

  constructor(seat: Seat) {
    this.#seat = seat;
  }

  /** Each write names the revision that it read, so that one which timed out cannot land after a later one. */
  async record(id: string, holding: Holding | undefined): Promise<boolean> {
    const seat = this.#seat;
    for (;;) {
      const entry = await this.#get(id);
      if (entry?.value.node !== seat.nodeId) {
        // An etcd that has lost its records must not pass for one that has given the sandbox away.
        await seat.verify();
        if (this.complete) return false;
        throw new RuntimeError("CLUSTER_UNAVAILABLE", "This node is joining its cluster. Try again shortly.");
      }
      const writes = holding
        ? this.#writes(id, holding)
        : [remove(BINDINGS, id), remove(OWNED, `${seat.nodeId}/${id}`)];
      if (await seat.transact([unchanged(BINDINGS, id, entry.revision)], writes)) return true;
    }
  }

  async add(id: string, holding: Holding): Promise<boolean> {
    if (await this.#seat.transact([absent(BINDINGS, id)], this.#writes(id, holding))) return true;
    // The client repeats a call whose answer it lost.
    return (await this.#get(id))?.value.node === this.#seat.nodeId;
  }

  async find(id: string): Promise<Required<Found> | undefined> {
    const entry = await this.#get(id);
    if (!entry) return undefined;
    const { node } = entry.value;
    return { node, own: node === this.#seat.nodeId, holding: holdingOf(entry.value), take: () => this.take(entry) };
  }

  /** Makes another node's binding this one's, unless it has changed since it was read. */
  async take({ key: id, value, revision }: Entry<Binding>, conditions: readonly Condition[] = []): Promise<boolean> {
    const writes = [remove(OWNED, `${value.node}/${id}`), ...this.#writes(id, holdingOf(value))];
    if (await this.#seat.transact([unchanged(BINDINGS, id, revision), ...conditions], writes)) return true;
    return (await this.#get(id))?.value.node === this.#seat.nodeId;
  }

  #get(id: string): Promise<Entry<Binding> | undefined> {
    this.#seat.check();
    return this.#seat.etcd.get(BINDINGS, id);
  }

  #writes(id: string, holding: Holding): Write[] {
    const binding = { ...holding, node: this.#seat.nodeId };
    return [put(BINDINGS, id, binding), put(OWNED, `${binding.node}/${id}`, binding)];
  }
}
