import { setTimeout } from "node:timers/promises";
import { messageOf } from "@varve/native/portable";
import { Disk, type Stack } from "@varve/overlaybd";
import type { DeviceKind, DeviceStatistics } from "../../devices.ts";
import { DeviceError } from "../../errors.ts";
import { CheckedTarget } from "../../serving/checked-target.ts";
import type { Lease } from "../leases.ts";
import { markOf, type StackSpec, type Stacks } from "../stacks.ts";
import { DiskTarget } from "./disk-target.ts";
import type { Endpoint, Exposure, FrontEnds } from "./front-ends.ts";
import { Rack } from "./rack.ts";

/** Users linger: udev probes each new disk, and a dead process's read-ahead holds its file. */
const LINGER_RETRIES_MS = [1, 4, 15, 40, 140, 300];
const ERROR_LOG_INTERVAL_MS = 10_000;

export interface DeviceSpec {
  readonly serial: number;
  readonly kind: DeviceKind;
  /** By default the stack's own. */
  readonly size?: number;
  readonly upper?: string;
  readonly patient?: boolean;
  readonly waitsForSpace?: boolean;
  /** Of a dead daemon's ublk device. */
  readonly ublkId?: number;
}

/** What the kernel shows of a device. A ublk device that had to be made anew may have another number. */
export interface Shape {
  readonly size: number;
  readonly ublkId?: number;
}

/** One device, on the thread that serves it. Each method can be called from the main thread. */
export class HostedDevice {
  readonly #spec: DeviceSpec;
  readonly #stacks: Stacks;
  readonly #frontEnds: FrontEnds;
  readonly #logError: (message: string) => void;
  readonly #diskTarget: DiskTarget;
  readonly #target: CheckedTarget;
  #stack: Lease<Stack> | undefined;
  #exposure: Exposure | undefined;
  #lastError: string | undefined;
  #closed = false;
  #loggedAt = Number.NEGATIVE_INFINITY;

  constructor(spec: DeviceSpec, stacks: Stacks, frontEnds: FrontEnds, logError: (message: string) => void) {
    const onError = (error: unknown): void => this.#noteError(error);
    this.#spec = spec;
    this.#stacks = stacks;
    this.#frontEnds = frontEnds;
    this.#logError = logError;
    this.#diskTarget = new DiskTarget(spec.size ?? 0, spec, onError);
    // A drive notes its own errors, and what a guest asks of an empty or read-only bay is no fault of the rack.
    this.#target =
      spec.kind === "rack"
        ? new CheckedTarget(new Rack(frontEnds.bays, spec.serial), () => {})
        : new CheckedTarget(this.#diskTarget, onError, spec.upper === undefined);
  }

  async open(stack: StackSpec): Promise<void> {
    if (this.#spec.kind === "rack") {
      return this.#diskTarget.failToOpen(new DeviceError("DEVICE_BAD_REQUEST", "A rack has no layers. Name a drive."));
    }
    using undo = new DisposableStack();
    const lease = undo.use(await this.#stacks.acquire(stack));
    const { upper, size } = this.#spec;
    await this.#diskTarget.open(await Disk.open({ lowers: lease.value, upper, size }));
    if (this.#closed) return;
    this.#stack = lease;
    undo.move();
  }

  failToOpen({ code, message }: { code: string; message: string }): void {
    this.#lastError = message;
    this.#diskTarget.failToOpen(new DeviceError(code, message));
  }

  async expose(endpoint: Endpoint): Promise<Shape> {
    this.#exposure ??= await this.#frontEnds.expose(this.#spec.serial, this.#spec.kind, endpoint, this.#target);
    return this.shape();
  }

  async findUser(): Promise<string | undefined> {
    let user = await this.#exposure?.findUser();
    for (const delayMs of LINGER_RETRIES_MS) {
      if (user === undefined) break;
      if (this.#spec.patient || this.#spec.waitsForSpace) this.#diskTarget.endStalledRequests();
      await setTimeout(delayMs);
      user = await this.#exposure?.findUser();
    }
    return user;
  }

  async close(): Promise<void> {
    const { ublkId } = this.#spec;
    this.#closed = true;
    this.#diskTarget.abandon();
    if (this.#exposure) await this.#exposure.remove();
    else if (ublkId !== undefined) await this.#frontEnds.deleteUnrecovered(ublkId);
    using _ = this.#stack;
    // The device is gone either way, and its writes are where a crash would have left them.
    await this.#diskTarget.close().catch((error) => this.#noteError(error));
  }

  /** Gives the new layer's mark, or nothing if there was nothing to seal. */
  async snapshot(path: string): Promise<string | undefined> {
    const layer = await (await this.#diskTarget.disk).snapshot(path);
    return layer && markOf(layer);
  }

  async flush(): Promise<void> {
    await (await this.#diskTarget.disk).flush();
  }

  deferFlushes(on: boolean): void {
    this.#diskTarget.deferFlushes(on);
  }

  get kind(): DeviceKind {
    return this.#spec.kind;
  }

  shape(): Shape {
    return { size: this.#target.size, ublkId: this.#exposure?.ublkId };
  }

  async grow(size: number): Promise<void> {
    const disk = await this.#diskTarget.disk;
    const grow = (): void => {
      disk.grow(size);
      this.#diskTarget.size = size;
    };
    await this.#exposure?.resize(size, grow);
  }

  /** `merged` is a stack of the one new layer. */
  async replaceLowers(start: number, count: number, merged: StackSpec): Promise<void> {
    using lease = await this.#stacks.acquire(merged);
    await (await this.#diskTarget.disk).replaceLowers(start, count, lease.value.layers[0]);
    this.#stack?.[Symbol.dispose]();
    this.#stack = undefined;
  }

  startTrace(): Promise<void> {
    return this.#diskTarget.startTrace();
  }

  finishTrace(): ReturnType<DiskTarget["finishTrace"]> {
    return this.#diskTarget.finishTrace();
  }

  statistics(): Omit<DeviceStatistics, "id"> {
    return { ...this.#target.counters, lastError: this.#lastError };
  }

  #noteError(error: unknown): void {
    this.#lastError = messageOf(error);
    // A guest can fail requests as fast as it likes.
    if (performance.now() - this.#loggedAt < ERROR_LOG_INTERVAL_MS) return;
    this.#loggedAt = performance.now();
    this.#logError(this.#lastError);
  }
}
