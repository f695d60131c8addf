import { read } from "node:fs";
import { addon, systemError } from "./addon.ts";
import { ReadableWatch } from "./watch.ts";

const native = addon as {
  readerOpen(capacity: number): object | number;
  readerDescriptor(reader: object): number;
  readerQueue(
    reader: object,
    id: number,
    fd: number,
    position: number,
    target: Uint8Array,
    offset: number,
    length: number,
  ): void;
  readerSubmit(reader: object): number;
  readerReap(reader: object, results: Int32Array): number;
};

const RING_ENTRIES = 256;
const RESUBMIT_MS = 1;

interface PendingRead {
  readonly target: Uint8Array;
  resolve(count: number): void;
  reject(error: Error): void;
}

class Ring {
  readonly #reader: object;
  readonly #watch: ReadableWatch;
  readonly #pending: (PendingRead | undefined)[] = [];
  readonly #freeIds = Array.from({ length: RING_ENTRIES }, (_, id) => id);
  readonly #results = new Int32Array(2 * RING_ENTRIES);
  #submitting = false;

  constructor(reader: object) {
    this.#reader = reader;
    this.#watch = new ReadableWatch(native.readerDescriptor(reader), () => this.#reap());
    this.#watch.keepAlive(false);
  }

  /** Gives `undefined` when the ring is full. */
  read(fd: number, position: number, length: number, target: Uint8Array, offset: number): Promise<number> | undefined {
    const id = this.#freeIds.at(-1);
    if (id === undefined) return undefined;
    native.readerQueue(this.#reader, id, fd, position, target, offset, length);
    if (this.#freeIds.length === RING_ENTRIES) this.#watch.keepAlive(true);
    this.#freeIds.pop();
    // The reads of one turn share a system call.
    if (!this.#submitting) queueMicrotask(() => this.#submit());
    this.#submitting = true;
    return new Promise((resolve, reject) => {
      this.#pending[id] = { target, resolve, reject };
    });
  }

  #submit(): void {
    this.#submitting = native.readerSubmit(this.#reader) > 0;
    if (this.#submitting) setTimeout(() => this.#submit(), RESUBMIT_MS);
  }

  #reap(): void {
    const count = native.readerReap(this.#reader, this.#results);
    for (let i = 0; i < count; i++) {
      const id = this.#results[2 * i];
      const result = this.#results[2 * i + 1];
      if (result < 0) this.#pending[id]?.reject(systemError(result, "read"));
      else this.#pending[id]?.resolve(result);
      this.#pending[id] = undefined;
      this.#freeIds.push(id);
    }
    if (this.#freeIds.length === RING_ENTRIES) this.#watch.keepAlive(false);
  }
}

// A ring completes on one event loop, so each thread has its own, made at its first read.
let ring: Ring | "unavailable" | undefined;

function threadRing(): Ring | undefined {
  if (ring === undefined) {
    const reader = process.env.VARVE_IO_URING === "0" ? 0 : native.readerOpen(RING_ENTRIES);
    ring = typeof reader === "number" ? "unavailable" : new Ring(reader);
  }
  return ring === "unavailable" ? undefined : ring;
}

/**
 * Reads at a position, and gives the count, which may be short. It goes through io_uring, or through the thread pool if
 * the kernel refuses io_uring, the ring is full, or `VARVE_IO_URING` is `0`.
 */
export async function readAt(
  fd: number,
  position: number,
  length: number,
  target: Uint8Array,
  offset: number,
): Promise<number> {
  return (
    threadRing()?.read(fd, position, length, target, offset) ??
    new Promise((resolve, reject) => {
      read(fd, target, offset, length, position, (error, count) => (error ? reject(error) : resolve(count)));
    })
  );
}
