import { closeSync, openSync } from "node:fs";
import { constants } from "node:os";
import { Mapping } from "@varve/native";
import { PAGE_BYTES, REQUEST_COST_MIN, SECTOR_BYTES, TURN_BYTES } from "../limits.ts";
import { DATA_OFFSET } from "../serving/arena.ts";
import type { CheckedTarget, Status } from "../serving/checked-target.ts";
import type { Channel, UblkDriver } from "./driver.ts";
import {
  DESCRIPTOR_WORDS,
  type DeviceInfo,
  FORCE_UNIT_ACCESS,
  Io,
  NEEDS_DATA,
  Operation,
  QUEUE_MAP_STRIDE,
} from "./protocol.ts";

const NO_SLOT = -1;

/** A queue of a device's request indexes, each of which is in it at most once. It allocates nothing. */
class Indexes {
  readonly #items: Uint16Array;
  #first = 0;
  size = 0;

  constructor(capacity: number) {
    this.#items = new Uint16Array(capacity);
  }

  push(index: number): void {
    this.#items[(this.#first + this.size++) % this.#items.length] = index;
  }

  shift(): number {
    const index = this.#items[this.#first];
    this.#first = (this.#first + 1) % this.#items.length;
    this.size--;
    return index;
  }
}

/**
 * Serves the requests of all queues of one ublk device. An index stands for a queue and a tag.
 *
 * No tag owns a buffer. A read borrows a slot of the arena until it is committed; a write is announced without its data,
 * and borrows a slot to get it.
 */
export class UblkQueues implements Channel {
  /** Resolves when the driver has taken back every tag, as it does when the device stops. */
  readonly ended: Promise<void>;
  /** Set before the device starts. */
  target: CheckedTarget | undefined;
  readonly #driver: UblkDriver;
  readonly #resources: DisposableStack;
  readonly #resolveEnded: () => void;
  readonly #fd: number;
  /** For each index, its queue in the low half and its tag in the high half, as commands carry them. */
  readonly #queueAndTag: Int32Array;
  readonly #firstToken: number;
  readonly #descriptors: Uint32Array[] = [];
  readonly #slots: Int32Array;
  readonly #announced: Indexes;
  /** Writes whose data has come. */
  readonly #filled: Indexes;
  /** Requests whose commit is in the next batch. Their slots are in use until that is submitted. */
  readonly #committed: Indexes;
  #liveTags: number;
  #heldSlots = 0;

  constructor(driver: UblkDriver, { id, queues, depth }: DeviceInfo) {
    using resources = new DisposableStack();
    const tags = queues * depth;
    this.#driver = driver;
    this.#queueAndTag = Int32Array.from(
      { length: tags },
      (_, index) => Math.floor(index / depth) | ((index % depth) << 16),
    );
    this.#liveTags = tags;
    this.#slots = new Int32Array(tags).fill(NO_SLOT);
    this.#announced = new Indexes(tags);
    this.#filled = new Indexes(tags);
    this.#committed = new Indexes(tags);
    ({ promise: this.ended, resolve: this.#resolveEnded } = Promise.withResolvers<void>());
    this.#fd = resources.adopt(openSync(`/dev/ublkc${id}`, "r+"), closeSync);
    const mapBytes = Math.ceil((depth * DESCRIPTOR_WORDS * 4) / PAGE_BYTES) * PAGE_BYTES;
    for (let queue = 0; queue < queues; queue++) {
      const mapping = resources.use(new Mapping(this.#fd, queue * QUEUE_MAP_STRIDE, mapBytes, "read"));
      this.#descriptors.push(new Uint32Array(mapping.buffer));
    }
    this.#firstToken = resources.adopt(driver.subscribe(this), (token) => driver.unsubscribe(token));
    for (let index = 0; index < tags; index++) this.#queue(Io.fetch, index, 0);
    // One batch, because the driver cannot recover a device of which only some queues were fetched. Without
    // CAP_SYS_ADMIN, because the kernel then never parses a partition table, which a guest may have written.
    driver.ring.submit(true);
    this.#resources = resources.move();
  }

  complete(index: number, result: number): void {
    if (result < 0) {
      this.#releaseSlot(index);
      if (--this.#liveTags > 0) return;
      this.#resources.dispose();
      this.#resolveEnded();
    } else if (result !== NEEDS_DATA && this.#slots[index] !== NO_SLOT) this.#filled.push(index);
    else this.#announced.push(index);
  }

  serve(): boolean {
    const { target } = this;
    if (target === undefined) return false;
    while (this.#filled.size > 0) this.#perform(target, this.#filled.shift());
    for (let spent = 0; spent < TURN_BYTES && this.#canBegin(); ) spent += this.#begin(target, this.#announced.shift());
    this.#submit();
    return this.#canBegin();
  }

  #canBegin(): boolean {
    return this.#announced.size > 0 && this.#driver.arena.admits(this.#heldSlots);
  }

  #word(index: number, word: number): number {
    const queueAndTag = this.#queueAndTag[index];
    return this.#descriptors[queueAndTag & 0xffff][(queueAndTag >> 16) * DESCRIPTOR_WORDS + word];
  }

  /** Gives the request's cost. */
  #begin(target: CheckedTarget, index: number): number {
    const operation = this.#word(index, 0) & 0xff;
    const hasData = operation === Operation.read || operation === Operation.write;
    if (hasData) {
      this.#slots[index] = this.#driver.arena.take();
      this.#heldSlots++;
    }
    if (operation === Operation.write) this.#queue(Io.getData, index, 0, this.#slots[index]);
    else this.#perform(target, index);
    return Math.max(REQUEST_COST_MIN, hasData ? this.#word(index, 1) * SECTOR_BYTES : 0);
  }

  #perform(target: CheckedTarget, index: number): void {
    const flags = this.#word(index, 0);
    const length = this.#word(index, 1) * SECTOR_BYTES;
    const position = (this.#word(index, 2) + this.#word(index, 3) * 2 ** 32) * SECTOR_BYTES;
    const durable = (flags & FORCE_UNIT_ACCESS) !== 0;
    const operation = flags & 0xff;
    if (operation === Operation.read) {
      const bytes = this.#driver.arena.bytes(this.#slots[index]);
      if (target.tryRead(position, length, bytes, DATA_OFFSET)) this.#commit(index, length);
      else this.#commitLater(index, length, target.read(position, length, bytes, DATA_OFFSET));
    } else if (operation === Operation.write) {
      const bytes = this.#driver.arena.bytes(this.#slots[index]);
      if (!durable && target.tryWrite(position, length, bytes, DATA_OFFSET)) this.#commit(index, length);
      else this.#commitLater(index, length, target.write(position, length, bytes, DATA_OFFSET, durable));
    } else if (operation === Operation.flush) this.#commitLater(index, 0, target.flush());
    else if (operation === Operation.discard) this.#commitLater(index, 0, target.discard(position, length));
    else if (operation === Operation.writeZeroes) {
      this.#commitLater(index, 0, target.writeZeroes(position, length, durable));
    } else this.#commit(index, -constants.errno.EOPNOTSUPP);
  }

  #commit(index: number, result: number): void {
    const isRead = (this.#word(index, 0) & 0xff) === Operation.read;
    this.#queue(Io.commitAndFetch, index, result, isRead ? this.#slots[index] : NO_SLOT);
    this.#committed.push(index);
  }

  async #commitLater(index: number, count: number, outcome: Promise<Status>): Promise<void> {
    this.#commit(index, -(await outcome) || count);
    this.#submit();
    if (this.#canBegin()) this.#driver.wake(this);
  }

  #queue(opcode: number, index: number, result: number, slot = NO_SLOT): void {
    const page = slot === NO_SLOT ? -1 : this.#driver.arena.dataPage(slot);
    this.#driver.ring.queue(this.#fd, opcode, this.#firstToken + index, this.#queueAndTag[index], result, page);
  }

  #submit(): void {
    this.#driver.ring.submit();
    while (this.#committed.size > 0) this.#releaseSlot(this.#committed.shift());
  }

  #releaseSlot(index: number): void {
    if (this.#slots[index] === NO_SLOT) return;
    this.#driver.arena.release(this.#slots[index]);
    this.#slots[index] = NO_SLOT;
    this.#heldSlots--;
  }
}
