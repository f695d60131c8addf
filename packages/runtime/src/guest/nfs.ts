// Mounts of the NFS servers that the host offers at the guest's gateway.
import type { Mount } from "../content.ts";
import { GATEWAY_ADDRESS } from "../network/addresses.ts";
import { Batch, structure } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { makeDirectories, ROOT_OWNER } from "./directories.ts";
import { AT, O, SYS } from "./linux.ts";
import { unmount } from "./mounts.ts";

const MS = { RDONLY: 1, NOSUID: 2, NODEV: 4 };
const STATX = { bytes: 256, dontSync: 0x4000, deviceOffset: 136 };
/** A hard mount waits out any absence of the server. What it caches of attributes and names is a second old at most. */
const OPTIONS =
  "vers=3,proto=tcp,mountproto=tcp,hard,timeo=200,nolock,noacl,nosharecache,actimeo=1,lookupcache=positive";

export async function mountNfs(channel: Channel, { path, readOnly }: Mount, port: number): Promise<void> {
  const batch = new Batch();
  makeDirectories(batch, path, ROOT_OWNER);
  const options = `${OPTIONS},addr=${GATEWAY_ADDRESS},port=${port},mountport=${port}`;
  const flags = MS.NOSUID | MS.NODEV | (readOnly ? MS.RDONLY : 0);
  batch.call(SYS.mount, [`${GATEWAY_ADDRESS}:/`, path, "nfs", flags, options], { subject: path });
  await channel.run(batch);
}

export async function syncNfs(channel: Channel, path: string): Promise<void> {
  const batch = new Batch();
  const root = batch.call(SYS.open, [path, O.DIRECTORY | O.CLOEXEC], { opens: "for-batch", subject: path });
  batch.call(SYS.syncfs, [root], { subject: path });
  await channel.run(batch);
}

/** Unmounts without the server. What still uses the mount gets I/O errors, where it would otherwise wait for ever. */
export async function abandonNfs(channel: Channel, path: string): Promise<void> {
  const asking = new Batch();
  const statx = asking.call(SYS.statx, [AT.FDCWD, path, STATX.dontSync, 0, structure(STATX.bytes)], {
    tolerate: "any",
  });
  const results = await channel.run(asking);
  if (results.succeeded(statx)) {
    const device = [0, 4].map((at) => results.output(statx).readUInt32LE(STATX.deviceOffset + at)).join(":");
    const batch = new Batch();
    const options = { opens: "for-batch", tolerate: "any" } as const;
    const control = batch.call(SYS.open, [`/sys/fs/nfs/${device}/shutdown`, O.WRONLY | O.CLOEXEC], options);
    batch.call(SYS.write, [control, "1", 1], { tolerate: "any" });
    await channel.run(batch);
  }
  await unmount(channel, path, { lazy: true });
}
