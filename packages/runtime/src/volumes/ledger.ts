import { isDeepStrictEqual } from "node:util";
import { KeyedQueue } from "../async/keyed-queue.ts";
import { allOrFirstFailure } from "../async/settle.ts";
import type { Host } from "../machine/host.ts";
import { keys } from "../repository/documents.ts";
import { type VolumeDocument, VolumeDocuments, type VolumeVersion, versionKey } from "../repository/volumes.ts";
import type { Lease } from "../store/blobs.ts";
import type { Checkout } from "../store/checkouts.ts";
import { VolumeBusy, volumeHeld, volumeNotFound } from "./errors.ts";
import { Tenancies, type Tenancy, type VolumeDrive } from "./tenancies.ts";

const BUSY_MS = 30_000;
const BUSY_POLL_MS = { min: 20, max: 500 };
const ONE_WRITER = "A volume has one writer or many readers. Unmount it there, or kill that sandbox.";

/** A volume as it is now, here. */
export interface OpenVolume {
  readonly document: VolumeDocument;
  readonly layers: readonly string[];
}

export type Holder = VolumeDocument["holders"][number];
type Edited = VolumeDocument | undefined;

/** Who has each volume, in the repository and in this server's records. Unless it says so, a call needs the volume's turn. */
export class Ledger {
  readonly documents: VolumeDocuments;
  readonly tenancies: Tenancies;
  readonly turns = new KeyedQueue();
  /** Fails if this server is fenced. It runs between reading a document and writing one that gives it any right. */
  guard: () => Promise<void> | void = () => {};
  readonly #host: Host;
  readonly #server: string;

  constructor(host: Host) {
    this.#host = host;
    this.#server = host.store.repository.serverId;
    this.documents = new VolumeDocuments(host.store.repository);
    this.tenancies = new Tenancies(host.store);
  }

  /** Runs `work` in the turns of these volumes, and again for a while if it finds one busy. */
  async whenFree<T>(ids: readonly string[], work: (isLastTry: boolean) => Promise<T>): Promise<T> {
    const deadline = Date.now() + BUSY_MS;
    // Always in one order, so that two callers cannot wait for each other.
    const inTurns = ([id, ...rest]: readonly string[], isLast: boolean): Promise<T> =>
      id === undefined ? work(isLast) : this.turns.run(id, () => inTurns(rest, isLast));
    for (let delayMs = BUSY_POLL_MS.min; ; delayMs = Math.min(2 * delayMs, BUSY_POLL_MS.max)) {
      const isLastTry = Date.now() > deadline;
      try {
        return await inTurns([...new Set(ids)].sort(), isLastTry);
      } catch (error) {
        if (!(error instanceof VolumeBusy) || isLastTry) throw error;
      }
      await this.#host.background.sleep(delayMs);
    }
  }

  /** Gives what there is to read. It waits for another server that is about to publish, unless `stale` will do. */
  async read(id: string, lease: Lease, stale: boolean): Promise<OpenVolume> {
    for (;;) {
      const version = await this.documents.byId(id);
      const { document } = version;
      if (!document) throw volumeNotFound(id);
      if (!stale && document.holders.every(({ readOnly }) => readOnly)) this.#checkNotElsewhere(document);
      const layers = await this.#layersOf(version, document, lease);
      if (layers) return { document, layers };
    }
  }

  async isOpenHere(id: string): Promise<boolean> {
    return (await this.documents.byId(id)).document?.openOn === this.#server;
  }

  /** Takes a volume for a sandbox, or with no tenancy for writing through the content API. A writer gets a checkout. */
  async take(id: string, lease: Lease, tenancy?: Tenancy & { readonly readOnly: boolean }): Promise<OpenVolume> {
    const { checkouts, database } = this.#host.store;
    const readOnly = tenancy?.readOnly === true;
    await this.releaseEnded(id);
    for (;;) {
      const version = await this.documents.byId(id);
      if (!version.document) throw volumeNotFound(id);
      await this.guard();
      const { name, sizeMiB, openOn } = version.document;
      const others = version.document.holders.filter(({ sandboxId }) => sandboxId !== tenancy?.sandboxId);
      const isElsewhere = openOn !== undefined && openOn !== this.#server;
      const rivals = others.filter((other) =>
        tenancy ? !(readOnly && other.readOnly) : isElsewhere && !other.readOnly,
      );
      if (rivals.length > 0) {
        throw volumeHeld(name, rivals, tenancy ? ONE_WRITER : "Send this to the server that runs that sandbox.");
      }
      this.#checkNotElsewhere(version.document);
      this.#checkNoDrive(version.document);
      const layers = await this.#layersOf(version, version.document, lease);
      if (!layers) continue;
      const generation = version.document.generation + (readOnly ? 0 : 1);
      const holders = tenancy ? [...others, { sandboxId: tenancy.sandboxId, server: this.#server, readOnly }] : others;
      const document = { ...version.document, generation, holders, openOn: readOnly ? openOn : this.#server };
      database.transaction(() => {
        if (tenancy) this.tenancies.add(tenancy);
        if (!readOnly) checkouts.save({ volumeId: id, generation, sizeMiB, layers, sealing: [] });
      });
      await database.sync();
      if (await this.documents.replace(version, document)) return { document, layers };
    }
  }

  /** Says what became of a paused sandbox's volume. One that is `kept` for writing has a checkout again. */
  async retake({ volume, layers, sizeMiB }: VolumeDrive): Promise<"kept" | "changed" | "lost"> {
    const { checkouts, database } = this.#host.store;
    const { id, holder: sandboxId, generation } = volume;
    for (;;) {
      const version = await this.documents.byId(id);
      const { document } = version;
      const holder = document?.holders.find((candidate) => candidate.sandboxId === sandboxId);
      if (!document || !holder) return "lost";
      await this.guard();
      if (!holder.readOnly && document.generation !== generation) return "changed";
      if (!holder.readOnly) this.#checkNoDrive(document);
      database.transaction(() => {
        this.tenancies.add({ volumeId: id, sandboxId, machineId: "" });
        // The pause holds all that its server has yet to publish, so that server need not be waited for.
        if (!holder.readOnly) checkouts.save({ volumeId: id, generation, sizeMiB, layers, sealing: [] });
      });
      await database.sync();
      const holders = document.holders.map((other) => (other === holder ? { ...holder, server: this.#server } : other));
      const openOn = holder.readOnly ? document.openOn : this.#server;
      if (await this.#replace(version, { ...document, holders, openOn })) return "kept";
    }
  }

  /** From here on, the checkout follows what the guest writes to the drive. */
  async lend(volumeId: string, machineId: string, bay: number, layers: readonly string[]): Promise<void> {
    this.#host.store.checkouts.update(volumeId, () => ({ layers, drive: { machineId, bay } }));
    await this.#host.store.database.sync();
  }

  /** Takes this server's ended sandboxes off the volume. One that has moved to another server stays on it. */
  async releaseEnded(id: string): Promise<void> {
    const ended: Tenancy[] = [];
    for (const tenancy of this.tenancies.ofVolume(id)) {
      if (this.tenancies.isOver(tenancy) && !(await this.#isPausedElsewhere(tenancy.sandboxId))) ended.push(tenancy);
    }
    if (ended.length === 0) return;
    const sandboxes = new Set(ended.map(({ sandboxId }) => sandboxId));
    await this.release(id, ({ sandboxId, server }) => server === this.#server && sandboxes.has(sandboxId));
    for (const tenancy of ended) this.tenancies.delete(tenancy);
  }

  async release(id: string, goes: (holder: Holder) => boolean): Promise<void> {
    await this.change(id, (document) => ({ ...document, holders: document.holders.filter((holder) => !goes(holder)) }));
  }

  /** Applies `edit` to the latest document, unless the volume is gone. `undefined` deletes it. */
  async change(id: string, edit: (document: VolumeDocument) => Promise<Edited> | Edited): Promise<void> {
    for (;;) {
      const version = await this.documents.byId(id);
      // A repository that is not mounted must not pass for one in which the volume was deleted.
      if (!version.document) return this.#host.store.repository.checkIdentity();
      if (await this.#replace(version, await edit(version.document))) return;
    }
  }

  /**
   * Puts a checkout's layers in the repository, and closes it if no drive has it. Gives false if the volume is no longer
   * this server's. It takes the turn itself, after the upload. Only one may run for a volume.
   */
  async publish(id: string): Promise<boolean> {
    const { store, compactor, background } = this.#host;
    const { blobs, checkouts, transfers } = store;
    await compactor.compactChains(() => [{ kind: "disk", layers: checkouts.get(id)?.layers ?? [] }]);
    const uploaded = checkouts.get(id);
    if (!uploaded) return true;
    using _lease = blobs.lease(uploaded.layers);
    await allOrFirstFailure(uploaded.layers.map((layer) => transfers.publish(layer, background.signal)));
    return await this.turns.run(id, () => this.#record(uploaded));
  }

  async #record(uploaded: Checkout): Promise<boolean> {
    const { blobs, checkouts } = this.#host.store;
    const current = checkouts.get(uploaded.volumeId);
    if (current?.generation !== uploaded.generation) return true;
    const isDone = !current.drive && isDeepStrictEqual(current.layers, uploaded.layers);
    const layers = uploaded.layers.map((layer) => blobs.published(layer));
    let isOurs = false;
    await this.change(uploaded.volumeId, async (document) => {
      isOurs = document.openOn === this.#server;
      if (isOurs) await this.guard();
      return isOurs ? { ...document, layers, openOn: isDone ? undefined : this.#server } : document;
    });
    if (isOurs ? isDone : !current.drive) checkouts.delete(uploaded.volumeId);
    return isOurs;
  }

  async #replace(version: VolumeVersion, document: VolumeDocument | undefined): Promise<boolean> {
    return JSON.stringify(document) === JSON.stringify(version.document) || this.documents.replace(version, document);
  }

  /** Gives `undefined` if the version has been replaced, since its layers may be gone. */
  async #layersOf(version: VolumeVersion, document: VolumeDocument, lease: Lease): Promise<string[] | undefined> {
    const { blobs, checkouts, database, transfers } = this.#host.store;
    const own = document.openOn === this.#server ? checkouts.get(document.id) : undefined;
    const layers = database.transaction(() => {
      const ids = own ? [...own.layers] : document.layers.map((layer) => blobs.import(layer, "disk"));
      blobs.pin(lease.id, ids);
      return ids;
    });
    return (await transfers.hold(layers, versionKey(version), this.#host.background.signal)) ? layers : undefined;
  }

  /** A node can take a paused sandbox over without resuming it, and only a resume changes its holder's server. */
  async #isPausedElsewhere(sandboxId: string): Promise<boolean> {
    const { sandboxes, repository, removals, shared } = this.#host.store;
    if (!shared || sandboxes.get(sandboxId)) return false;
    return (await repository.objects.list(keys.pausedFolder(sandboxId))).some(({ key }) => !removals.has(key));
  }

  #checkNotElsewhere({ name, openOn = this.#server }: VolumeDocument): void {
    if (openOn === this.#server) return;
    const mend = `If that server is gone for good, run 'varve volume release ${name}'`;
    throw new VolumeBusy(name, `the server ${openOn} has yet to publish what it wrote. ${mend}`);
  }

  #checkNoDrive({ id, name }: VolumeDocument): void {
    if (this.#host.store.checkouts.get(id)?.drive) throw new VolumeBusy(name, "its last writer is being detached");
  }
}
