// The host's side of agent/vsock.c.
import { randomBytes } from "node:crypto";
import type { Socket } from "node:net";
import { Duplex } from "node:stream";
import { RuntimeError } from "../errors.ts";
import { AGENT_VSOCK_PORT } from "../guest/protocol.ts";

/** More than can be on its way: a piece, a socket's buffer (208 KiB by default) and the guest's (256 KiB). */
const HISTORY_BYTES = 2 ** 20;
const PIECE_BYTES = 64 << 10;
const COUNT_BYTES = 8;
/** Firecracker's "OK PORT\n", and the agent's count. */
const ANSWER_BYTES_MAX = 32;
/** It refuses connections until a booting guest listens. */
const RETRY_MS = { first: 1, max: 50 };

/** One stream of bytes to the agent, which outlasts the connections that carry it. Its reader must keep up. */
export class VsockStream extends Duplex {
  readonly #dial: () => Promise<Socket>;
  readonly #id = randomBytes(COUNT_BYTES);
  readonly #history = Buffer.allocUnsafeSlow(HISTORY_BYTES);
  #received = 0;
  #sent = 0;
  #socket: Socket | undefined;
  /** Whether the socket has been greeted, and has taken all that was sent. */
  #writable = false;
  #pending: { readonly chunks: Buffer[]; readonly done: () => void } | undefined;
  #retryMs = RETRY_MS.first;

  constructor(dial: () => Promise<Socket>) {
    super();
    this.#dial = dial;
    this.#connect();
  }

  /** For after a snapshot, of which Firecracker tells only the guest. */
  reconnect(): void {
    this.#socket?.destroy();
  }

  override _read(): void {}

  override _writev(writes: { chunk: Buffer }[], done: () => void): void {
    this.#pending = { chunks: writes.map(({ chunk }) => chunk).reverse(), done };
    this.#pump();
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    this.#socket?.destroy();
    done(error);
  }

  #connect(): void {
    if (this.destroyed) return;
    this.#dial().then(
      (socket) => (this.destroyed ? socket.destroy() : this.#greet(socket)),
      (error) => this.destroy(error),
    );
  }

  #greet(socket: Socket): void {
    this.#socket = socket;
    const count = Buffer.alloc(COUNT_BYTES);
    count.writeBigUInt64LE(BigInt(this.#received));
    socket.write(Buffer.concat([Buffer.from(`CONNECT ${AGENT_VSOCK_PORT}\n`), this.#id, count]));
    let answer: Buffer | undefined = Buffer.alloc(0);
    socket.on("data", (chunk: Buffer) => {
      if (!answer) return this.#deliver(chunk);
      const bytes: Buffer = Buffer.concat([answer, chunk]);
      const start = bytes.indexOf("\n") + 1;
      if (start === 0 || bytes.length < start + COUNT_BYTES) {
        answer = bytes;
        if (bytes.length > ANSWER_BYTES_MAX) this.#fail();
        return;
      }
      answer = undefined;
      this.#resend(Number(bytes.readBigUInt64LE(start)));
      this.#deliver(bytes.subarray(start + COUNT_BYTES));
    });
    socket.once("close", () => {
      this.#writable = false;
      this.#retryMs = answer ? Math.min(2 * this.#retryMs, RETRY_MS.max) : RETRY_MS.first;
      setTimeout(() => this.#connect(), this.#retryMs);
    });
  }

  #deliver(bytes: Buffer): void {
    this.#received += bytes.length;
    if (bytes.length > 0 && !this.destroyed) this.push(bytes);
  }

  #resend(position: number): void {
    if (position > this.#sent || this.#sent - position > HISTORY_BYTES) this.#fail();
    else this.#send(position);
  }

  /** Moves a piece of what waits into the history, and sends it from there. */
  #pump(): void {
    if (!this.#writable || !this.#pending) return;
    const { chunks, done } = this.#pending;
    const start = this.#sent;
    for (let chunk = chunks.pop(); chunk; chunk = chunks.pop()) {
      const copied = chunk.copy(this.#history, this.#sent % HISTORY_BYTES, 0, start + PIECE_BYTES - this.#sent);
      this.#sent += copied;
      if (copied < chunk.length) chunks.push(chunk.subarray(copied));
      if (this.#sent === start + PIECE_BYTES) break;
    }
    this.#send(start);
    if (chunks.length > 0) return;
    this.#pending = undefined;
    done();
  }

  #send(position: number): void {
    const socket = this.#socket;
    const start = position % HISTORY_BYTES;
    const end = start + this.#sent - position;
    this.#writable = false;
    socket?.write(this.#history.subarray(start, end), (error) => {
      if (error || socket.destroyed) return;
      if (end > HISTORY_BYTES) return this.#send(position + HISTORY_BYTES - start);
      this.#writable = true;
      this.#pump();
    });
  }

  #fail(): void {
    this.destroy(new RuntimeError("VM_FAILED", "The guest's agent cannot take up its channel where it was cut."));
  }
}
