import type { Machine } from "../machine/machine.ts";
import type { Database } from "../store/database.ts";
import { Activity } from "./activity.ts";
import { sandboxNotFound } from "./states.ts";

/** With an ID, the record that the node, and not its owner, paused the sandbox. */
const SHELVED = "shelved:";

export const shelvedKey = (id: string): string => SHELVED + id;

/**
 * The sandboxes that their owners have running. Each has a share of its team's quota. It also has a machine, unless the
 * node has shelved it: paused it for lack of memory, until its next use or its deadline.
 */
export class Residents {
  readonly activity = new Activity();
  readonly #database: Database;
  readonly #machines = new Map<string, Machine>();
  readonly #shares = new Map<string, Disposable>();
  readonly #shelved: Set<string>;

  constructor(database: Database) {
    this.#database = database;
    this.#shelved = new Set(this.recordedAsShelved());
  }

  find(id: string): Machine | undefined {
    return this.#machines.get(id);
  }

  machineOf(id: string): Machine {
    const machine = this.#machines.get(id);
    if (!machine) throw sandboxNotFound(id);
    return machine;
  }

  entries(): [id: string, machine: Machine][] {
    return [...this.#machines];
  }

  /** A shelved sandbox has its share already. */
  add(id: string, { machine, share }: { readonly machine?: Machine; readonly share?: Disposable }): void {
    if (machine) {
      this.#machines.set(id, machine);
      this.#shelved.delete(id);
    }
    if (share) this.#shares.set(id, share);
    this.activity.touch(id);
  }

  takeMachine(id: string): Machine {
    const machine = this.machineOf(id);
    this.#machines.delete(id);
    return machine;
  }

  /** Gives the share back. */
  remove(id: string): void {
    this.#shares.get(id)?.[Symbol.dispose]();
    this.#shares.delete(id);
    this.#shelved.delete(id);
    this.activity.forget(id);
  }

  isShelved(id: string): boolean {
    return this.#shelved.has(id);
  }

  shelved(): string[] {
    return [...this.#shelved];
  }

  recordedAsShelved(): string[] {
    return this.#database.metaSuffixes(SHELVED);
  }

  /** For the transaction that changes the sandbox's record. `noteShelved`, `add` or `remove` follows once that has committed. */
  recordShelved(id: string, shelved: boolean): void {
    if (shelved) this.#database.setMeta(shelvedKey(id), "");
    else if (this.#shelved.has(id)) this.#database.deleteMeta(shelvedKey(id));
  }

  noteShelved(id: string): void {
    this.#shelved.add(id);
  }
}
