import { constants } from "node:fs";
import { open, readdir, readFile, writeFile } from "node:fs/promises";
import { availableParallelism } from "node:os";
import { setTimeout } from "node:timers/promises";
import { findOpener } from "@varve/native";
import { codeOf } from "@varve/native/portable";
import { DeviceError } from "../errors.ts";
import { SECTOR_BYTES } from "../limits.ts";
import type { CheckedTarget } from "../serving/checked-target.ts";
import type { UblkDriver } from "./driver.ts";
import {
  ANY_DEVICE,
  type DeviceInfo,
  decodeInfo,
  encodeInfo,
  encodeParameters,
  Feature,
  INFO_BYTES,
  STATE_DEAD,
} from "./protocol.ts";
import { UblkQueues } from "./queues.ts";

const QUEUES_MAX = 4;
const QUEUE_DEPTH = 64;
/** Before Linux 6.15, only a request's timeout reveals the death of a server that held all of a queue's tags. */
const REQUEST_TIMEOUT_MS = 1000;
const QUIESCE_POLL_MS = 10;
const QUIESCE_WAIT_MS = 60_000;

async function readInfo(driver: UblkDriver, id: number): Promise<ReturnType<typeof decodeInfo> | undefined> {
  const bytes = Buffer.alloc(INFO_BYTES);
  try {
    await driver.control("getInfo", id, bytes);
    return decodeInfo(bytes);
  } catch (error) {
    if (codeOf(error) === "ENODEV") return undefined;
    throw error;
  }
}

/** The kernel frees a device only when its last user has closed it, and this does not wait for that. */
async function deleteDevice(driver: UblkDriver, id: number): Promise<void> {
  try {
    await driver.control("deleteAsync", id);
  } catch (error) {
    // Before Linux 6.11 only the command that waits works, and the other fails with more than one errno.
    if (codeOf(error) !== "ENODEV") driver.control("delete", id).catch(() => {});
  }
}

export async function deleteIfOwned(driver: UblkDriver, owner: bigint, id: number): Promise<void> {
  if ((await readInfo(driver, id))?.owner === owner) await deleteDevice(driver, id);
}

/** Deletes an owner's devices, except those to keep. */
export async function deleteStrays(driver: UblkDriver, owner: bigint, keep: readonly number[]): Promise<void> {
  for (const name of await readdir("/sys/class/ublk-char")) {
    const id = Number(name.slice("ublkc".length));
    if (!keep.includes(id)) await deleteIfOwned(driver, owner, id);
  }
}

export const blockDevicePath = (id: number): string => `/dev/ublkb${id}`;

/** A ublk device whose queues this thread serves. It has a block device from `start` on. */
export class UblkDevice {
  readonly id: number;
  readonly path: string;
  readonly #driver: UblkDriver;
  readonly #queues: UblkQueues;
  readonly #recoverable: boolean;
  #size = 0;
  #removed = false;

  private constructor(driver: UblkDriver, info: DeviceInfo) {
    this.id = info.id;
    this.path = blockDevicePath(info.id);
    this.#driver = driver;
    this.#recoverable = (info.features & Feature.recovery) !== 0;
    this.#queues = new UblkQueues(driver, info);
  }

  /**
   * A device with an `owner` outlives this process, and holds its requests until `recover`. It gets the number `id` if
   * that is free.
   */
  static async create(driver: UblkDriver, owner?: bigint, id = ANY_DEVICE): Promise<UblkDevice> {
    const recovery = owner === undefined ? 0 : Feature.recovery | Feature.reissue;
    const features = Feature.needGetData | recovery | (driver.supports(Feature.updateSize) ? Feature.updateSize : 0);
    const queues = Math.min(QUEUES_MAX, availableParallelism());
    const bytes = encodeInfo({ id, queues, depth: QUEUE_DEPTH, features, owner: owner ?? 0n });
    try {
      await driver.control("add", id, bytes);
    } catch (cause) {
      if (codeOf(cause) === "EEXIST") return UblkDevice.create(driver, owner);
      if (codeOf(cause) !== "EACCES" && codeOf(cause) !== "ENOSPC") throw cause;
      const mend = "Detach a device, raise /sys/module/ublk_drv/parameters/ublks_max, or use FUSE.";
      throw new DeviceError("DEVICE_LIMIT", `The kernel allows no more ublk devices. ${mend}`, { cause });
    }
    const info = decodeInfo(bytes);
    await using undo = new AsyncDisposableStack();
    undo.defer(() => deleteDevice(driver, info.id));
    const device = new UblkDevice(driver, info);
    undo.move();
    return device;
  }

  /** Takes over the device of a process that has died. If it is gone, makes another. */
  static async recover(driver: UblkDriver, owner: bigint, id: number, target: CheckedTarget): Promise<UblkDevice> {
    const info = await readInfo(driver, id);
    if (info?.owner !== owner || info.state === STATE_DEAD) {
      if (info?.owner === owner) await driver.control("delete", id);
      return (await UblkDevice.create(driver, owner, id)).start(target);
    }
    for (let waitedMs = 0; ; waitedMs += QUIESCE_POLL_MS) {
      try {
        await driver.control("startRecovery", id);
        break;
      } catch (error) {
        // EINVAL: a process that died while recovering has done this step.
        if (codeOf(error) === "EINVAL") break;
        if (codeOf(error) !== "EBUSY" || waitedMs >= QUIESCE_WAIT_MS) throw error;
        await setTimeout(QUIESCE_POLL_MS);
      }
    }
    const device = new UblkDevice(driver, info);
    device.#queues.target = target;
    device.#size = Number(await readFile(`/sys/block/ublkb${id}/size`, "utf8")) * SECTOR_BYTES;
    await driver.control("endRecovery", id, process.pid);
    return device;
  }

  /** As the kernel has it. */
  get size(): number {
    return this.#size;
  }

  /** From Linux 6.16 on. */
  get canResize(): boolean {
    return this.#driver.supports(Feature.updateSize);
  }

  /** Makes the block device. It is a new one, with an empty page cache. On failure the whole device is removed. */
  async start(target: CheckedTarget): Promise<this> {
    await using undo = new AsyncDisposableStack();
    undo.defer(() => this.remove());
    this.#queues.target = target;
    this.#size = target.size;
    await this.#driver.control("setParameters", this.id, encodeParameters(this.#size, target.readOnly));
    await this.#driver.control("start", this.id, process.pid);
    if (this.#recoverable) {
      // Where sysfs is read-only, recovery may take the default 30 s.
      await writeFile(`/sys/block/ublkb${this.id}/queue/io_timeout`, `${REQUEST_TIMEOUT_MS}`).catch(() => {});
    }
    undo.move();
    return this;
  }

  async resize(size: number): Promise<void> {
    await this.#driver.control("updateSize", this.id, size / SECTOR_BYTES);
    this.#size = size;
  }

  /** Says who uses the device, if anybody does. The driver doesn't tell. */
  async findUser(): Promise<string | undefined> {
    if (this.#removed) return undefined;
    try {
      const opener = await findOpener(this.path);
      if (opener !== undefined) return `process ${opener} has it open`;
      await (await open(this.path, constants.O_RDONLY | constants.O_EXCL)).close();
    } catch (error) {
      if (codeOf(error) === "EBUSY") return "it is mounted, or part of another device";
      if (codeOf(error) !== "ENOENT") throw error;
    }
    return undefined;
  }

  /** Waits for the requests that have begun. With `freeNumber`, also for every user to close the device. */
  async remove(freeNumber = false): Promise<void> {
    // By a second call, the number may be another device's.
    if (this.#removed) return;
    try {
      await this.#driver.control("stop", this.id);
    } catch (error) {
      if (codeOf(error) !== "ENODEV") throw error;
    }
    this.#removed = true;
    await this.#queues.ended;
    await (freeNumber ? this.#driver.control("delete", this.id) : deleteDevice(this.#driver, this.id));
  }
}
