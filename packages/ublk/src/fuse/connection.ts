import { constants as fileConstants } from "node:fs";
import { constants } from "node:os";
import { ReadableWatch, readMessage, writeMessage } from "@varve/native";
import type { DeviceKind } from "../devices.ts";
import { REQUEST_COST_MIN, TURN_BYTES } from "../limits.ts";
import { DATA_OFFSET, SLOT_BYTES } from "../serving/arena.ts";
import type { CheckedTarget, Status } from "../serving/checked-target.ts";
import { type Answer, FuseFile } from "./file.ts";
import type { Journal } from "./journal.ts";
import { ALLOCATE_ZEROS, Opcode, OUT_HEADER_BYTES, REQUEST_OFFSET, type Request } from "./protocol.ts";

const { EAGAIN, ENOSPC, EPERM } = constants.errno;
const REPLY_BYTES_MAX = 128;
const WRITE_OUT_BYTES = 8;

export interface ConnectionOptions {
  /** From `mountFile`, perhaps an earlier process's. It stays the caller's to close. */
  readonly fd: number;
  readonly serial: number;
  readonly kind: DeviceKind;
  readonly target: CheckedTarget;
  readonly journal: Journal;
  /** For a target that nothing but this connection changes. */
  readonly readsAhead?: boolean;
}

/** Serves one target as one FUSE file, on this thread's event loop. */
export class FuseConnection {
  readonly #fd: number;
  readonly #serial: number;
  readonly #kind: DeviceKind;
  readonly #target: CheckedTarget;
  readonly #journal: Journal;
  readonly #readsAhead: boolean;
  readonly #file: FuseFile;
  readonly #reply = new Uint8Array(REPLY_BYTES_MAX);
  readonly #replyView = new DataView(this.#reply.buffer);
  readonly #parked = new Set<Promise<void>>();
  #watch: ReadableWatch | undefined;
  #state: "replaying" | "serving" | "ended" = "replaying";

  constructor({ fd, serial, kind, target, journal, readsAhead = false }: ConnectionOptions) {
    const { requests, opens } = journal.inherit(serial);
    this.#fd = fd;
    this.#serial = serial;
    this.#kind = kind;
    this.#target = target;
    this.#journal = journal;
    this.#readsAhead = readsAhead;
    this.#file = new FuseFile(kind, target, journal, serial, opens);
    const changes: Promise<void>[] = [];
    for (const slot of requests.values()) {
      const request = journal.request(slot);
      if (this.#serveAtOnce(request)) journal.release(slot);
      else if (request.opcode === Opcode.read) this.#serveParked(slot);
      else changes.push(this.#serveParked(slot));
    }
    // A replayed write may have been answered already, so it must land before any newer one.
    Promise.all(changes).then(() => {
      if (this.#state === "replaying") this.#state = "serving";
      this.#adjustWatch();
    });
  }

  get inUse(): boolean {
    // The kernel queues a release without waiting for the answer.
    if (this.#watch) this.#serveTurn();
    return this.#state !== "ended" && this.#file.inUse;
  }

  /** Takes no more requests, and resolves when the target and the descriptor are no longer needed. */
  async stop(): Promise<void> {
    this.#state = "ended";
    this.#adjustWatch();
    this.#journal.readAhead.forget();
    await Promise.all(this.#parked);
    this.#file.forgetOpens();
  }

  #adjustWatch(): void {
    if (this.#state === "serving" && this.#journal.admits(this.#parked.size)) {
      this.#watch ??= new ReadableWatch(this.#fd, () => this.#serveTurn());
    } else {
      this.#watch?.[Symbol.dispose]();
      this.#watch = undefined;
    }
  }

  #serveTurn(): void {
    const journal = this.#journal;
    const { inbox: request, readAhead } = journal;
    journal.address(this.#serial);
    for (let spent = 0; spent < TURN_BYTES && journal.admits(this.#parked.size); ) {
      const count = readMessage(this.#fd, request.bytes, REQUEST_OFFSET, SLOT_BYTES - REQUEST_OFFSET);
      if (count === -EAGAIN) {
        if (this.#readsAhead && this.#parked.size === 0) readAhead.idle(this.#target);
        return;
      }
      if (count < 0) {
        // Somebody aborted or unmounted the connection.
        this.#state = "ended";
        readAhead.forget();
        break;
      }
      spent += Math.max(REQUEST_COST_MIN, request.opcode === Opcode.read ? request.length : count);
      if (readAhead.arrived(this.#target)) {
        this.#sendData(request, request.length);
        this.#target.countRead(request.length);
      } else if (!this.#serveAtOnce(request)) this.#serveParked(journal.park());
      request.clear();
    }
    this.#adjustWatch();
  }

  /** Answers a request if that needs no waiting. */
  #serveAtOnce(request: Request): boolean {
    const target = this.#target;
    switch (request.opcode) {
      case Opcode.read: {
        const length = this.#lengthWithin(request);
        if (length > 0 && !target.tryRead(request.position, length, request.bytes, DATA_OFFSET)) return false;
        this.#sendData(request, length);
        return true;
      }
      case Opcode.write:
        if (this.#kind === "memory") return this.#refuseChange(request);
        if (request.writerFlags & fileConstants.O_DSYNC) return false;
        if (!target.tryWrite(request.position, request.length, request.bytes, DATA_OFFSET)) return false;
        this.#sendCount(request, request.length);
        return true;
      case Opcode.fallocate:
        return this.#kind === "memory" && this.#refuseChange(request);
      case Opcode.fsync:
        return false;
      case Opcode.forget:
      case Opcode.batchForget:
        return true;
      default:
        this.#send(request, this.#file.answer(request));
        return true;
    }
  }

  #serveParked(slot: number): Promise<void> {
    const served = this.#serveSlowly(this.#journal.request(slot), slot).then(() => {
      this.#parked.delete(served);
      this.#adjustWatch();
    });
    this.#parked.add(served);
    return served;
  }

  async #serveSlowly(request: Request, slot: number): Promise<void> {
    const target = this.#target;
    const { opcode, position, bytes } = request;
    if (opcode === Opcode.read) {
      const length = this.#lengthWithin(request);
      const status = await target.read(position, length, bytes, DATA_OFFSET);
      if (status === 0) this.#sendData(request, length);
      else this.#send(request, status);
    } else if (opcode === Opcode.write) {
      // As on a block device, a write across the end is cut short, and one past it fails.
      const length = this.#lengthWithin(request) || request.length;
      const durable = (request.writerFlags & fileConstants.O_DSYNC) !== 0;
      const status = await target.write(position, length, bytes, DATA_OFFSET, durable);
      if (status === 0) this.#sendCount(request, length);
      else this.#send(request, status);
    } else {
      this.#send(request, await (opcode === Opcode.fsync ? target.flush() : this.#allocate(request)));
    }
    this.#journal.release(slot);
  }

  async #allocate({ position, allocateLength, allocateMode }: Request): Promise<Status> {
    if (position + allocateLength > this.#target.size) return ENOSPC;
    return allocateMode & ALLOCATE_ZEROS ? this.#target.writeZeroes(position, allocateLength, false) : 0;
  }

  /** Only a shared mapping's writeback gets this far, and it has changed the page cache. */
  #refuseChange(request: Request): true {
    this.#file.distrustCache();
    this.#target.counters.errors++;
    this.#send(request, EPERM);
    return true;
  }

  #lengthWithin(request: Request): number {
    return Math.max(0, Math.min(request.length, this.#target.size - request.position));
  }

  // A reply fails only if the kernel no longer waits for it, so results are not checked.
  #sendData(request: Request, length: number): void {
    writeMessage(this.#fd, request.bytes, request.frameReadReply(length), OUT_HEADER_BYTES + length);
  }

  #sendCount(request: Request, count: number): void {
    this.#replyView.setUint32(OUT_HEADER_BYTES, count, true);
    this.#sendReply(request, WRITE_OUT_BYTES, 0);
  }

  #send(request: Request, answer: Answer): void {
    if (typeof answer === "number") this.#sendReply(request, 0, answer);
    else {
      this.#reply.set(answer, OUT_HEADER_BYTES);
      this.#sendReply(request, answer.length, 0);
    }
  }

  #sendReply(request: Request, bodyBytes: number, status: Status): void {
    request.frameReply(this.#replyView, bodyBytes, status);
    writeMessage(this.#fd, this.#reply, 0, OUT_HEADER_BYTES + bodyBytes);
  }
}
