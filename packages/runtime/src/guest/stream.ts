import { Duplex } from "node:stream";
import type { Argument, Batch } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { protocolError, systemError } from "./errors.ts";
import { AGENT, CHUNK_MAX, FRAME, type Frame, HEADER_BYTES, STREAM_WINDOW, words } from "./protocol.ts";

type Callback = (error?: Error | null) => void;

export interface StreamOptions {
  /** What error messages name. */
  readonly subject: string;
  /** Such a stream finishes only once the descriptor has taken everything. */
  readonly writeOnly?: boolean;
}

/** A descriptor in the guest that can be polled. Each side sends only what the other has room for. */
export class GuestStream extends Duplex {
  readonly #channel: Channel;
  readonly #id: number;
  readonly #options: StreamOptions;
  #writeCredit = STREAM_WINDOW;
  #unacknowledgedBytes = 0;
  #writing: { rest: Buffer; done: Callback } | undefined;
  #finishing: Callback | undefined;
  #ended = false;
  #closedByAgent = false;
  #failure: Error | undefined;

  constructor(channel: Channel, options: StreamOptions) {
    // With no read-ahead, `_read` means that the consumer has had everything.
    super({ readableHighWaterMark: 0 });
    this.#channel = channel;
    this.#options = options;
    this.#id = channel.open({ receive: (frame) => this.#receive(frame), fail: (error) => this.destroy(error) });
    // It can fail before its owner has it, who then finds it destroyed.
    this.on("error", () => {});
  }

  /** Adds the call that hands `fd` to this stream. */
  attach(batch: Batch, fd: Argument): void {
    batch.call(AGENT.attach, [fd, this.#id, this.#options.writeOnly ? 0 : STREAM_WINDOW], this.#options);
  }

  override _read(): void {
    if (this.#failure) this.destroy(this.#failure);
    if (this.#unacknowledgedBytes < STREAM_WINDOW / 4 || this.#closedByAgent) return;
    this.#channel.send(FRAME.credit, this.#id, [words(this.#unacknowledgedBytes)]);
    this.#unacknowledgedBytes = 0;
  }

  override _write(chunk: Buffer, _encoding: string, done: Callback): void {
    this.#writing = { rest: chunk, done };
    this.#pump();
  }

  override _writev(chunks: { chunk: Buffer }[], done: Callback): void {
    this._write(Buffer.concat(chunks.map(({ chunk }) => chunk)), "buffer", done);
  }

  override _final(done: Callback): void {
    if (!this.#closedByAgent) this.#channel.send(FRAME.end, this.#id);
    if (this.#options.writeOnly && !this.#closedByAgent) this.#finishing = done;
    else done();
  }

  override _destroy(error: Error | null, done: Callback): void {
    this.#channel.release(this.#id, STREAM_WINDOW * (HEADER_BYTES + 1));
    this.#writing?.done(error);
    this.#writing = undefined;
    done(error);
  }

  #pump(): void {
    const writing = this.#writing;
    if (!writing) return;
    while (writing.rest.length > 0 && !this.#closedByAgent) {
      const bytes = Math.min(writing.rest.length, this.#writeCredit, CHUNK_MAX);
      if (bytes === 0) return;
      this.#channel.send(FRAME.data, this.#id, [writing.rest.subarray(0, bytes)]);
      this.#writeCredit -= bytes;
      writing.rest = writing.rest.subarray(bytes);
    }
    this.#writing = undefined;
    writing.done();
  }

  #receive({ type, payload }: Frame): void {
    const isOpen = !this.#ended && !this.#options.writeOnly;
    if (type === FRAME.data && isOpen && payload.length > 0) {
      this.#unacknowledgedBytes += payload.length;
      if (this.#unacknowledgedBytes > STREAM_WINDOW) throw protocolError("more than it had credit for");
      this.push(payload);
    } else if (type === FRAME.end && isOpen) {
      this.#ended = true;
      this.push(null);
    } else if (type === FRAME.credit && payload.length === 4 && payload.readUInt32LE() > 0) {
      this.#writeCredit += payload.readUInt32LE();
      if (this.#writeCredit > STREAM_WINDOW) throw protocolError("credit for bytes that it never had");
      this.#pump();
    } else if (type === FRAME.close && payload.length === 4 && (payload.readUInt32LE() > 0 || !isOpen)) {
      this.#onClose(payload.readUInt32LE());
    } else {
      throw protocolError("a frame that does not fit its stream");
    }
  }

  #onClose(errno: number): void {
    this.#closedByAgent = true;
    this.#channel.forget(this.#id);
    if (errno > 0) {
      // What arrived before the failure is read first.
      const failure = systemError(errno, this.#options.subject);
      if (this.readableLength === 0) this.destroy(failure);
      else if (this.#ended) this.once("end", () => this.destroy(failure));
      else this.#failure = failure;
    }
    this.#pump();
    if (errno === 0) this.#finishing?.();
  }
}
