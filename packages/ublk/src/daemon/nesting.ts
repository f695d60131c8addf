import { readFileSync, statSync } from "node:fs";
import { dirname, sep } from "node:path";
import { DeviceError } from "../errors.ts";

function deviceNumberOf(path: string): bigint | undefined {
  try {
    return statSync(path, { bigint: true }).dev;
  } catch {
    // An upper may not exist yet.
    return path === sep ? undefined : deviceNumberOf(dirname(path));
  }
}

/** The device, or for a loop device the file, that holds the file system with this number. */
function storageOf(number: bigint): string | undefined {
  const major = (number >> 8n) & 0xfffn;
  const minor = (number & 0xffn) | ((number >> 12n) & 0xfff00n);
  const read = (name: string): string => readFileSync(`/sys/dev/block/${major}:${minor}/${name}`, "utf8").trimEnd();
  try {
    const name = /^DEVNAME=(ublkb\d+|loop\d+)/m.exec(read("uevent"))?.[1];
    return name?.startsWith("loop") ? read("loop/backing_file") : name && `/dev/${name}`;
  } catch {
    // It is not on a block device.
    return undefined;
  }
}

/** A worker that wrote to a file on its own daemon's device could wait for itself, and no signal would end that. */
export function refuseNesting(paths: readonly string[], isOwnDevice: (path: string) => boolean): void {
  for (const [number, [path]] of Map.groupBy(paths, deviceNumberOf)) {
    const storage = number === undefined ? undefined : storageOf(number);
    if (storage === undefined || !isOwnDevice(storage)) continue;
    const mend = "Move it, or attach it with another data directory.";
    throw new DeviceError("DEVICE_BAD_REQUEST", `${path} lies on ${storage}, which this daemon serves. ${mend}`);
  }
}
