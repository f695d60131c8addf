import { closeSync, openSync } from "node:fs";
import { getSystemErrorMessage, getSystemErrorName } from "node:util";
import { CommandRing, ReadableWatch } from "@varve/native";
import { messageOf } from "@varve/native/portable";
import { DeviceError } from "../errors.ts";
import { PAGE_BYTES, REQUEST_BYTES_MAX } from "../limits.ts";
import type { Arena } from "../serving/arena.ts";
import { ANY_DEVICE, Control, Feature } from "./protocol.ts";

export const CONTROL_DEVICE = "/dev/ublk-control";
const REQUIRED_FEATURES = Feature.needGetData | Feature.recovery | Feature.reissue;
const NO_QUEUE = 0xffff;
const INDEX_BITS = 12;
const CONTROL_CHANNEL = 0;
const CONTROL_PAGES = REQUEST_BYTES_MAX / PAGE_BYTES;
const COMPLETIONS_PER_REAP = 1024;
/** Requests often arrive while their predecessors are committed, and looking again is cheaper than polling. */
const ROUNDS_PER_TURN = 8;

/** The receiver of one device's completions. */
export interface Channel {
  complete(index: number, result: number): void;
  /** Does one turn's share of the work, and says whether more could be done at once. */
  serve(): boolean;
}

/** One thread's way to the ublk driver: a ring that carries its control commands and all its devices' queues. */
export class UblkDriver implements Disposable {
  readonly ring: CommandRing;
  readonly arena: Arena;
  readonly #resources: DisposableStack;
  readonly #fd: number;
  readonly #channels: (Channel | undefined)[] = [undefined];
  readonly #completions = new Int32Array(2 * COMPLETIONS_PER_REAP);
  readonly #ready: Channel[] = [];
  readonly #controlPage: number;
  readonly #controlWaiters: (((result: number) => void) | undefined)[] = new Array(CONTROL_PAGES).fill(undefined);
  readonly #controlBacklog: (() => void)[] = [];
  #nextTurn: NodeJS.Immediate | undefined;
  #features = 0;

  private constructor(arena: Arena) {
    using resources = new DisposableStack();
    this.arena = arena;
    this.#fd = resources.adopt(openSync(CONTROL_DEVICE, "r+"), closeSync);
    this.ring = resources.use(new CommandRing(arena.memory, REQUEST_BYTES_MAX));
    resources.use(new ReadableWatch(this.ring.fd, () => this.#turn()));
    this.#controlPage = arena.dataPage(resources.adopt(arena.take(), (slot) => arena.release(slot)));
    resources.defer(() => clearImmediate(this.#nextTurn));
    this.#resources = resources.move();
  }

  static async open(arena: Arena): Promise<UblkDriver> {
    try {
      using undo = new DisposableStack();
      const driver = undo.use(new UblkDriver(arena));
      const features = Buffer.alloc(8);
      await driver.control("getFeatures", ANY_DEVICE, features);
      driver.#features = features.readUInt32LE(0);
      if (!driver.supports(REQUIRED_FEATURES)) throw new Error("the driver cannot recover devices");
      undo.move();
      return driver;
    } catch (cause) {
      const mend = "It needs root, io_uring, and Linux 6.8 or later with ublk_drv loaded.";
      throw new DeviceError("DEVICE_UNSUPPORTED", `Cannot use ublk (${messageOf(cause)}). ${mend}`, { cause });
    }
  }

  supports(features: number): boolean {
    return (this.#features & features) === features;
  }

  /** Sends a control command. The driver's answer replaces a `Buffer` argument's content. Failures have errno codes. */
  async control(name: keyof typeof Control, id: number, argument: Buffer | number = 0): Promise<void> {
    let index = this.#controlWaiters.indexOf(undefined);
    for (; index === -1; index = this.#controlWaiters.indexOf(undefined)) {
      await new Promise<void>((resolve) => this.#controlBacklog.push(resolve));
    }
    const { promise, resolve } = Promise.withResolvers<number>();
    this.#controlWaiters[index] = resolve;
    const page = this.#controlPage + index;
    const shared = this.arena.memory.subarray(page * PAGE_BYTES);
    if (typeof argument === "number") this.ring.queue(this.#fd, Control[name], index, id, NO_QUEUE, -1, argument);
    else {
      shared.set(argument);
      this.ring.queue(this.#fd, Control[name], index, id, NO_QUEUE | (argument.length << 16), page);
    }
    this.ring.submit();
    const result = await promise;
    if (typeof argument !== "number") argument.set(shared.subarray(0, argument.length));
    this.#controlWaiters[index] = undefined;
    this.#controlBacklog.shift()?.();
    if (result < 0) {
      throw new DeviceError(getSystemErrorName(result), `ublk refused '${name}': ${getSystemErrorMessage(result)}`);
    }
  }

  /** Gives the channel's first token. The completion of a command with that token plus an index goes to the channel. */
  subscribe(channel: Channel): number {
    const free = this.#channels.indexOf(undefined, CONTROL_CHANNEL + 1);
    const number = free === -1 ? this.#channels.length : free;
    this.#channels[number] = channel;
    return number << INDEX_BITS;
  }

  unsubscribe(firstToken: number): void {
    this.#channels[firstToken >> INDEX_BITS] = undefined;
  }

  /** Gives a channel a turn although no completion has come for it. */
  wake(channel: Channel): void {
    this.#markReady(channel);
    this.#scheduleTurn();
  }

  [Symbol.dispose](): void {
    this.#resources.dispose();
  }

  #markReady(channel: Channel): void {
    if (!this.#ready.includes(channel)) this.#ready.push(channel);
  }

  #scheduleTurn(): void {
    this.#nextTurn ??= setImmediate(() => {
      this.#nextTurn = undefined;
      this.#turn();
    });
  }

  #turn(): void {
    const ready = this.#ready;
    for (let round = 0; round < ROUNDS_PER_TURN; round++) {
      this.#reap();
      if (ready.length === 0) return;
      let unfinished = 0;
      for (const channel of ready) if (channel.serve()) ready[unfinished++] = channel;
      while (ready.length > unfinished) ready.pop();
      // A flood goes on only after the thread's FUSE devices and timers have had their turn.
      if (unfinished > 0) break;
    }
    if (ready.length > 0) this.#scheduleTurn();
  }

  #reap(): void {
    const completions = this.#completions;
    const count = this.ring.reap(completions);
    for (let at = 0, previous: Channel | undefined; at < 2 * count; at += 2) {
      const index = completions[at] & ((1 << INDEX_BITS) - 1);
      const channel = this.#channels[completions[at] >> INDEX_BITS];
      if (channel === undefined) this.#controlWaiters[index]?.(completions[at + 1]);
      else {
        channel.complete(index, completions[at + 1]);
        if (channel !== previous) this.#markReady(channel);
        previous = channel;
      }
    }
  }
}
