import { closeSync, existsSync } from "node:fs";
import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { closeDescriptor } from "@varve/native";
import type { FrontEnd } from "./devices.ts";
import { DeviceError } from "./errors.ts";
import { FuseConnection } from "./fuse/connection.ts";
import { Journal } from "./fuse/journal.ts";
import { mountFile, refreshSize, unmountFile } from "./fuse/mount.ts";
import { SECTOR_BYTES } from "./limits.ts";
import { Arena } from "./serving/arena.ts";
import { CheckedTarget } from "./serving/checked-target.ts";
import type { BlockTarget } from "./target.ts";
import { UblkDevice } from "./ublk/device.ts";
import { CONTROL_DEVICE, UblkDriver } from "./ublk/driver.ts";

export interface ServeOptions {
  /** By default ublk where the kernel has it, and FUSE otherwise. */
  readonly frontEnd?: FrontEnd;
  /** Is told what the target throws. The device's user sees only an errno. */
  readonly onError?: (error: unknown) => void;
}

/** Disposing of it removes the device, in use or not. The target is not called after that. */
export interface ServedDevice extends AsyncDisposable {
  /** A block device with ublk, and a regular file with FUSE. */
  readonly path: string;
  readonly frontEnd: FrontEnd;
}

async function serveFuse(target: CheckedTarget, arena: Arena, resources: AsyncDisposableStack): Promise<string> {
  const directory = resources.use(await mkdtempDisposable(join(tmpdir(), "varve-device-")));
  const path = join(directory.path, "disk");
  const fd = resources.adopt(mountFile(path, target.readOnly), closeSync);
  resources.defer(() => unmountFile(path));
  const connection = new FuseConnection({ fd, serial: 1, kind: "disk", target, journal: new Journal(arena) });
  resources.defer(() => connection.stop());
  await refreshSize(path);
  return path;
}

async function serveUblk(target: CheckedTarget, driver: UblkDriver, resources: AsyncDisposableStack): Promise<string> {
  const device = await (await UblkDevice.create(resources.use(driver))).start(target);
  resources.defer(() => device.remove());
  return device.path;
}

async function openDriver(arena: Arena, frontEnd: FrontEnd | undefined): Promise<UblkDriver | undefined> {
  if (frontEnd === "ublk") return UblkDriver.open(arena);
  if (frontEnd === "fuse" || !existsSync(CONTROL_DEVICE)) return undefined;
  return UblkDriver.open(arena).catch(() => undefined);
}

/**
 * Serves a target as a Linux device, from the calling thread's event loop. That thread must never wait for the device
 * synchronously, because it would wait for itself. It needs root.
 */
export async function serveDevice(target: BlockTarget, options: ServeOptions = {}): Promise<ServedDevice> {
  if (!(Number.isSafeInteger(target.size) && target.size > 0 && target.size % SECTOR_BYTES === 0)) {
    throw new DeviceError(
      "DEVICE_BAD_REQUEST",
      `A target's size must be a positive multiple of 512, not ${target.size}.`,
    );
  }
  await using resources = new AsyncDisposableStack();
  const arena = resources.use(new Arena(resources.adopt(Arena.createFile(), closeDescriptor)));
  const checked = new CheckedTarget(target, options.onError ?? (() => {}));
  const driver = await openDriver(arena, options.frontEnd);
  const path = await (driver ? serveUblk(checked, driver, resources) : serveFuse(checked, arena, resources));
  const owned = resources.move();
  return { path, frontEnd: driver ? "ublk" : "fuse", [Symbol.asyncDispose]: () => owned.disposeAsync() };
}
