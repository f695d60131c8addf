// Makes partitions of the rack's bays, and mounts their file systems.
import { setTimeout } from "node:timers/promises";
import { BAY_BYTES } from "@varve/ublk";
import type { Drive, Mount } from "../content.ts";
import { Batch, type Call, type CallOptions } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { makeDirectoriesBelow, O_PATH, openBelow } from "./confined.ts";
import { makeDirectories, ROOT_OWNER } from "./directories.ts";
import { AT, ERRNO, FS_IOCTL, longs, MNT_DETACH, MOVE_MOUNT_F_EMPTY_PATH, O, OPEN_TREE_CLONE, SYS } from "./linux.ts";
import { words } from "./protocol.ts";

const RACK = "/dev/vdb";
/** A subdirectory can be taken only from a mount that has a place. Only root may look here, and only for a moment. */
const STAGE = "/run/varve-drives";
/** A transfer is answered before its file is closed, so a mount may be busy for a moment with nobody using it. */
const BUSY_TRIES = 10;
const BUSY_RETRY_MS = 100;
const IOCTL = { BLKROSET: 0x125d, BLKPG: 0x1269 };
const BLKPG = { add: 1, delete: 2, partitionBytes: 152 };
const FSCONFIG = { flag: 0, string: 1, create: 6 };
const MOUNT_ATTR = { RDONLY: 1, NOATIME: 0x10 };
const MOVE_MOUNT_T_SYMLINKS = 0x10;
const CLOEXEC = 1;
const BLOCK_BYTES = 4096;
const SHUTDOWN_WITHOUT_FLUSH = 2;
/** As for the root: what these would write or read ahead would be in every capture. */
const EXT4_FLAGS = ["noinit_itable", "no_prefetch_block_bitmaps"];

/** Any user of any image must be able to work in a volume. */
export const OPEN_DIRECTORY = { uid: 1000, gid: 1000, mode: 0o777 } as const;

export type GuestDrive = Pick<Drive, "name" | "bay" | "sizeMiB" | "readOnly">;

function changePartition(batch: Batch, operation: number, bay: number, bytes: number, tolerate?: "any"): Call {
  const subject = "The sandbox's second disk";
  const rack = batch.call(SYS.open, [RACK, O.CLOEXEC], { opens: "for-batch", subject });
  const partition = Buffer.concat([longs(bay * BAY_BYTES, bytes), words(bay)], BLKPG.partitionBytes);
  const request = batch.nested(Buffer.concat([words(operation, 0, partition.length)], 24), 16, partition);
  return batch.call(SYS.ioctl, [rack, IOCTL.BLKPG, request], { tolerate, subject });
}

/** Gives false if something in the guest still uses the bay's last drive. */
export async function freeBay(channel: Channel, bay: number): Promise<boolean> {
  const batch = new Batch();
  const deletion = changePartition(batch, BLKPG.delete, bay, 0, "any");
  return [0, ERRNO.ENXIO].includes((await channel.run(batch)).errno(deletion));
}

/** The bay must be free. */
export async function openBay(channel: Channel, { bay, sizeMiB, readOnly }: GuestDrive): Promise<void> {
  const batch = new Batch();
  changePartition(batch, BLKPG.add, bay, sizeMiB * 2 ** 20);
  if (readOnly) {
    const device = batch.call(SYS.open, [RACK + bay, O.CLOEXEC], { opens: "for-batch", subject: RACK + bay });
    batch.call(SYS.ioctl, [device, IOCTL.BLKROSET, words(1)], { subject: RACK + bay });
  }
  await channel.run(batch);
}

/**
 * Gives a mount of the whole drive that has no place and so nothing mounted inside it. It shares its file system with
 * the guest's other mounts of the drive. If the `tolerate`d error prevents it, the calls that use it are skipped.
 */
export function openDrive(batch: Batch, drive: GuestDrive, { opens = "for-batch", tolerate }: CallOptions = {}): Call {
  const subject = `The drive ${drive.name}`;
  const context = batch.call(SYS.fsopen, ["ext4", CLOEXEC], { opens: "for-batch", subject });
  batch.call(SYS.fsconfig, [context, FSCONFIG.string, "source", RACK + drive.bay, 0], { subject });
  for (const flag of drive.readOnly ? ["ro", ...EXT4_FLAGS] : EXT4_FLAGS) {
    batch.call(SYS.fsconfig, [context, FSCONFIG.flag, flag, 0, 0], { subject });
  }
  const created = batch.call(SYS.fsconfig, [context, FSCONFIG.create, 0, 0, 0], { subject, tolerate });
  const attributes = MOUNT_ATTR.NOATIME | (drive.readOnly ? MOUNT_ATTR.RDONLY : 0);
  return batch.call(SYS.fsmount, [context, CLOEXEC, attributes, created], { opens, subject });
}

export async function mountDrive(channel: Channel, drive: GuestDrive, mount: Mount): Promise<void> {
  const { path, subPath, readOnly } = mount;
  const stage = `${STAGE}/${drive.bay}`;
  const batch = new Batch();
  const place = (tree: Call, target: string): Call =>
    batch.call(SYS.move_mount, [tree, "", AT.FDCWD, target, MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_SYMLINKS], {
      subject: target,
    });
  let tree = openDrive(batch, drive);
  if (subPath) {
    const subject = `${subPath} in the drive ${drive.name}`;
    if (!drive.readOnly && !readOnly) makeDirectoriesBelow(batch, tree, subPath, OPEN_DIRECTORY);
    const directory = openBelow(batch, tree, subPath, O_PATH | O.DIRECTORY, { subject });
    for (const path of [STAGE, stage]) batch.call(SYS.mkdir, [path, 0o700], { tolerate: ERRNO.EEXIST, subject: path });
    place(tree, stage);
    const flags = OPEN_TREE_CLONE | AT.EMPTY_PATH | O.CLOEXEC;
    tree = batch.call(SYS.open_tree, [directory, "", flags], { opens: "for-batch", tolerate: "any", subject });
    batch.call(SYS.umount2, [stage, MNT_DETACH], { subject: stage });
  }
  if (readOnly) {
    const attributes = longs(MOUNT_ATTR.RDONLY, 0, 0, 0);
    batch.call(SYS.mount_setattr, [tree, "", AT.EMPTY_PATH, attributes, attributes.length], { subject: path });
  }
  makeDirectories(batch, path, ROOT_OWNER);
  const placed = place(tree, path);
  const results = await channel.run(batch);
  for (const call of [tree, placed]) results.value(call);
}

/** Unless it is `lazy`, it fails with `EBUSY` while the mount is in use. The guest may have unmounted it already. */
export async function unmount(channel: Channel, path: string, { lazy }: { readonly lazy: boolean }): Promise<void> {
  for (let tries = 1; ; tries++) {
    const batch = new Batch();
    const call = batch.call(SYS.umount2, [path, lazy ? MNT_DETACH : 0], { tolerate: "any", subject: path });
    const results = await channel.run(batch);
    if ([ERRNO.EINVAL, ERRNO.ENOENT].includes(results.errno(call))) return;
    if (results.errno(call) !== ERRNO.EBUSY || tries === BUSY_TRIES) return void results.value(call);
    await setTimeout(BUSY_RETRY_MS);
  }
}

type Action = "sync" | "freeze" | "thaw" | "grow" | "shut down";

/** Acts on the file systems of writable drives. After "shut down", all that has one open gets I/O errors. */
export async function controlDrives(channel: Channel, drives: readonly GuestDrive[], action: Action): Promise<void> {
  if (drives.length === 0) return;
  const batch = new Batch();
  for (const drive of drives) {
    const subject = `The drive ${drive.name}`;
    // It is busy if the guest has made it read-only, and then there is nothing to do.
    const root = openBelow(batch, openDrive(batch, drive, { tolerate: ERRNO.EBUSY }), ".", O.DIRECTORY, { subject });
    const control = (request: number, argument: Buffer | number, tolerate?: number): Call =>
      batch.call(SYS.ioctl, [root, request, argument], { tolerate, subject });
    if (action === "sync") batch.call(SYS.syncfs, [root], { subject });
    if (action === "freeze") control(FS_IOCTL.FREEZE, 0, ERRNO.EBUSY);
    if (action === "thaw") control(FS_IOCTL.THAW, 0, ERRNO.EINVAL);
    if (action === "grow") control(FS_IOCTL.RESIZE, longs((drive.sizeMiB * 2 ** 20) / BLOCK_BYTES), ERRNO.EINVAL);
    if (action === "shut down") control(FS_IOCTL.SHUTDOWN, words(SHUTDOWN_WITHOUT_FLUSH));
  }
  // Every worker of the agent may be waiting for a frozen file system.
  await channel.run(batch, { inOrder: action === "thaw" });
}
