import { messageOf } from "@varve/native/portable";
import { LinkedLayerOpener } from "@varve/oci-lazy/worker";
import type { CacheLink } from "@varve/overlaybd/remote";
import { DeviceError } from "../../errors.ts";
import { type StackSpec, Stacks } from "../stacks.ts";
import { addToTotals, noTotals, type Totals } from "../totals.ts";
import { type Endpoint, FrontEnds } from "./front-ends.ts";
import { type DeviceSpec, HostedDevice, type Shape } from "./hosted-device.ts";

export interface HostOptions {
  readonly arenaFd: number;
  /** The FUSE devices that this worker served in a daemon that died. */
  readonly survivors: readonly number[];
  /** Marks this daemon's ublk devices. */
  readonly owner: bigint;
  readonly cache: CacheLink;
}

/** All that one worker thread serves. Each method can be called from the main thread. */
export class Host {
  readonly #stacks: Stacks;
  readonly #frontEnds: FrontEnds;
  readonly #logError: (message: string) => void;
  readonly #devices = new Map<number, HostedDevice>();
  readonly #detached = noTotals();

  constructor({ arenaFd, survivors, owner, cache }: HostOptions, logError: (message: string) => void) {
    this.#stacks = new Stacks(new LinkedLayerOpener(cache), (error) => logError(messageOf(error)));
    this.#frontEnds = new FrontEnds(arenaFd, survivors, owner);
    this.#logError = logError;
  }

  device(serial: number): HostedDevice {
    const device = this.#devices.get(serial);
    if (device === undefined) throw new DeviceError("DEVICE_NOT_FOUND", "The device was detached.");
    return device;
  }

  checkUblk(recorded: readonly number[]): Promise<void> {
    return this.#frontEnds.checkUblk(recorded);
  }

  fillPool(): Promise<void> {
    return this.#frontEnds.fillPool();
  }

  async attach(spec: DeviceSpec, stack: StackSpec, endpoint: Endpoint, trace: boolean): Promise<Shape> {
    await using undo = new AsyncDisposableStack();
    const device = this.#add(spec);
    undo.defer(async () => void (await this.detach(spec.serial, true)));
    await device.open(stack);
    if (device.shape().size === 0) throw new DeviceError("DEVICE_BAD_REQUEST", "A device with no layers needs a size.");
    if (trace) await device.startTrace();
    const exposed = await device.expose(endpoint);
    undo.move();
    return exposed;
  }

  /** Serves a dead daemon's device. Its requests wait until it is opened. */
  resume(spec: DeviceSpec, endpoint: Endpoint): Promise<Shape> {
    return (this.#devices.get(spec.serial) ?? this.#add(spec)).expose(endpoint);
  }

  /** Without `force`, a device in use stays, and this says who uses it. */
  async detach(serial: number, force: boolean): Promise<string | undefined> {
    const device = this.#devices.get(serial);
    const user = force ? undefined : await device?.findUser();
    if (user !== undefined) return user;
    await device?.close();
    if (device && this.#devices.delete(serial)) addToTotals(this.#detached, device.kind, device.statistics());
    return undefined;
  }

  statistics(): Map<number, ReturnType<HostedDevice["statistics"]>> {
    return new Map(this.#devices.entries().map(([serial, device]) => [serial, device.statistics()]));
  }

  totals(): Totals {
    const totals = { ...this.#detached };
    for (const device of this.#devices.values()) addToTotals(totals, device.kind, device.statistics());
    return totals;
  }

  close(): Promise<void> {
    return this.#frontEnds.close();
  }

  #add(spec: DeviceSpec): HostedDevice {
    const logError = (message: string): void => this.#logError(`device ${spec.serial}: ${message}`);
    const device = new HostedDevice(spec, this.#stacks, this.#frontEnds, logError);
    this.#devices.set(spec.serial, device);
    return device;
  }
}
