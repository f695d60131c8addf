import { rm } from "node:fs/promises";
import { codeOf, messageOf } from "@varve/native/portable";
import type { Attachment } from "@varve/ublk";
import { allOrFirstFailure, within } from "../async/settle.ts";
import type { Content, Drive, Mount } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import type { Channel } from "../guest/channel.ts";
import { GuestError } from "../guest/errors.ts";
import type { Guest } from "../guest/index.ts";
import { controlDrives, freeBay, mountDrive, openBay, unmount } from "../guest/mounts.ts";
import { type Merge, withMergeInDrive } from "../snapshots/chains.ts";
import { MachineDisk } from "./disk.ts";
import { byDepth, checkRoomFor, mountInUse, type NewDrive, tooManyDrives, USER_BAYS } from "./drives.ts";
import type { Footprint } from "./footprint.ts";
import type { Host } from "./host.ts";
import { driveUpper, salvage } from "./salvage.ts";

/** Enough to write a large cache back, and what a guest that does not answer can cost. */
const GUEST_MS = 60_000;

function attachToBay({ store }: Host, footprint: Footprint, rack: string, drive: Drive): Promise<Attachment> {
  const upper = drive.readOnly ? undefined : driveUpper(store, footprint.id, drive.bay);
  const bay = { rack, number: drive.bay };
  return footprint.attach(drive.layers, { kind: "drive", bay, upper, size: drive.sizeMiB * 2 ** 20 });
}

/** Gives the rack of a machine that is being launched, with the content's drives in it. */
export async function attachRack(host: Host, footprint: Footprint, { drives = [] }: Content): Promise<Attachment> {
  // Firecracker reads a block device through the page cache, which would go on showing a bay's last drive.
  const frontEnd = host.vmm.identity.name === "firecracker" ? "fuse" : undefined;
  const rack = await footprint.attach([], { kind: "rack", frontEnd });
  await allOrFirstFailure(drives.map((drive) => attachToBay(host, footprint, rack.id, drive)));
  return rack;
}

interface RackOwner {
  drives(): readonly Drive[];
  /** Before a change. It changes nothing if it fails. */
  save(drives: Drive[]): void;
  /** After a change. It never fails. */
  note(drives: Drive[]): void;
  guest(): Promise<Guest>;
}

/** A machine's drives, in the block daemon, the records and the guest. Changes are made in the machine's turn. */
export class Rack {
  readonly #host: Host;
  readonly #footprint: Footprint;
  readonly #owner: RackOwner;
  readonly #disks = new Map<number, MachineDisk>();

  constructor(host: Host, footprint: Footprint, owner: RackOwner) {
    this.#host = host;
    this.#footprint = footprint;
    this.#owner = owner;
    for (const attachment of footprint.attachments) {
      if (attachment.bay) this.#disks.set(attachment.bay.number, new MachineDisk(host, footprint, attachment));
    }
  }

  get doubtful(): string[] {
    return [...this.#disks.values()].flatMap((disk) => disk.doubtful);
  }

  /** Mounts every drive in a guest that has just booted. */
  async mountAll(): Promise<void> {
    const drives = this.#owner.drives();
    const mounts = drives.flatMap((drive) => drive.mounts.map((mount) => ({ ...mount, drive }))).sort(byDepth);
    for (const drive of drives) await this.#ask((channel) => openBay(channel, drive));
    for (const { drive, ...mount } of mounts) await this.#mountInGuest(drive, mount);
    await this.#control(
      this.#writable().filter((drive) => !drive.volume),
      "grow",
    );
  }

  /** Catches the records up with the block daemon, and finishes a detach that was cut off. */
  async recover(): Promise<void> {
    // All before any change of the record, which unpins the layers that no disk has claimed yet.
    const drives = this.#owner
      .drives()
      .map(({ bay, layers }) => ({ bay, layers, actual: this.#disks.get(bay)?.initialLayers(layers) }));
    for (const { bay, layers, actual } of drives) {
      if (!actual) await this.#remove(bay);
      else if (actual.join() !== layers.join()) this.#update(bay, { layers: actual });
    }
  }

  /** Thaws what an earlier server froze, and detaches the volumes that it had not mounted yet, or had just unmounted. */
  async recoverGuest(): Promise<void> {
    for (const drive of this.#writable()) await this.#control([drive], "thaw").catch(() => {});
    const isUnused = ({ bay }: Drive): Promise<boolean> => this.#ask((channel) => freeBay(channel, bay));
    for (const drive of this.#owner.drives())
      if (drive.volume && (await isUnused(drive))) await this.#remove(drive.bay);
  }

  /** `prepare` runs once the bay is chosen, and before the guest can write. */
  async attach(added: NewDrive, prepare?: (bay: number) => Promise<void>): Promise<Drive> {
    const rack = this.#footprint.attachments.find(({ kind }) => kind === "rack");
    if (!rack) throw new RuntimeError("VM_FAILED", "Its second disk was detached. Pause and resume the sandbox.");
    const bay = await this.#freeBay();
    const drive = { ...added, bay, mounts: [] };
    await using undo = new AsyncDisposableStack();
    // What is left there belongs to an earlier drive.
    await rm(driveUpper(this.#host.store, this.#footprint.id, bay), { recursive: true, force: true });
    this.#owner.save([...this.#owner.drives(), drive]);
    undo.defer(() => this.detach(bay));
    const attachment = await attachToBay(this.#host, this.#footprint, rack.id, drive);
    this.#disks.set(bay, new MachineDisk(this.#host, this.#footprint, attachment));
    await prepare?.(bay);
    await this.#ask((channel) => openBay(channel, drive));
    for (const mount of added.mounts) await this.mount(bay, mount);
    undo.move();
    return this.#drive(bay);
  }

  async mount(bay: number, mount: Mount): Promise<void> {
    const drive = this.#drive(bay);
    checkRoomFor(
      mount.path,
      this.#owner.drives().flatMap(({ mounts }) => mounts),
    );
    using undo = new DisposableStack();
    this.#owner.save(this.#changed(bay, { mounts: [...drive.mounts, mount] }));
    undo.defer(() => this.#update(bay, { mounts: drive.mounts }));
    await this.#mountInGuest(drive, mount);
    undo.move();
  }

  /** A drive goes with its last mount. Without `force`, a mount that is in use stays. */
  async unmount(bay: number, path: string, force: boolean): Promise<void> {
    const mounts = this.#drive(bay).mounts.filter((mount) => mount.path !== path);
    if (mounts.length === 0 && force) return this.detach(bay);
    await this.#ask((channel) => unmount(channel, path, { lazy: force })).catch((cause) => {
      throw codeOf(cause) === "EBUSY" ? mountInUse(path, cause) : cause;
    });
    this.#update(bay, { mounts });
    if (mounts.length === 0) await this.detach(bay);
  }

  /** Takes a drive away whatever the guest does. What it had written is kept, and what still uses it gets I/O errors. */
  async detach(bay: number): Promise<void> {
    const drive = this.#drive(bay);
    const ignore = (): void => {};
    await this.#ask(async (channel) => {
      for (const { path } of drive.mounts.toSorted(byDepth).reverse()) await unmount(channel, path, { lazy: true });
      if (await freeBay(channel, bay)) return;
      for (const action of ["sync", "shut down"] as const) await controlDrives(channel, [drive], action).catch(ignore);
    }).catch(ignore);
    await this.#remove(bay);
  }

  /**
   * Has the guest write back what it has cached for volumes. With `freeze` it also holds later writes, for good. A guest
   * that cannot do that must still be paused or killed, so this never fails.
   */
  async writeVolumesBack({ freeze = false } = {}): Promise<void> {
    const volumes = this.#writable().filter(({ bay }) => this.#volumeIn(bay));
    const writeBack = (drive: Drive): Promise<void> =>
      this.#control([drive], freeze ? "freeze" : "sync").catch((error) =>
        this.#host.logger.warn(`The volume ${drive.name} may lack a guest's unsynced writes: ${messageOf(error)}`),
      );
    await Promise.all(volumes.map(writeBack));
  }

  /** Makes every drive whole on the disk, until the result is disposed of. */
  async freeze(): Promise<AsyncDisposable> {
    const drives = this.#writable();
    await using undo = new AsyncDisposableStack();
    undo.defer(() => this.#control(drives, "thaw"));
    await this.#control(drives, "freeze");
    return undo.move();
  }

  /** A volume outlives its machine, so its flushes are always real. */
  async deferFlushes(on: boolean): Promise<void> {
    const drives = this.#writable().filter(({ bay }) => !this.#volumeIn(bay));
    await allOrFirstFailure(drives.map(({ bay }) => this.#disks.get(bay)?.deferFlushes(on)));
  }

  async sealAll(): Promise<void> {
    await allOrFirstFailure(this.#writable().map(({ bay }) => this.seal(bay)));
  }

  async seal(bay: number): Promise<void> {
    const layers = await this.#disks.get(bay)?.seal(this.#drive(bay).layers, this.#volumeIn(bay));
    if (layers) this.#update(bay, { layers });
  }

  async applyMerge(merge: Merge): Promise<void> {
    for (const drive of this.#owner.drives()) {
      const shorter = withMergeInDrive(drive, merge);
      if (!shorter) continue;
      await this.#disks.get(drive.bay)?.replace(merge);
      this.#update(drive.bay, { layers: shorter.layers });
    }
  }

  async #freeBay(): Promise<number> {
    for (const bay of USER_BAYS) {
      if (this.#owner.drives().some((drive) => drive.bay === bay) || this.#volumeIn(bay)) continue;
      if (await this.#ask((channel) => freeBay(channel, bay))) return bay;
    }
    throw tooManyDrives();
  }

  async #remove(bay: number): Promise<void> {
    const { background, daemon, store } = this.#host;
    const { attachments, id } = this.#footprint;
    const attachment = attachments.find((candidate) => candidate.bay?.number === bay);
    if (attachment) {
      await daemon.detach(attachment.id);
      attachments.splice(attachments.indexOf(attachment), 1);
    }
    this.#disks.delete(bay);
    const checkout = store.checkouts.inBay(id, bay);
    // The drive is gone whatever comes of this, as on a full disk. Its checkout keeps the bay until the writes are safe.
    this.#owner.note(this.#owner.drives().filter((drive) => drive.bay !== bay));
    try {
      if (checkout) await salvage(store, checkout);
    } catch {
      if (checkout) background.retry(`take back volume ${checkout.volumeId}`, () => salvage(store, checkout));
      return;
    }
    await rm(driveUpper(store, id, bay), { recursive: true, force: true });
  }

  #mountInGuest(drive: Drive, mount: Mount): Promise<void> {
    return this.#ask((channel) => mountDrive(channel, drive, mount)).catch((cause) => {
      if (!(cause instanceof GuestError) || cause.code.startsWith("GUEST_")) throw cause;
      const message = `Cannot mount ${drive.name} at ${mount.path}. ${messageOf(cause)}.`;
      throw new RuntimeError("BAD_REQUEST", message, { cause });
    });
  }

  async #control(drives: readonly Drive[], action: Parameters<typeof controlDrives>[2]): Promise<void> {
    if (drives.length > 0) await this.#ask((channel) => controlDrives(channel, drives, action));
  }

  #ask<T>(request: (channel: Channel) => Promise<T>): Promise<T> {
    const answer = this.#owner.guest().then((guest) => request(guest.channel));
    const message = `The guest did not finish with its drives within ${GUEST_MS / 1000} s.`;
    return within(GUEST_MS, answer, () => new RuntimeError("VM_FAILED", message));
  }

  #volumeIn(bay: number): string | undefined {
    return this.#host.store.checkouts.inBay(this.#footprint.id, bay)?.volumeId;
  }

  #writable(): Drive[] {
    return this.#owner.drives().filter((drive) => !drive.readOnly);
  }

  #drive(bay: number): Drive {
    const drive = this.#owner.drives().find((candidate) => candidate.bay === bay);
    if (!drive) throw new RuntimeError("NOT_FOUND", "The drive was detached.");
    return drive;
  }

  #update(bay: number, change: Partial<Drive>): void {
    this.#owner.note(this.#changed(bay, change));
  }

  #changed(bay: number, change: Partial<Drive>): Drive[] {
    return this.#owner.drives().map((drive) => (drive.bay === bay ? { ...drive, ...change } : drive));
  }
}
