import { blobsOf, type Content } from "../content.ts";
import { Batch } from "../guest/batch.ts";
import { makeDirectories, ROOT_OWNER } from "../guest/directories.ts";
import type { Guest } from "../guest/index.ts";
import { AT, MNT_DETACH, MOVE_MOUNT_F_EMPTY_PATH, O, OPEN_TREE_CLONE, SYS } from "../guest/linux.ts";
import { SYSTEM_DRIVE } from "../host/system-drive.ts";
import type { Host } from "../machine/host.ts";
import type { Machine } from "../machine/machine.ts";
import type { Lease } from "../store/blobs.ts";
import { answered, launchForBuild } from "./machines.ts";

const SIGKILL = 9;
/** More than a stack can have. */
const ALL_LAYERS = 256;

export interface WorkshopOptions {
  readonly needsGrowing?: boolean;
  /** Leaves the files as they are. */
  readonly onlyToRead?: boolean;
  readonly lease: Lease;
  readonly signal: AbortSignal;
}

/** What a step makes in /run belongs to the image, as it does with Docker. So the tmpfs goes, and the system drive stays. */
function uncoverRun(): Batch {
  const batch = new Batch();
  const { path } = SYSTEM_DRIVE;
  const drive = batch.call(SYS.open_tree, [AT.FDCWD, path, OPEN_TREE_CLONE | O.CLOEXEC], {
    opens: "for-batch",
    tolerate: "any",
  });
  batch.call(SYS.umount2, ["/run", MNT_DETACH], { subject: "/run" });
  makeDirectories(batch, path, ROOT_OWNER);
  batch.call(SYS.move_mount, [drive, "", AT.FDCWD, path, MOVE_MOUNT_F_EMPTY_PATH], { tolerate: "any" });
  return batch;
}

/** The machine in which a stage's steps run. Only its disk is kept. */
export class Workshop implements AsyncDisposable {
  readonly guest: Guest;
  readonly #host: Host;
  readonly #machine: Machine;
  readonly #lease: Lease;

  private constructor(host: Host, machine: Machine, guest: Guest, lease: Lease) {
    this.#host = host;
    this.#machine = machine;
    this.guest = guest;
    this.#lease = lease;
  }

  static async open(host: Host, content: Content, options: WorkshopOptions): Promise<Workshop> {
    const { needsGrowing, onlyToRead, lease, signal } = options;
    // Each step says who it runs as and with what. The compactor must not merge layers that the cache is to have.
    const defaults = { env: {}, user: "root", workingDir: content.defaults.workingDir };
    await using undo = new AsyncDisposableStack();
    const machine = undo.use(
      await launchForBuild(host, { ...content, defaults, sharedDiskLayers: ALL_LAYERS }, signal),
    );
    const guest = await answered(machine.start({ hostname: "template", defaults }), signal);
    if (needsGrowing) await answered(guest.growDisk(content.diskMiB * 2 ** 20), signal);
    await answered(guest.channel.run(uncoverRun()), signal);
    if (!onlyToRead) await answered(guest.prepareTemplate(), signal);
    undo.move();
    return new Workshop(host, machine, guest, lease);
  }

  /** Gives the layer of what was written since the last one. No process outlives its step, as none would a cached one. */
  async seal(signal: AbortSignal): Promise<string> {
    const batch = new Batch();
    batch.call(SYS.kill, [-1, SIGKILL], { tolerate: "any" });
    await answered(this.guest.channel.run(batch), signal);
    await this.#machine.capture({ memory: false, wholeDisk: true }, (content) =>
      this.#host.store.blobs.pin(this.#lease.id, blobsOf(content)),
    );
    const { disk } = this.#machine.content;
    return disk[disk.length - 1];
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#machine[Symbol.asyncDispose]();
  }
}
