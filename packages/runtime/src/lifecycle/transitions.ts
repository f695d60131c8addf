import { availableParallelism } from "node:os";
import pLimit from "p-limit";
import { KeyedQueue } from "../async/keyed-queue.ts";
import { allOrFirstFailure, within } from "../async/settle.ts";
import { blobsOf, type Content } from "../content.ts";
import type { RuntimeError } from "../errors.ts";
import type { Guest } from "../guest/index.ts";
import { newId } from "../ids.ts";
import type { Host } from "../machine/host.ts";
import { launch } from "../machine/launch.ts";
import type { CaptureOptions, Machine } from "../machine/machine.ts";
import type { Settings } from "../model.ts";
import { keys } from "../repository/documents.ts";
import type { Catalog } from "../snapshots/catalog.ts";
import type { Publisher } from "../snapshots/publisher.ts";
import type { SandboxRecord } from "../store/sandbox-records.ts";
import { documentKey, type SnapshotRecord } from "../store/snapshots.ts";
import { identityOf, withEnvironment } from "./identity.ts";
import { recordLoss } from "./loss.ts";
import { sandboxNotFound, sandboxPaused } from "./states.ts";

const LAUNCHES_PER_CORE = 2;
/** With an ID, the record that this server may hold a claim that it has not used. */
const CLAIMING = "claiming:";
const WAKE_MS = 10_000;

/** What each change of state does. The caller holds the sandbox's turn, and has checked that the change is allowed. */
export class Transitions {
  readonly turns = new KeyedQueue();
  readonly #host: Host;
  readonly #publisher: Publisher;
  readonly #catalog: Catalog;
  readonly #machines = new Map<string, Machine>();
  /** A burst waits here, and not inside the deadline of each VM's first answer. */
  readonly #launches = pLimit(LAUNCHES_PER_CORE * availableParallelism());

  constructor(host: Host, publisher: Publisher, catalog: Catalog) {
    this.#host = host;
    this.#publisher = publisher;
    this.#catalog = catalog;
  }

  /** Makes `machine` the running sandbox's, and watches for its death. */
  own(id: string, machine: Machine): void {
    this.#machines.set(id, machine);
    machine.onDeath((cause) =>
      this.#host.background.retry(`record the loss of sandbox ${id}`, () =>
        this.turns.run(id, () => this.#lose(id, machine, cause)),
      ),
    );
  }

  machineOf(id: string): Machine {
    const machine = this.#machines.get(id);
    if (!machine) throw sandboxNotFound(id);
    return machine;
  }

  guestOf(id: string): Promise<Guest> {
    return this.machineOf(id).guest();
  }

  /** Starts a new sandbox on `warm`, or else on a new machine. The caller keeps the content's blobs meanwhile. */
  create(content: Content, settings: Settings, timeoutMs: number, warm?: Machine): Promise<SandboxRecord> {
    // Nobody else knows the sandbox yet. The turn is for a shutdown to wait on.
    return this.turns.run(newId(), () => this.#create(content, settings, timeoutMs, warm));
  }

  async #create(content: Content, settings: Settings, timeoutMs: number, warm?: Machine): Promise<SandboxRecord> {
    await using undo = new AsyncDisposableStack();
    // A warm VM may have died unnoticed. If the snapshot is to blame, a new one will say so.
    const woken = warm && (await this.#wake(warm, settings).catch(() => undefined));
    const id = woken?.id ?? newId();
    const machine = undo.use(woken ?? (await this.#start(id, settings, content)));
    this.#host.background.signal.throwIfAborted();
    const now = Date.now();
    const standing = { state: "running", machineId: machine.id } as const;
    const record = { id, startedAt: now, endsAt: now + timeoutMs, settings, standing };
    this.#host.store.sandboxes.insert(record);
    undo.move();
    this.own(id, machine);
    return record;
  }

  async pause(sandbox: SandboxRecord, memory: boolean): Promise<void> {
    const { snapshots, sandboxes } = this.#host.store;
    const id = newId();
    await this.capture(sandbox, { memory, wholeDisk: !memory, last: true }, (content) => {
      // An earlier pause that is safe from power loss stays until this one is.
      for (const earlier of snapshots.pausesOf(sandbox.id))
        if (earlier.durability === "captured") snapshots.remove(earlier);
      const createdAt = Date.now();
      snapshots.insert({
        id,
        kind: "pause",
        sandboxId: sandbox.id,
        createdAt,
        durability: "captured",
        offered: false,
        content,
      });
      sandboxes.update({ ...sandbox, endsAt: createdAt, standing: { state: "paused", snapshotId: id } });
    });
    // The kernel takes as long to free a VM as the capture took. The caller need not wait, but the next operation does.
    const freeing = this.#destroyMachine(sandbox.id, sandboxPaused(sandbox.id));
    this.#host.background.run("free a paused sandbox's VM", () => freeing.then(() => this.#publisher.enqueue(id)));
    this.turns.run(sandbox.id, () => freeing).catch(() => {});
  }

  capture(sandbox: SandboxRecord, options: CaptureOptions, commit: (content: Content) => void): Promise<void> {
    return this.machineOf(sandbox.id).capture(options, (content) => commit(withEnvironment(content, sandbox.settings)));
  }

  /** Gives false, and forgets the sandbox, if another server has resumed it. */
  resume(sandbox: SandboxRecord, timeoutMs: number, memory: boolean): Promise<boolean> {
    const { database, snapshots, sandboxes } = this.#host.store;
    const contentOf = ({ content }: SnapshotRecord): Content => (memory ? content : { ...content, memory: undefined });
    // Reading needs no claim, and can go on during the claim's round trips.
    const [latest] = snapshots.pausesOf(sandbox.id);
    if (latest?.offered) this.#host.prefetcher.fetch(contentOf(latest));
    return this.#withPause(sandbox, async (pause) => {
      await using undo = new AsyncDisposableStack();
      const machine = undo.use(await this.#start(sandbox.id, sandbox.settings, contentOf(pause)));
      database.transaction(() => {
        snapshots.withdraw(snapshots.get(pause.id) ?? pause);
        sandboxes.update({
          ...sandbox,
          endsAt: Date.now() + timeoutMs,
          standing: { state: "running", machineId: machine.id },
        });
      });
      undo.move();
      this.own(sandbox.id, machine);
    });
  }

  /** Gives false, and forgets the sandbox, if another server has resumed it. */
  async kill(sandbox: SandboxRecord): Promise<boolean> {
    const { database, snapshots, sandboxes } = this.#host.store;
    const erase = (): void =>
      database.transaction(() => {
        for (const pause of snapshots.pausesOf(sandbox.id)) snapshots.remove(pause);
        sandboxes.delete(sandbox.id);
      });
    if (sandbox.standing.state === "paused") return this.#withPause(sandbox, async () => erase());
    erase();
    await this.#destroyMachine(sandbox.id, sandboxNotFound(sandbox.id, "It was killed."));
    return true;
  }

  /** Gives up the claims that an earlier server was in the middle of. */
  releaseStaleClaims(): void {
    for (const id of this.#host.store.database.metaSuffixes(CLAIMING)) this.#releaseClaim(id);
  }

  /** Lets go of every VM. They run on. */
  releaseAll(reason: RuntimeError): void {
    for (const machine of this.#machines.values()) machine.release(reason);
    this.#machines.clear();
  }

  async #wake(machine: Machine, settings: Settings): Promise<Machine> {
    await using undo = new AsyncDisposableStack();
    const { env } = identityOf(machine.id, settings, machine.content).defaults;
    await within(WAKE_MS, undo.use(machine).wake(env), () => new Error("The VM did not wake."));
    undo.move();
    return machine;
  }

  #start(id: string, settings: Settings, content: Content): Promise<Machine> {
    return this.#launches(async () => {
      this.#host.background.signal.throwIfAborted();
      await using undo = new AsyncDisposableStack();
      const machine = undo.use(await launch(this.#host, content));
      await machine.start(identityOf(id, settings, content));
      undo.move();
      return machine;
    });
  }

  /** Runs `work` with the sole right to the sandbox's pause. Gives false if another server has that. */
  async #withPause(sandbox: SandboxRecord, work: (pause: SnapshotRecord) => Promise<void>): Promise<boolean> {
    const { database, removals, repository, snapshots, blobs, transfers } = this.#host.store;
    const id = sandbox.standing.state === "paused" ? sandbox.standing.snapshotId : "";
    return removals.turns.run(id, async () => {
      const pause = snapshots.get(id);
      if (!pause) return false;
      using _lease = blobs.lease(blobsOf(pause.content));
      await using undo = new AsyncDisposableStack();
      if (pause.offered) {
        const key = documentKey(pause);
        database.setMeta(CLAIMING + id, "");
        undo.defer(() => this.#releaseClaim(id));
        const [held, claimed] = await allOrFirstFailure([
          transfers.hold(blobsOf(pause.content), key, this.#host.background.signal),
          repository.claim(id).then(async (won) => ({ won, offered: await repository.objects.has(key) })),
        ]);
        if (held && claimed.offered && !claimed.won) {
          const claim = `${repository.objects.description}/${keys.claim(id)}`;
          throw sandboxNotFound(
            sandbox.id,
            `Another server is taking it. If that one is gone for good, delete ${claim}.`,
          );
        }
        if (!held || !claimed.offered) {
          await repository.checkIdentity();
          this.#catalog.forgetPause(pause);
          return false;
        }
      }
      await work(pause);
      undo.move();
      // Whatever is left of the claim is now among the removals.
      if (pause.offered) this.#releaseClaim(id);
      return true;
    });
  }

  /** Puts a pause back on offer after an attempt on it failed, however long the repository is out of reach. */
  #releaseClaim(id: string): void {
    const { database, removals, repository } = this.#host.store;
    this.#host.background.retry("give up the claim on a pause", () =>
      removals.turns.run(id, async () => {
        if (!removals.has(keys.claim(id))) await repository.unclaim(id);
        database.deleteMeta(CLAIMING + id);
      }),
    );
  }

  async #destroyMachine(id: string, reason: RuntimeError): Promise<void> {
    const machine = this.machineOf(id);
    this.#machines.delete(id);
    await machine.destroy(reason);
  }

  async #lose(id: string, machine: Machine, cause: RuntimeError): Promise<void> {
    const sandbox = this.#host.store.sandboxes.get(id);
    if (!sandbox || this.#machines.get(id) !== machine) return;
    const reason = recordLoss(this.#host.store, this.#publisher, sandbox, cause.message);
    this.#host.logger.error(`Sandbox ${id} is lost. ${reason}`);
    await this.#destroyMachine(id, sandboxNotFound(id, reason));
  }
}
