// Calls that concern the guest as a whole.
import { randomBytes } from "node:crypto";
import { type Argument, Batch, structure } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { ERRNO, FS_IOCTL, longs, O, STATFS_BYTES, SYS } from "./linux.ts";
import { RANDOM_FD, words } from "./protocol.ts";

const CLOCK_REALTIME = 0;
const HOSTNAME_BYTES_MAX = 64;
const SEED_BYTES = 32;
const IOCTL = { RNDADDENTROPY: 0x40085203, RNDRESEEDCRNG: 0x5207 };

export function setClock(batch: Batch): void {
  const nowMs = Date.now();
  const time = longs(Math.floor(nowMs / 1000), (nowMs % 1000) * 1e6);
  batch.call(SYS.clock_settime, [CLOCK_REALTIME, time], { subject: "The sandbox's clock" });
}

export function setHostname(batch: Batch, hostname: string): void {
  const name = Buffer.from(hostname).subarray(0, HOSTNAME_BYTES_MAX);
  batch.call(SYS.sethostname, [name, name.length], { subject: "The sandbox's hostname" });
}

/** New entropy alone would wait in the pool for up to a minute. */
export function reseed(batch: Batch): void {
  const options = { subject: "The sandbox's random generator" };
  const entropy = Buffer.concat([words(8 * SEED_BYTES, SEED_BYTES), randomBytes(SEED_BYTES)]);
  batch.call(SYS.ioctl, [RANDOM_FD, IOCTL.RNDADDENTROPY, entropy], options);
  batch.call(SYS.ioctl, [RANDOM_FD, IOCTL.RNDRESEEDCRNG], options);
}

function controlRoot(batch: Batch, request: readonly Argument[], tolerate?: number): void {
  const subject = "The sandbox's root file system";
  const root = batch.call(SYS.open, ["/", O.DIRECTORY | O.CLOEXEC], { opens: "for-batch", subject });
  batch.call(SYS.ioctl, [root, ...request], { tolerate, subject });
}

export function freezeDisk(batch: Batch): void {
  batch.call(SYS.sync, []);
  controlRoot(batch, [FS_IOCTL.FREEZE], ERRNO.EBUSY);
}

export function thawDisk(batch: Batch): void {
  controlRoot(batch, [FS_IOCTL.THAW], ERRNO.EINVAL);
}

export async function growDisk(channel: Channel, bytes: number): Promise<void> {
  const asking = new Batch();
  const statfs = asking.call(SYS.statfs, ["/", structure(STATFS_BYTES)]);
  const blockBytes = (await channel.run(asking)).output(statfs).readUInt32LE(8) || 1;
  const growing = new Batch();
  controlRoot(growing, [FS_IOCTL.RESIZE, longs(Math.floor(bytes / blockBytes))]);
  await channel.run(growing);
}
