// Shares one process's output among its readers, and tells the agent what they have all had.
import type { Channel } from "./channel.ts";
import { protocolError } from "./errors.ts";
import { BACKLOG_ITEM_COST, BACKLOG_MAX, EXIT_TIMED_OUT, FRAME, type Frame, words } from "./protocol.ts";

/** The backlog, and what two full pipes add to it when a process is killed. */
const UNREAD_COST_MAX = 4 * BACKLOG_MAX;
const URGENT_COST = BACKLOG_MAX / 4;
/** By a data frame's detail, from 1. */
const SOURCES = ["stdout", "stderr", "terminal"] as const;

export interface ProcessExit {
  readonly type: "exit";
  /** 128 plus the signal's number, if one ended it. */
  readonly exitCode: number;
  readonly signal?: number;
  readonly timedOut: boolean;
}

export type ProcessEvent = { readonly type: (typeof SOURCES)[number]; readonly data: Buffer } | ProcessExit;

/**
 * Yields a process's output and then its exit. An event counts as read once the next is asked for; what no reader
 * has read, the next one gets. The slowest reader holds the process back. Disposing of it leaves the process running.
 */
export interface ProcessReader extends AsyncIterable<ProcessEvent>, Disposable {
  readonly pid: number;
}

interface Cursor {
  position: number;
  disposed: boolean;
}

const costOf = (event: ProcessEvent): number => (event.type === "exit" ? 0 : event.data.length + BACKLOG_ITEM_COST);

function parseEvent({ type, detail, payload }: Frame): ProcessEvent {
  const source = SOURCES[detail - 1];
  if (type === FRAME.data && source && payload.length > 0) return { type: source, data: payload };
  if (type !== FRAME.exit || payload.length !== 4) throw protocolError("a frame that does not fit a process");
  const signal = payload[0] & 0x7f;
  const timedOut = detail === EXIT_TIMED_OUT;
  return signal
    ? { type: "exit", exitCode: 128 + signal, signal, timedOut }
    : { type: "exit", exitCode: payload[1], timedOut };
}

export class ProcessOutput {
  readonly streamId: number;
  readonly #channel: Channel;
  readonly #onRelease: () => void;
  /** By position. */
  readonly #unread = new Map<number, ProcessEvent>();
  readonly #cursors = new Set<Cursor>();
  #acknowledged = 0;
  #unreadCost = 0;
  #lazyCost = 0;
  #exited = false;
  #error: Error | undefined;
  #changed = Promise.withResolvers<void>();

  constructor(channel: Channel, onRelease: () => void) {
    this.#channel = channel;
    this.#onRelease = onRelease;
    this.streamId = channel.open({
      receive: (frame) => this.#receive(parseEvent(frame)),
      fail: (error) => {
        this.#error = error;
        this.#wake();
      },
    });
  }

  addReader(pid: number): ProcessReader {
    const cursor = { position: this.#acknowledged, disposed: false };
    this.#cursors.add(cursor);
    return { pid, [Symbol.asyncIterator]: () => this.#read(cursor), [Symbol.dispose]: () => this.#remove(cursor) };
  }

  release(): void {
    this.#channel.release(this.streamId, this.#exited ? 0 : UNREAD_COST_MAX);
    this.#onRelease();
  }

  #receive(event: ProcessEvent): void {
    this.#unreadCost += costOf(event);
    if (this.#exited || this.#unreadCost > UNREAD_COST_MAX) throw protocolError("more output than it may");
    this.#exited = event.type === "exit";
    this.#unread.set(this.#acknowledged + this.#unread.size, event);
    this.#wake();
  }

  async *#read(cursor: Cursor): AsyncGenerator<ProcessEvent> {
    try {
      while (!cursor.disposed) {
        // What is unread here is still in the agent's backlog, for the next host.
        if (this.#error) throw this.#error;
        const event = this.#unread.get(cursor.position);
        if (!event) {
          await this.#changed.promise;
          continue;
        }
        if (event.type === "exit") this.#advance(cursor);
        yield event;
        if (event.type === "exit") return;
        this.#advance(cursor);
      }
    } finally {
      this.#remove(cursor);
    }
  }

  #advance(cursor: Cursor): void {
    cursor.position++;
    this.#acknowledge();
  }

  #acknowledge(): void {
    if (this.#cursors.size === 0) return;
    const position = this.#cursors.values().reduce((least, cursor) => Math.min(least, cursor.position), Infinity);
    if (position === this.#acknowledged) return;
    this.#channel.sendLazily(FRAME.credit, this.streamId, [words(position - this.#acknowledged)]);
    for (; this.#acknowledged < position; this.#acknowledged++) {
      const event = this.#unread.get(this.#acknowledged);
      const cost = event ? costOf(event) : 0;
      this.#unread.delete(this.#acknowledged);
      this.#unreadCost -= cost;
      this.#lazyCost += cost;
    }
    // The exit is gone from here, so a reader that comes now must ask the agent.
    if (this.#exited && this.#unread.size === 0) this.release();
    if (this.#lazyCost < URGENT_COST) return;
    this.#lazyCost = 0;
    this.#channel.flush();
  }

  #remove(cursor: Cursor): void {
    cursor.disposed = true;
    if (!this.#cursors.delete(cursor)) return;
    this.#wake();
    if (this.#cursors.size === 0) this.release();
    else this.#acknowledge();
  }

  #wake(): void {
    this.#changed.resolve();
    this.#changed = Promise.withResolvers();
  }
}
