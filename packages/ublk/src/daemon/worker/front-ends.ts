import type { DeviceKind } from "../../devices.ts";
import { DeviceError } from "../../errors.ts";
import { FuseConnection } from "../../fuse/connection.ts";
import { Journal } from "../../fuse/journal.ts";
import { Arena } from "../../serving/arena.ts";
import type { CheckedTarget } from "../../serving/checked-target.ts";
import { deleteIfOwned, deleteStrays, UblkDevice } from "../../ublk/device.ts";
import { UblkDriver } from "../../ublk/driver.ts";
import { WarmPool } from "../../ublk/pool.ts";
import { Bays } from "./rack.ts";

const SPARE_DEVICES = 2;

/** How to reach the kernel: a FUSE connection, a new ublk device or a dead daemon's, or a bay of the rack `serial`. */
export type Endpoint =
  | { readonly frontEnd: "fuse"; readonly fd: number }
  | { readonly frontEnd: "ublk"; readonly ublkId?: number }
  | { readonly frontEnd: "bay"; readonly serial: number; readonly number: number };

/** A target that the kernel can reach. */
export interface Exposure {
  readonly ublkId?: number;
  findUser(): Promise<string | undefined>;
  /** Makes `grow` change the target's size, and tells the kernel. */
  resize(size: number, grow: () => void): Promise<void>;
  remove(): Promise<void>;
}

/** Both front ends, on one thread and over one arena. */
export class FrontEnds {
  readonly bays = new Bays();
  readonly #arena: Arena;
  readonly #journal: Journal;
  readonly #owner: bigint;
  #ublk: Promise<{ driver: UblkDriver; pool: WarmPool<UblkDevice> }> | undefined;

  constructor(arenaFd: number, survivors: readonly number[], owner: bigint) {
    this.#arena = new Arena(arenaFd);
    this.#journal = new Journal(this.#arena, survivors);
    this.#owner = owner;
  }

  /** Removes what a dead daemon had made and not recorded, and proves that ublk works here. */
  async checkUblk(recorded: readonly number[]): Promise<void> {
    const { driver, pool } = await this.#openUblk();
    await deleteStrays(driver, this.#owner, recorded);
    if (recorded.length === 0) await pool.prove();
  }

  async deleteUnrecovered(id: number): Promise<void> {
    const ublk = await this.#openUblk().catch(() => undefined);
    if (ublk) await deleteIfOwned(ublk.driver, this.#owner, id);
  }

  async fillPool(): Promise<void> {
    (await this.#openUblk()).pool.fill();
  }

  async close(): Promise<void> {
    await (await this.#ublk?.catch(() => undefined))?.pool[Symbol.asyncDispose]();
  }

  async expose(serial: number, kind: DeviceKind, endpoint: Endpoint, target: CheckedTarget): Promise<Exposure> {
    if (endpoint.frontEnd === "bay") {
      const remove = this.bays.insert(endpoint.serial, endpoint.number, target);
      return { findUser: async () => undefined, resize: async (_size, grow) => grow(), remove };
    }
    if (endpoint.frontEnd === "ublk") return this.#exposeUblk(endpoint.ublkId, target);
    // A rack's drives come and go, and the kernel reads ahead in memory by itself.
    const readsAhead = kind === "disk";
    const connection = new FuseConnection({
      fd: endpoint.fd,
      serial,
      kind,
      target,
      journal: this.#journal,
      readsAhead,
    });
    return {
      findUser: async () => (connection.inUse ? "a process has it open or mapped" : undefined),
      resize: async (_size, grow) => grow(),
      remove: () => connection.stop(),
    };
  }

  async #exposeUblk(id: number | undefined, target: CheckedTarget): Promise<Exposure> {
    const { driver, pool } = await this.#openUblk();
    const owner = this.#owner;
    let device = await (id === undefined
      ? (await pool.take()).start(target).finally(() => pool.fill())
      : UblkDevice.recover(driver, owner, id, target));
    return {
      get ublkId() {
        return device.id;
      },
      findUser: () => device.findUser(),
      async resize(size, grow) {
        if (size === device.size) return;
        const user = device.canResize ? undefined : await device.findUser();
        if (user) {
          const problem = `Before Linux 6.16 a ublk device can grow only while unused, and ${user}.`;
          throw new DeviceError("DEVICE_BUSY", `Cannot grow ${device.path}. ${problem}`);
        }
        grow();
        if (device.canResize) return device.resize(size);
        await device.remove(true);
        device = await (await UblkDevice.create(driver, owner, device.id)).start(target);
      },
      remove: () => device.remove(),
    };
  }

  #openUblk(): Promise<{ driver: UblkDriver; pool: WarmPool<UblkDevice> }> {
    this.#ublk ??= UblkDriver.open(this.#arena).then((driver) => ({
      driver,
      pool: new WarmPool(SPARE_DEVICES, () => UblkDevice.create(driver, this.#owner)),
    }));
    return this.#ublk;
  }
}
