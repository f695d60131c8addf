import { setTimeout } from "node:timers/promises";
import type { Attachment } from "@varve/ublk";
import pLimit from "p-limit";
import { allOrFirstFailure } from "../async/settle.ts";
import type { Content, WorkspaceMount } from "../content.ts";
import { damagedLayer, diskIsFull, RuntimeError } from "../errors.ts";
import type { Guest } from "../guest/index.ts";
import { type StageTimer, untimed } from "../metrics/operations.ts";
import { isAtLimit, type Merge, withMerge } from "../snapshots/chains.ts";
import type { MergeTaker } from "../snapshots/compactor.ts";
import type { MachineRecord } from "../store/machine-records.ts";
import type { Range } from "../vmm/page-map.ts";
import type { Vm } from "../vmm/vmm.ts";
import { AgentLink, type Identity } from "./agent-link.ts";
import { explainCaptureFailure, freezeDisk, saveMemory } from "./capture.ts";
import { MachineDisk } from "./disk.ts";
import type { Footprint } from "./footprint.ts";
import type { Host } from "./host.ts";
import { Rack } from "./rack.ts";
import { saveTrace } from "./traces.ts";

const DISK_FULL_RETRY_MS = 1000;
const DISK_FULL_WARNING_MS = 60_000;
/** A failure of the channel comes a moment before the process that caused it has ended. */
const EXIT_NOTICE_MS = 1000;

export interface CaptureOptions {
  readonly memory: boolean;
  /** Has the guest write its cache back first, so that the disk is whole without the memory. */
  readonly wholeDisk: boolean;
  /** Leaves the guest halted after a success, for a machine that is about to be destroyed. */
  readonly last?: boolean;
  readonly timed?: StageTimer;
}

/** A VM on its stacks. It knows nothing of sandboxes. */
export class Machine implements MergeTaker, AsyncDisposable {
  readonly footprint: Footprint;
  readonly vm: Vm;
  readonly #host: Host;
  readonly #disk: MachineDisk;
  readonly #rack: Rack;
  /** Captures, merges, changes of drives and destruction take turns. */
  readonly #turn = pLimit(1);
  #record: MachineRecord;
  #link: AgentLink | undefined;
  #ended: RuntimeError | undefined;
  /** Whether it was stopped on purpose. Whoever did that lets it run again. */
  #halted = false;

  constructor(host: Host, footprint: Footprint, vm: Vm, disk: Attachment, record: MachineRecord) {
    this.#host = host;
    this.footprint = footprint;
    this.vm = vm;
    this.#disk = new MachineDisk(host, footprint, disk);
    this.#record = record;
    this.#rack = new Rack(host, footprint, {
      drives: () => this.content.drives ?? [],
      save: (drives) => this.#save({ ...this.content, drives }),
      note: (drives) => this.#note({ ...this.content, drives }),
      guest: () => this.guest(),
    });
    host.compactor.machines.add(this);
    let warnedAt = 0;
    let isWaiting = false;
    vm.onDiskFull((retry) => {
      // Each write under way reports it. A retry for each would multiply with every round.
      if (isWaiting) return;
      isWaiting = true;
      host.background.run("resume a VM after a full disk", async () => {
        if (Date.now() - warnedAt > DISK_FULL_WARNING_MS) {
          warnedAt = Date.now();
          host.logger.warn(`A VM waits for space. ${diskIsFull(host.store.directory.root, undefined).message}`);
        }
        await host.background.sleep(DISK_FULL_RETRY_MS);
        isWaiting = false;
        // Not in its turn, whose holder may be waiting for this very guest.
        if (!this.#ended && !this.#halted) await retry();
      });
    });
  }

  get id(): string {
    return this.#record.id;
  }

  get content(): Content {
    return this.#record.content;
  }

  /** Calls `listener` with the reason if the VM ends by itself. */
  onDeath(listener: (reason: RuntimeError) => void): void {
    void this.vm.exited.then(async () => {
      if (!this.#ended) listener(await this.#causeOfDeath());
    });
  }

  /** Gives a launched machine its identity, and resolves at the agent's first answer. */
  async start(identity: Identity): Promise<Guest> {
    this.#link = new AgentLink(this.vm, identity);
    try {
      const guest = await this.#link.guest();
      if (!this.content.memory) {
        await this.#rack.mountAll();
        await guest.afterBoot();
      }
      return guest;
    } catch (error) {
      const died = await Promise.race([
        this.vm.exited.then(() => true),
        setTimeout(EXIT_NOTICE_MS, false, { ref: false }),
      ]);
      throw died ? await this.#causeOfDeath() : error;
    }
  }

  /** Halts a started machine until `wake`. */
  park(): Promise<void> {
    this.#halted = true;
    return this.vm.stop();
  }

  /** Lets a parked machine run, with the variables of the sandbox that it becomes, and resolves when it answers. */
  async wake(env: Record<string, string>): Promise<void> {
    this.#link?.setEnvironment(env);
    this.#halted = false;
    await Promise.all([this.vm.resume(), this.guest().then((guest) => guest.setClock())]);
  }

  /** Undoes whatever a capture had done when its server died. It does not wait for the guest. */
  async recover(identity: Identity): Promise<void> {
    this.#link = new AgentLink(this.vm, identity, { adopted: true });
    const disk = this.#disk.initialLayers(this.content.disk);
    await this.#rack.recover();
    if (disk.join() !== this.content.disk.join()) this.#note({ ...this.content, disk });
    await this.vm.resume();
    // Connecting sets its clock and thaws its disk.
    const reach = async (): Promise<void> => {
      await this.guest();
      await this.withRack((rack) => rack.recoverGuest());
    };
    this.#host.background.run("reach an adopted guest", () => this.#host.background.abandonable(reach()));
  }

  guest(): Promise<Guest> {
    if (!this.#link) throw new Error("The machine has not been started.");
    return this.#link.guest();
  }

  /**
   * Captures the machine, and calls `commit` in the transaction that records it. Whoever wants the content to last
   * refers to its blobs there. After a failure the guest runs on.
   */
  async capture(options: CaptureOptions, commit: (content: Content) => void): Promise<void> {
    const { compactor, background } = this.#host;
    const current = (): Content | undefined => (this.#ended ? undefined : this.content);
    try {
      if (isAtLimit(this.content)) await compactor.compact(current);
      await this.#turn(() => this.#capture(options, commit));
    } catch (error) {
      throw explainCaptureFailure(error, this.#host.store.directory.root);
    }
    if (!options.last) background.run("compact a machine's layers", () => compactor.compact(current));
  }

  /** Works on the drives of a running guest, between captures. */
  withRack<T>(work: (rack: Rack) => Promise<T>): Promise<T> {
    return this.#turn(() => (this.#ended ? Promise.reject(this.#ended) : work(this.#rack)));
  }

  /** Changes nothing if it fails. */
  saveWorkspaces(workspaces: WorkspaceMount[]): void {
    if (!this.#ended) this.#save({ ...this.content, workspaces });
  }

  /** For what has happened already. It never fails. */
  noteWorkspaces(workspaces: WorkspaceMount[]): void {
    if (!this.#ended) this.#note({ ...this.content, workspaces });
  }

  /** Since its launch. */
  touchedMemory(): Promise<Range[]> {
    return this.vm.touchedMemory();
  }

  /** Since its launch. It can be asked once. */
  diskReads(): Promise<Range[]> {
    return this.#disk.reads();
  }

  async applyMerge(merge: Merge): Promise<void> {
    // Another machine's merge must not wait for this one's capture.
    if (!withMerge(this.content, merge)) return;
    await this.#turn(async () => {
      const shorter = this.#ended ? undefined : withMerge(this.content, merge);
      if (!shorter) return;
      if (merge.kind !== "disk") return this.#save(shorter);
      if (shorter.disk === this.content.disk) return this.#rack.applyMerge(merge);
      await this.#disk.replace(merge);
      this.#note({ ...this.content, disk: shorter.disk });
    });
  }

  /** Ends the VM and frees all that it had. Its streams end with `reason`. */
  destroy(reason: RuntimeError): Promise<void> {
    this.#end(reason);
    return this.#turn(() => this.footprint[Symbol.asyncDispose]());
  }

  /** Lets go of the VM, which runs on for the next server. */
  release(reason: RuntimeError): void {
    this.#end(reason);
    this.vm.release();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.destroy(new RuntimeError("SANDBOX_NOT_FOUND", "The sandbox was not found: it has ended."));
  }

  #end(reason: RuntimeError): void {
    this.#ended = reason;
    this.#host.compactor.machines.delete(this);
    this.#link?.close(reason);
  }

  async #capture(options: CaptureOptions, commit: (content: Content) => void): Promise<void> {
    const { memory, wholeDisk, last, timed = untimed } = options;
    const { store } = this.#host;
    using lease = store.blobs.lease();
    await using undo = new AsyncDisposableStack();
    // Stopping or freezing flushes the disk, which would take as long as a sync of all that the guest has written.
    // The sealed layer is synced anyway before its snapshot counts as safe, and nothing else outlives a power loss.
    undo.defer(() => this.#deferFlushes(false));
    await this.#deferFlushes(true);
    // A paused sandbox's volumes are read from outside, where its memory is of no help.
    if (last && !wholeDisk) await this.#rack.writeVolumesBack();
    if (wholeDisk && !memory) undo.use(await this.#rack.freeze());
    const frozen = wholeDisk ? await timed("freeze", async () => freezeDisk(await this.guest())) : undefined;
    if (memory) {
      // Thawed first, so that what starts from the capture has nothing to undo.
      await frozen?.[Symbol.asyncDispose]();
      undo.defer(() => this.#runAgain());
      this.#halted = true;
      await timed("stop", () => this.vm.stop());
    } else undo.use(frozen);

    const sealing = timed("disk", () => this.#disk.seal(this.content.disk)).then((disk) =>
      this.#note({ ...this.content, disk }),
    );
    const saving = memory ? timed("memory", () => saveMemory(this.#host, this.vm, this.#record, lease.id)) : undefined;
    const [, saved] = await allOrFirstFailure([sealing, saving, this.#rack.sealAll()]);
    const trace = saveTrace(
      store.blobs,
      lease.id,
      saved ? { memory: saved.touched } : { boot: await this.#disk.reads() },
    );
    const traces = [...this.content.traces.slice(0, 1), trace];
    const captured = { ...this.content, memory: saved?.memory, traces };
    const next = { ...this.#record, content: saved ? captured : this.content };
    // By itself, so that the seals stay on record if the rest is rolled back.
    this.#catchUp();
    store.database.transaction(() => {
      store.machines.save(next);
      commit(captured);
    });
    this.#record = next;
    if (last) undo.move();
    // The capture stands even if the VM has died since, which is reported by itself.
    await undo.disposeAsync().catch(() => {});
    if (saved && !last) await this.vm.confirmSave().catch(() => {});
  }

  async #deferFlushes(on: boolean): Promise<void> {
    await allOrFirstFailure([this.#disk.deferFlushes(on), this.#rack.deferFlushes(on)]);
  }

  async #runAgain(): Promise<void> {
    this.#halted = false;
    await this.vm.resume();
    // Its clock stood still. Commands follow on the same channel, so none overtakes this.
    this.#link
      ?.guest()
      .then((guest) => guest.setClock())
      .catch(() => {});
  }

  /** For what is about to happen. It changes nothing if it fails. */
  #save(content: Content): void {
    const record = { ...this.#record, content };
    this.#host.store.machines.save(record, [...this.#disk.doubtful, ...this.#rack.doubtful]);
    this.#record = record;
  }

  /** For what has happened, which a full disk cannot take back. Until it is saved, a crash counts as one just before it. */
  #note(content: Content): void {
    const { store, background } = this.#host;
    this.#record = { ...this.#record, content };
    store.machines.keepUnsaved(this.#record);
    background.insist(`update the record of machine ${this.id}`, () => this.#catchUp());
  }

  #catchUp(): void {
    if (this.#host.store.machines.isUnsaved(this.id)) this.#save(this.content);
  }

  async #causeOfDeath(): Promise<RuntimeError> {
    const [lastWords, deviceError] = await Promise.all([this.vm.exited, this.footprint.deviceError()]);
    if (deviceError) return damagedLayer(deviceError);
    return new RuntimeError(
      "VM_FAILED",
      lastWords ? `The VM ended, saying: ${lastWords}` : "The VM was killed, or shut itself down.",
    );
  }
}
