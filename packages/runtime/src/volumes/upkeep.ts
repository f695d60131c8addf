import { existsSync } from "node:fs";
import pLimit from "p-limit";
import { KeyedQueue } from "../async/keyed-queue.ts";
import { allOrFirstFailure } from "../async/settle.ts";
import type { Host } from "../machine/host.ts";
import type { Machine } from "../machine/machine.ts";
import { driveUpper, salvage } from "../machine/salvage.ts";
import type { Checkout } from "../store/checkouts.ts";
import type { Ledger } from "./ledger.ts";

const IDLE_POLL_MS = 250;
/** With the guest's own delay, this is what the loss of the node can cost a mounted volume. */
const CHECKPOINT_MS = 30_000;
const CONCURRENT_PUBLISHES = 4;

/** Brings the repository up to date with this server's checkouts and tenancies, whatever became of their sandboxes. */
export class Upkeep {
  readonly #host: Host;
  readonly #ledger: Ledger;
  readonly #writerOf: (volumeId: string) => Machine | undefined;
  readonly #queue = new KeyedQueue();
  readonly #limit = pLimit(CONCURRENT_PUBLISHES);
  readonly #pending = new Set<string>();

  constructor(host: Host, ledger: Ledger, writerOf: (volumeId: string) => Machine | undefined) {
    this.#host = host;
    this.#ledger = ledger;
    this.#writerOf = writerOf;
  }

  start(): void {
    const { background, store } = this.#host;
    const { tenancies } = this.#ledger;
    background.every(IDLE_POLL_MS, "publish volumes", () => {
      for (const { volumeId } of store.checkouts.inMachine(null)) this.#enqueue(volumeId);
    });
    const visitAll = (): void => {
      const ended = tenancies.all().filter((tenancy) => tenancies.isOver(tenancy));
      for (const { volumeId } of [...store.checkouts.all(), ...ended]) this.#enqueue(volumeId);
    };
    background.every(CHECKPOINT_MS, "publish mounted volumes", visitAll);
    visitAll();
  }

  async publishAll(): Promise<void> {
    await allOrFirstFailure(this.#host.store.checkouts.all().map(({ volumeId }) => this.#update(volumeId)));
  }

  #enqueue(id: string): void {
    if (this.#pending.has(id)) return;
    this.#pending.add(id);
    this.#host.background.retry(`publish volume ${id}`, async () => {
      await this.#update(id);
      this.#pending.delete(id);
    });
  }

  #update(id: string): Promise<void> {
    const ledger = this.#ledger;
    const update = async (): Promise<void> => {
      await this.#seal(this.#host.store.checkouts.get(id));
      await ledger.turns.run(id, () => ledger.releaseEnded(id));
      if (!(await ledger.publish(id))) await this.#withDrive(id, "detach");
    };
    return this.#queue.run(id, () => this.#limit(update));
  }

  async #seal(checkout: Checkout | undefined): Promise<void> {
    const { store } = this.#host;
    if (!checkout?.drive) return;
    const { machineId, bay } = checkout.drive;
    // A crash can come between a detach and its salvage. A power loss can take a machine's folder before the guest's first flush.
    const machine = store.machines.get(machineId);
    const isGone = machine
      ? !machine.content.drives?.some((drive) => drive.bay === bay)
      : !existsSync(driveUpper(store, machineId, bay));
    await (isGone ? salvage(store, checkout) : this.#withDrive(checkout.volumeId, "seal"));
  }

  async #withDrive(id: string, action: "seal" | "detach"): Promise<void> {
    const { store, logger } = this.#host;
    const machine = this.#writerOf(id);
    await machine?.withRack(async (rack) => {
      const drive = store.checkouts.get(id)?.drive;
      if (drive?.machineId !== machine.id) return;
      if (action === "detach")
        logger.error(`The volume ${id} was released while this server wrote it. It is unmounted.`);
      await rack[action](drive.bay);
    });
  }
}
