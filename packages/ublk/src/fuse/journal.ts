import { type Arena, SLOT_BYTES, SLOTS, TAIL_BYTES } from "../serving/arena.ts";
import { REQUEST_OFFSET, Request } from "./protocol.ts";
import { ReadAhead } from "./read-ahead.ts";

const INBOX = 0;
const OWNERS_BYTES = 64 << 10;
const OPENS_MAX = (TAIL_BYTES - OWNERS_BYTES) / (2 * Float64Array.BYTES_PER_ELEMENT);

/** What an earlier process left of one device. */
interface Inheritance {
  /** Slots with requests that may be unanswered, by the kernel's name for each. */
  readonly requests: Map<number, number>;
  /** Entries of the table of opens, by file handle. */
  readonly opens: Map<number, number>;
}

/**
 * Keeps one thread's unanswered FUSE requests and open files in its arena, where they outlive the process.
 *
 * The kernel copies each request straight into the inbox slot, so there is no moment at which a request has left the
 * kernel's queue and is not here. A request that must wait is parked in a slot of its own. The arena's tail names the
 * device that owns each slot and each open file, by a serial number that is never zero.
 */
export class Journal {
  readonly inbox: Request;
  readonly readAhead: ReadAhead;
  readonly #arena: Arena;
  readonly #requests: (Request | undefined)[] = [];
  readonly #owners: Int32Array;
  /** Pairs of a serial and a file handle. Entry 0 holds the number of entries ever used. */
  readonly #opens: Float64Array;
  readonly #freeOpens: number[] = [];
  readonly #inherited = new Map<number, Inheritance>();

  /** What the arena holds of devices other than `survivors` is dropped. */
  constructor(arena: Arena, survivors: readonly number[] = []) {
    this.#arena = arena;
    this.#owners = new Int32Array(arena.memory.buffer, SLOTS * SLOT_BYTES, SLOTS);
    this.#opens = new Float64Array(arena.memory.buffer, SLOTS * SLOT_BYTES + OWNERS_BYTES, 2 * OPENS_MAX);
    for (const serial of survivors) this.#inherited.set(serial, { requests: new Map(), opens: new Map() });
    arena.claim(INBOX);
    this.inbox = this.request(INBOX);
    this.readAhead = new ReadAhead(this.inbox);
    this.#recoverRequests();
    this.#recoverOpens();
    // The kernel fails a request if it must fault the buffer in for a process that is being killed.
    this.inbox.bytes.fill(0);
  }

  inherit(serial: number): Inheritance {
    const inheritance = this.#inherited.get(serial);
    this.#inherited.delete(serial);
    return inheritance ?? { requests: new Map(), opens: new Map() };
  }

  request(slot: number): Request {
    this.#requests[slot] ??= new Request(this.#arena.bytes(slot));
    return this.#requests[slot];
  }

  /** Says whose requests the inbox is about to receive. */
  address(serial: number): void {
    this.#owners[INBOX] = serial;
  }

  admits(parked: number): boolean {
    return this.#arena.admits(parked);
  }

  /** Copies the inbox's request to a slot of its own. */
  park(): number {
    const slot = this.#arena.take();
    const message = this.inbox.bytes.subarray(REQUEST_OFFSET, REQUEST_OFFSET + this.inbox.messageBytes);
    this.#arena.bytes(slot).set(message, REQUEST_OFFSET);
    this.#owners[slot] = this.#owners[INBOX];
    return slot;
  }

  release(slot: number): void {
    this.#owners[slot] = 0;
    this.#arena.release(slot);
  }

  /** Gives the entry, or `undefined` if the table is full. */
  addOpen(serial: number, handle: number): number | undefined {
    if (this.#freeOpens.length === 0 && this.#opens[0] === OPENS_MAX - 1) return undefined;
    const entry = this.#freeOpens.pop() ?? ++this.#opens[0];
    this.#opens[2 * entry + 1] = handle;
    this.#opens[2 * entry] = serial;
    return entry;
  }

  removeOpen(entry: number): void {
    this.#opens[2 * entry] = 0;
    this.#freeOpens.push(entry);
  }

  #recoverRequests(): void {
    for (let slot = INBOX + 1; slot < SLOTS; slot++) {
      const owner = this.#inherited.get(this.#owners[slot]);
      if (owner) {
        this.#arena.claim(slot);
        owner.requests.set(this.request(slot).unique, slot);
      } else this.#owners[slot] = 0;
    }
    const owner = this.#inherited.get(this.#owners[INBOX]);
    const { messageBytes, unique } = this.inbox;
    // A process that died just after parking a request left it in both places.
    if (owner && messageBytes > 0 && !owner.requests.has(unique)) {
      owner.requests.set(unique, this.park());
    }
    this.inbox.clear();
  }

  #recoverOpens(): void {
    for (let entry = 1; entry <= this.#opens[0]; entry++) {
      const owner = this.#inherited.get(this.#opens[2 * entry]);
      if (owner) owner.opens.set(this.#opens[2 * entry + 1], entry);
      else this.removeOpen(entry);
    }
  }
}
