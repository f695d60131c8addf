// One host's session with an agent: requests, their answers, and streams, all over one socket.
import { randomBytes } from "node:crypto";
import type { Duplex } from "node:stream";
import { messageOf } from "@varve/native/portable";
import { Batch, type Results } from "./batch.ts";
import { GuestError, protocolError } from "./errors.ts";
import { encodeFrame, encodeHello, FrameReader } from "./framing.ts";
import { BATCH_IN_ORDER, FRAME, type Frame, HEADER_BYTES, NONCE_BYTES, PAYLOAD_MAX } from "./protocol.ts";

/** Each wakes the guest, so frames that nothing waits for travel with the next one, or after this long. */
const LAZY_FRAME_MS = 5;
const RECEIVERS_MAX = 16384;
/** A guest that has stopped reading must not make the host queue without end. */
const UNSENT_BYTES_MAX = 128 << 20;
const LAST_ID = 2 ** 32 - 1;

export interface Receiver {
  /** Throwing ends the session. */
  receive(frame: Frame): void;
  fail(error: Error): void;
}

export interface RunOptions {
  /** For calls that cannot block: they run on the agent's main thread, before anything that is sent later. */
  readonly inOrder?: boolean;
}

/** There are no timeouts here. A VM may be stopped for any time, and its owner closes the channel if it dies. */
export class Channel {
  readonly #socket: Duplex;
  readonly #nonce = randomBytes(NONCE_BYTES);
  readonly #reader = new FrameReader(this.#nonce);
  readonly #receivers = new Map<number, Receiver>();
  readonly #closed = Promise.withResolvers<void>();
  #error: GuestError | undefined;
  #lastId = 0;
  #unsent: Uint8Array[] = [];
  #lazyTimer: NodeJS.Timeout | undefined;
  /** How much may still arrive for streams that this side has closed. */
  #strayBytesAllowed = 0;

  constructor(socket: Duplex) {
    this.#socket = socket;
    const lost = (): void => this.close("The connection to the sandbox was lost.");
    socket.on("data", (chunk: Buffer) => this.#receive(chunk));
    socket.on("error", lost).on("end", lost).on("close", lost);
    if (socket.destroyed) lost();
    socket.resume();
  }

  get closed(): Promise<void> {
    return this.#closed.promise;
  }

  /** Nothing else may be sent until this has been answered. */
  greet(batch: Batch): Promise<Results> {
    if (this.#error) return Promise.reject(this.#error);
    const { receiver, promise } = this.#expectResults(batch);
    this.#receivers.set(0, receiver);
    this.#socket.write(encodeHello(this.#nonce, batch.encode()));
    return promise;
  }

  /** Resolves even if a call failed. */
  async attempt(batch: Batch, options: RunOptions = {}): Promise<Results> {
    const parts = batch.encode();
    const { receiver, promise } = this.#expectResults(batch);
    this.send(FRAME.batch, this.open(receiver), parts, options.inOrder ? BATCH_IN_ORDER : 0);
    return promise;
  }

  async run(batch: Batch, options?: RunOptions): Promise<Results> {
    return (await this.attempt(batch, options)).check();
  }

  /** Runs as many batches as the items need. `plan` adds an item's calls, and returns what reads their results. */
  async runEach<Item>(
    items: Iterable<Item>,
    plan: (batch: Batch, item: Item) => ((results: Results) => void) | undefined,
  ): Promise<void> {
    let batch = new Batch();
    let readers: ReturnType<typeof plan>[] = [];
    const flush = async (): Promise<void> => {
      const results = await this.run(batch);
      for (const read of readers) read?.(results);
      batch = new Batch();
      readers = [];
    };
    for (const item of items) {
      readers.push(plan(batch, item));
      if (batch.isHalfFull) await flush();
    }
    if (batch.length > 0) await flush();
  }

  /** Gives the ID under which the agent's frames will reach `receiver`. */
  open(receiver: Receiver): number {
    if (this.#error) throw this.#error;
    if (this.#receivers.size >= RECEIVERS_MAX || this.#socket.writableLength > UNSENT_BYTES_MAX) {
      throw new GuestError("LIMIT_EXCEEDED", "The sandbox has too many requests under way. Try again later.");
    }
    do this.#lastId = (this.#lastId % LAST_ID) + 1;
    while (this.#receivers.has(this.#lastId));
    this.#receivers.set(this.#lastId, receiver);
    return this.#lastId;
  }

  /** For a stream that the agent has closed, or never opened. */
  forget(id: number): void {
    this.#receivers.delete(id);
  }

  /** Closes a stream, of which `unsentBytes` may be on their way still. */
  release(id: number, unsentBytes: number): void {
    if (!this.#receivers.delete(id)) return;
    this.#strayBytesAllowed += unsentBytes;
    this.sendLazily(FRAME.close, id);
  }

  send(type: number, id: number, parts: readonly Uint8Array[] = [], detail = 0): void {
    this.#unsent.push(...encodeFrame(this.#nonce, { type, id, detail }, parts));
    this.flush();
  }

  sendLazily(type: number, id: number, parts: readonly Uint8Array[] = []): void {
    if (this.#error) return;
    this.#unsent.push(...encodeFrame(this.#nonce, { type, id, detail: 0 }, parts));
    this.#lazyTimer ??= setTimeout(() => this.flush(), LAZY_FRAME_MS);
  }

  flush(): void {
    const pieces = this.#unsent;
    this.#unsent = [];
    clearTimeout(this.#lazyTimer);
    this.#lazyTimer = undefined;
    if (this.#error || pieces.length === 0) return;
    this.#socket.cork();
    for (const piece of pieces) this.#socket.write(piece);
    this.#socket.uncork();
  }

  close(reason: string | Error): void {
    if (this.#error) return;
    this.flush();
    const cause = typeof reason === "string" ? undefined : reason;
    this.#error = cause instanceof GuestError ? cause : new GuestError("GUEST_CLOSED", messageOf(reason), { cause });
    this.#socket.destroy();
    const receivers = [...this.#receivers.values()];
    this.#receivers.clear();
    for (const receiver of receivers) receiver.fail(this.#error);
    this.#closed.resolve();
  }

  #expectResults(batch: Batch): { receiver: Receiver; promise: Promise<Results> } {
    const { promise, resolve, reject } = Promise.withResolvers<Results>();
    const receive = (frame: Frame): void => {
      if (frame.type !== FRAME.results) throw protocolError("something other than results");
      resolve(batch.decode(frame.payload));
      this.forget(frame.id);
    };
    return { receiver: { receive, fail: reject }, promise };
  }

  #receive(chunk: Buffer): void {
    try {
      for (const frame of this.#reader.read(chunk)) {
        if (this.#error) return;
        if (frame.type === FRAME.goodbye) this.close("The sandbox's agent took its host for gone.");
        else (this.#receivers.get(frame.id) ?? this.#strays).receive(frame);
      }
    } catch (error) {
      this.close(error instanceof Error ? error : String(error));
    }
  }

  readonly #strays: Pick<Receiver, "receive"> = {
    receive: ({ payload }) => {
      this.#strayBytesAllowed -= HEADER_BYTES + payload.length;
      if (this.#strayBytesAllowed < -PAYLOAD_MAX) throw protocolError("a flood of frames for no stream");
    },
  };
}
