import { KeyedQueue } from "../async/keyed-queue.ts";
import type { Content } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import { newId } from "../ids.ts";
import type { Host } from "../machine/host.ts";
import type { CaptureOptions, Machine } from "../machine/machine.ts";
import type { StageTimer } from "../metrics/operations.ts";
import type { Settings } from "../model.ts";
import type { Catalog } from "../snapshots/catalog.ts";
import type { Publisher } from "../snapshots/publisher.ts";
import type { SandboxRecord } from "../store/sandbox-records.ts";
import type { SnapshotRecord } from "../store/snapshots.ts";
import type { VolumeMount, VolumeMounts } from "../volumes/mounts.ts";
import { PauseClaims } from "./claims.ts";
import type { Extension } from "./extension.ts";
import { withEnvironment, withResolvedNames } from "./identity.ts";
import { Journal } from "./journal.ts";
import { recordLoss } from "./loss.ts";
import { Quotas } from "./quotas.ts";
import { Residents } from "./residents.ts";
import { Starter, type StartOptions } from "./starter.ts";
import { sandboxMoved, sandboxNotFound, sandboxPaused } from "./states.ts";

export interface Birth extends StartOptions {
  readonly content: Content;
  readonly settings: Settings;
  readonly timeoutMs: number;
  readonly volumeMounts?: readonly VolumeMount[];
  /** Gives a pool's machine, if one is ready. */
  readonly takeWarm?: () => Machine | undefined;
}

interface Parts {
  readonly host: Host;
  readonly publisher: Publisher;
  readonly catalog: Catalog;
  readonly extension: Extension | undefined;
  readonly mounts: VolumeMounts;
}

/** What each change of state does. The caller holds the sandbox's turn, and has checked that the change is allowed. */
export class Transitions {
  readonly turns = new KeyedQueue();
  readonly journal: Journal;
  readonly quotas = new Quotas();
  readonly residents: Residents;
  readonly mounts: VolumeMounts;
  /** Of creates, forks' children among them, since the server's start. */
  readonly counts = { starting: 0, createSuccesses: 0, createFails: 0 };
  readonly #host: Host;
  readonly #publisher: Publisher;
  readonly #claims: PauseClaims;
  readonly #starter: Starter;

  constructor({ host, publisher, catalog, extension, mounts }: Parts) {
    this.mounts = mounts;
    this.journal = new Journal(host.store.logs, host.logger);
    this.#host = host;
    this.#publisher = publisher;
    this.#claims = new PauseClaims(host, catalog);
    this.#starter = new Starter(host, extension);
    this.residents = new Residents(host.store.database);
  }

  /** Takes over a machine that an earlier server left running. */
  adopt({ id, settings }: SandboxRecord, machine: Machine): void {
    this.#own(id, machine, this.quotas.count(settings.team, machine.content));
    this.mounts.adopted({ id, team: settings.team }, machine);
    this.journal.log(id, "A new server adopted the sandbox");
  }

  /** Takes over what else an earlier server left: the sandboxes that it had shelved, and its claims. */
  takeOver(): void {
    for (const id of this.residents.recordedAsShelved()) this.adoptShelved(id);
    this.#claims.releaseStale();
  }

  /** Counts a sandbox that the records say is shelved. */
  adoptShelved(id: string): void {
    const { sandboxes, snapshots } = this.#host.store;
    const [sandbox, [pause]] = [sandboxes.get(id), snapshots.pausesOf(id)];
    if (sandbox && pause) this.residents.add(id, { share: this.quotas.count(sandbox.settings.team, pause.content) });
    this.residents.noteShelved(id);
    if (sandbox) this.quotas.onChange(sandbox.settings.team);
  }

  /** The caller keeps the content's blobs meanwhile. */
  async create(birth: Birth): Promise<SandboxRecord> {
    this.counts.starting++;
    try {
      // Nobody else knows the sandbox yet. The turn is for a shutdown to wait on.
      const record = await this.turns.run(newId(), () => this.#create(birth));
      this.counts.createSuccesses++;
      return record;
    } catch (error) {
      this.counts.createFails++;
      throw error;
    } finally {
      this.counts.starting--;
    }
  }

  async #create(birth: Birth): Promise<SandboxRecord> {
    const { content, settings, timeoutMs, timed } = birth;
    await using undo = new AsyncDisposableStack();
    const share = undo.use(await timed("quota", () => this.#admit(settings, content)));
    const warm = birth.takeWarm?.();
    // A warm VM may have died unnoticed. If the snapshot is to blame, a new one will say so.
    const woken = warm && (await timed("wake", () => this.#starter.wake(warm, settings))) ? warm : undefined;
    const id = woken?.id ?? newId();
    const machine = undo.use(woken ?? (await this.#starter.start(id, settings, content, birth)));
    undo.defer(() => this.#starter.announceStop(id, machine.id));
    await this.mounts.created({ id, team: settings.team }, machine, birth.volumeMounts);
    this.#host.background.signal.throwIfAborted();
    const now = Date.now();
    const standing = { state: "running", machineId: machine.id } as const;
    const record = { id, startedAt: now, endsAt: now + timeoutMs, settings, standing };
    using intent = await timed("record", () => this.#host.store.ownership.intend(id, record, { isNew: true }));
    if (!intent) throw new RuntimeError("CONFLICT", `The cluster has a sandbox ${id} already. Try again.`);
    this.#host.store.sandboxes.insert(record);
    undo.move();
    this.#own(id, machine, share);
    this.journal.log(id, "Sandbox created", { fields: { template: settings.templateName ?? settings.templateId } });
    return record;
  }

  /** A sandbox that is `shelved` keeps its deadline and its share, and its next use resumes it. */
  pause(sandbox: SandboxRecord, { memory = true, shelved = false }): Promise<void> {
    return this.#host.operations.time("pause", sandbox.id, (timed) => this.#pause(sandbox, memory, shelved, timed));
  }

  async #pause(sandbox: SandboxRecord, memory: boolean, shelved: boolean, timed: StageTimer): Promise<void> {
    const { snapshots, sandboxes } = this.#host.store;
    const id = newId();
    await this.capture(sandbox, { memory, wholeDisk: !memory, last: true, timed }, (content) => {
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
      const endsAt = shelved ? sandbox.endsAt : createdAt;
      const settings = withResolvedNames(sandbox.settings, this.residents.machineOf(sandbox.id).footprint.link);
      sandboxes.update({ ...sandbox, settings, endsAt, standing: { state: "paused", snapshotId: id } });
      this.residents.recordShelved(sandbox.id, shelved);
    });
    if (shelved) {
      this.residents.noteShelved(sandbox.id);
      this.journal.log(sandbox.id, "Sandbox paused until its next use, as the node is short of memory", {
        level: "warn",
      });
    } else {
      this.residents.remove(sandbox.id);
      this.journal.log(sandbox.id, "Sandbox paused");
    }
    void this.#host.store.ownership.announce(sandbox.id);
    // The kernel takes as long to free a VM as the capture took. The caller need not wait, but the next operation does.
    const freeing = this.#destroyMachine(sandbox.id, sandboxPaused(sandbox.id));
    this.#host.background.run("free a paused sandbox's VM", () => freeing.then(() => this.#publisher.enqueue(id)));
    this.turns.run(sandbox.id, () => freeing).catch(() => {});
    if (shelved) await freeing;
  }

  /**
   * Makes a paused sandbox's pause anew, from the same layers, so that no server goes by its earlier settings. Gives
   * false, and forgets the sandbox, if another server has resumed it.
   */
  renewPause(sandbox: SandboxRecord, settings: Settings): Promise<boolean> {
    const { database, snapshots, sandboxes } = this.#host.store;
    return this.#withPause(sandbox, { ...sandbox, standing: { state: "paused", snapshotId: "" } }, async (earlier) => {
      const pause = { ...earlier, id: newId(), createdAt: Date.now(), durability: "captured", offered: false } as const;
      const endsAt = this.residents.isShelved(sandbox.id) ? sandbox.endsAt : pause.createdAt;
      database.transaction(() => {
        snapshots.insert(pause);
        if (earlier.durability === "captured") snapshots.remove(earlier);
        else this.#withdraw(earlier);
        sandboxes.update({ ...sandbox, settings, endsAt, standing: { state: "paused", snapshotId: pause.id } });
      });
      this.#publisher.enqueue(pause.id);
    });
  }

  /** Makes a shelved sandbox an ordinary paused one, or forgets one that is gone. */
  unshelve(id: string): void {
    const { database, sandboxes } = this.#host.store;
    database.transaction(() => {
      const sandbox = sandboxes.get(id);
      if (sandbox?.standing.state === "paused") sandboxes.update({ ...sandbox, endsAt: Date.now() });
      this.residents.recordShelved(id, false);
    });
    this.residents.remove(id);
    void this.#host.store.ownership.announce(id);
  }

  /** Forgets a sandbox that is another node's now, and ends its VM. `dropPauses` is part of the same transaction. */
  async disown(id: string, dropPauses: (sandbox: SandboxRecord) => void): Promise<void> {
    const { database, sandboxes } = this.#host.store;
    const sandbox = sandboxes.get(id);
    if (!sandbox) return;
    database.transaction(() => {
      dropPauses(sandbox);
      sandboxes.delete(id);
      this.residents.recordShelved(id, false);
    });
    this.residents.remove(id);
    if (this.residents.find(id)) await this.#destroyMachine(id, sandboxMoved(id));
    this.journal.forget(id);
  }

  capture(sandbox: SandboxRecord, options: CaptureOptions, commit: (content: Content) => void): Promise<void> {
    const machine = this.residents.machineOf(sandbox.id);
    return machine.capture(options, (content) => commit(withEnvironment(content, sandbox.settings)));
  }

  /** Gives false, and forgets the sandbox, if another server has resumed it. */
  resume(sandbox: SandboxRecord, timeoutMs: number, memory: boolean): Promise<boolean> {
    return this.#host.operations.time("resume", sandbox.id, (timed) => this.#resume(sandbox, timeoutMs, memory, timed));
  }

  #resume(sandbox: SandboxRecord, timeoutMs: number, memory: boolean, timed: StageTimer): Promise<boolean> {
    const { database, snapshots, sandboxes } = this.#host.store;
    const { id, settings } = sandbox;
    const contentOf = ({ content }: SnapshotRecord): Content => (memory ? content : { ...content, memory: undefined });
    // Reading needs no claim, and can go on during the claim's round trips.
    const [latest] = snapshots.pausesOf(id);
    if (latest?.offered) this.#host.prefetcher.fetch(contentOf(latest));
    const shelved = this.residents.isShelved(id);
    const endsAtFrom = (now: number): number => Math.max(shelved ? sandbox.endsAt : 0, now + timeoutMs);
    const next = { ...sandbox, endsAt: endsAtFrom(Date.now()), standing: { state: "running", machineId: "" } } as const;
    return this.#withPause(sandbox, next, async (pause) => {
      await using undo = new AsyncDisposableStack();
      const share = shelved ? undefined : undo.use(await timed("quota", () => this.#admit(settings, pause.content)));
      const start = async (content: Content): Promise<Machine> => {
        const started = await this.#starter.start(id, settings, content, { urgent: shelved, timed });
        // Here, since its volumes may yet fail.
        undo.defer(() => this.#starter.announceStop(id, started.id));
        return started;
      };
      const machine = undo.use(await this.mounts.resume({ id, team: settings.team }, contentOf(pause), start));
      const endsAt = endsAtFrom(Date.now());
      database.transaction(() => {
        this.#withdraw(snapshots.get(pause.id) ?? pause);
        sandboxes.update({ ...sandbox, endsAt, standing: { state: "running", machineId: machine.id } });
        this.residents.recordShelved(id, false);
      });
      undo.move();
      this.#own(id, machine, share);
      this.journal.log(id, "Sandbox resumed");
    });
  }

  /** Gives false, and forgets the sandbox, if another server has resumed it. */
  async kill(sandbox: SandboxRecord): Promise<boolean> {
    const { database, snapshots, sandboxes, ownership } = this.#host.store;
    const { id } = sandbox;
    const erase = (): void => {
      database.transaction(() => {
        for (const pause of snapshots.pausesOf(id)) snapshots.remove(pause);
        sandboxes.delete(id);
        this.residents.recordShelved(id, false);
      });
      this.residents.remove(id);
      this.#host.logger.info({ sandboxId: id }, "Sandbox killed");
    };
    using _journal = { [Symbol.dispose]: () => sandboxes.get(id) ?? this.journal.forget(id) };
    if (sandbox.standing.state === "paused") {
      return await this.#withPause(sandbox, undefined, async ({ content }) => {
        erase();
        await this.mounts.ended(id, content);
      });
    }
    const machine = this.residents.machineOf(id);
    await this.mounts.beforeKill(machine);
    erase();
    await Promise.all([this.#destroyMachine(id, sandboxNotFound(id, "It was killed.")), ownership.announce(id)]);
    await this.mounts.ended(id, machine.content, { ranHere: true });
    return true;
  }

  /** Lets go of every VM. They run on. */
  releaseAll(reason: RuntimeError): void {
    for (const [id] of this.residents.entries()) this.residents.takeMachine(id).release(reason);
  }

  #admit({ team }: Settings, content: Content): Promise<Disposable> {
    const { coordinator } = this.#host.store.ownership;
    return coordinator.admit(team, (elsewhere) => this.quotas.take(team, content, elsewhere));
  }

  async #withPause(
    sandbox: SandboxRecord,
    next: SandboxRecord | undefined,
    work: (pause: SnapshotRecord) => Promise<void>,
  ): Promise<boolean> {
    const done = await this.#claims.withPause(sandbox, next, work);
    if (!done && this.residents.isShelved(sandbox.id)) this.unshelve(sandbox.id);
    return done;
  }

  /** In a cluster the pause stays published, as what remains if the node dies. */
  #withdraw(pause: SnapshotRecord): void {
    if (!this.#host.store.ownership.enabled) this.#host.store.snapshots.withdraw(pause);
  }

  /** Makes `machine` the running sandbox's, and watches it. */
  #own(id: string, machine: Machine, share: Disposable | undefined): void {
    this.residents.add(id, { machine, share });
    const [output, listener] = [machine.vm.console(), this.journal.consoleOf(id)];
    // What it said as it booted.
    listener(output.tail());
    output.listen(listener);
    machine.onDeath((cause) =>
      this.#host.background.retry(`record the loss of sandbox ${id}`, () =>
        this.turns.run(id, () => this.#lose(id, machine, cause)),
      ),
    );
  }

  async #destroyMachine(id: string, reason: RuntimeError): Promise<void> {
    const machine = this.residents.takeMachine(id);
    await Promise.all([machine.destroy(reason), this.#starter.announceStop(id, machine.id)]);
  }

  async #lose(id: string, machine: Machine, cause: RuntimeError): Promise<void> {
    const sandbox = this.#host.store.sandboxes.get(id);
    if (!sandbox || this.residents.find(id) !== machine) return;
    const reason = recordLoss(this.#host.store, this.#publisher, sandbox, cause.message);
    this.#host.logger.error({ sandboxId: id }, `Sandbox ${id} is lost. ${reason}`);
    this.residents.remove(id);
    await this.#destroyMachine(id, sandboxNotFound(id, reason));
  }
}
