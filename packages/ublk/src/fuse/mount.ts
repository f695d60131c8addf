import { closeSync, constants, openSync, rmSync, writeFileSync } from "node:fs";
import { rm, stat } from "node:fs/promises";
import { forceUnmount, mountFuse } from "@varve/native";
import { codeOf, messageOf } from "@varve/native/portable";
import { DeviceError } from "../errors.ts";

const FUSE_DEVICE = "/dev/fuse";

function explain(error: unknown): DeviceError {
  const code = codeOf(error);
  const reason = messageOf(error);
  if (code === "ENOSPC" || code === "EMFILE") {
    const mend = "Detach a device, or raise fs.mount-max or the limit on open files.";
    return new DeviceError("DEVICE_LIMIT", `The kernel allows no more FUSE devices (${reason}). ${mend}`);
  }
  const mend = `It needs root, and ${FUSE_DEVICE} ('modprobe fuse', or pass the device to the container).`;
  return new DeviceError("DEVICE_UNSUPPORTED", `Cannot use FUSE (${reason}). ${mend}`, { cause: error });
}

/** Makes a file at `path`, mounts over it a FUSE file system that is one file, and gives the connection. */
export function mountFile(path: string, readOnly: boolean): number {
  using undo = new DisposableStack();
  writeFileSync(path, "", { flag: "wx", mode: 0 });
  undo.defer(() => rmSync(path));
  try {
    const fd = undo.adopt(openSync(FUSE_DEVICE, constants.O_RDWR | constants.O_NONBLOCK), closeSync);
    mountFuse(path, `fd=${fd},rootmode=100000,user_id=0,group_id=0,allow_other`, readOnly);
    undo.move();
    return fd;
  } catch (error) {
    throw explain(error);
  }
}

/** Undoes `mountFile`, or any part of it, but for closing the connection. The file's users get errors from then on. */
export async function unmountFile(path: string): Promise<void> {
  try {
    await forceUnmount(path);
  } catch (error) {
    if (codeOf(error) !== "EINVAL" && codeOf(error) !== "ENOENT") throw error;
  }
  await rm(path, { force: true });
}

/**
 * Makes the kernel ask for the file's size. Until something does, it takes a new file for empty and a grown one for as
 * long as it was, and mappings and asynchronous reads end there.
 */
export async function refreshSize(path: string): Promise<void> {
  // The device may have been detached since, and then nobody needs its size.
  await stat(path).catch(() => {});
}
