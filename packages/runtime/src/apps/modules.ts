// Lets a booted guest load modules from the system drive, with nothing from its image.
import { posix } from "node:path";
import { Batch } from "../guest/batch.ts";
import type { Channel } from "../guest/channel.ts";
import { O, SYS } from "../guest/linux.ts";
import { readText } from "../guest/optional.ts";
import { SYSTEM_DRIVE } from "../host/system-drive.ts";

const MODULES = `${SYSTEM_DRIVE.path}/modules`;
const CHARACTER_DEVICE = 0o020000;
const TEXT_BYTES_MAX = 16 << 10;
/** As udev leaves them. Every other node is root's alone. */
const OPEN_TO_ALL = ["/dev/fuse", "/dev/net/tun"];
const ANYHOW = { tolerate: "any" } as const;

/** Opening one of these nodes is what makes the kernel ask for its module. */
function makeDeviceNodes(batch: Batch, devnames: string): void {
  for (const [, name, ...numbers] of devnames.matchAll(/^\w+ ([\w/-]+) c(\d{1,3}):(\d{1,6})$/gm)) {
    const [major, minor] = numbers.map(Number);
    const device = (minor & 0xff) + major * 0x100 + (minor >> 8) * 0x100000;
    batch.call(SYS.mkdir, [posix.dirname(`/dev/${name}`), 0o755], ANYHOW);
    batch.call(SYS.mknod, [`/dev/${name}`, CHARACTER_DEVICE | 0o600, device], ANYHOW);
  }
  for (const path of OPEN_TO_ALL) batch.call(SYS.chmod, [path, 0o666], ANYHOW);
}

/** Does nothing in a guest that has no system drive. */
export async function offerModules(channel: Channel): Promise<void> {
  const [devnames, release] = await Promise.all([
    readText(channel, `${MODULES}/modules.devname`, TEXT_BYTES_MAX),
    readText(channel, "/proc/sys/kernel/osrelease", TEXT_BYTES_MAX),
  ]);
  if (devnames === undefined || release === undefined) return;
  const batch = new Batch();
  const loader = Buffer.from(`${SYSTEM_DRIVE.path}/modprobe`);
  const subject = "The kernel's loader of modules";
  const setting = batch.call(SYS.open, ["/proc/sys/kernel/modprobe", O.WRONLY | O.CLOEXEC], {
    opens: "for-batch",
    subject,
  });
  batch.call(SYS.write, [setting, loader, loader.length], { subject });
  makeDeviceNodes(batch, devnames);
  // For the image's own modprobe. Unlike a mount, a link does not hinder copying over /lib or removing it.
  for (const path of ["/lib", "/lib/modules"]) batch.call(SYS.mkdir, [path, 0o755], ANYHOW);
  batch.call(SYS.symlink, [MODULES, `/lib/modules/${release.trim()}`], ANYHOW);
  await channel.run(batch);
}
