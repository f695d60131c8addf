import type { ClientRequest, IncomingMessage } from "node:http";
import { discardBody, HttpError, hasBody } from "@varve/e2b-api/internal";

const GATHER_MS = 60_000;

/** A request's body, of which the start is kept, so that the request can be repeated at another node. */
export class Body {
  readonly #request: IncomingMessage;
  readonly #keptBytesMax: number;
  #chunks: Buffer[] | undefined = [];
  #bytes = 0;
  #ended: boolean;
  #reading = false;
  #target: ClientRequest | undefined;
  #onProgress: (() => void) | undefined;

  constructor(request: IncomingMessage, keptBytesMax: number) {
    this.#request = request;
    this.#keptBytesMax = keptBytesMax;
    this.#ended = !hasBody(request);
  }

  get canRepeat(): boolean {
    return this.#chunks !== undefined;
  }

  /** Reads it all, unless it is longer than what is kept. */
  async gather(): Promise<Buffer | undefined> {
    if (!this.#ended && this.#bytes <= this.#keptBytesMax) {
      const { promise, resolve } = Promise.withResolvers<void>();
      using _timer = setTimeout(() => this.#request.destroy(), GATHER_MS);
      this.#onProgress = resolve;
      this.#request.once("close", resolve);
      this.#read();
      if (!this.#request.destroyed) await promise;
      this.#onProgress = undefined;
      if (!this.#ended && this.#request.destroyed) throw new HttpError(400, "The request's body was cut short.");
    }
    return this.#ended && this.#chunks ? this.#joined(this.#chunks) : undefined;
  }

  sendTo(target: ClientRequest): void {
    const chunks = this.#chunks ?? [];
    if (this.#ended) return void target.end(chunks.length > 0 ? this.#joined(chunks) : undefined);
    this.#target = target;
    if (chunks.length === 0) target.flushHeaders();
    for (const chunk of chunks) target.write(chunk);
    target.on("drain", () => this.#target === target && this.#request.resume());
    this.#read();
  }

  /** Stops sending, until the next `sendTo`. */
  hold(): void {
    if (this.#ended) return;
    this.#target = undefined;
    this.#request.pause();
  }

  /** No repeat will come. */
  forget(): void {
    this.#chunks = undefined;
  }

  discard(): void {
    if (this.#ended) return;
    this.#target?.destroy();
    this.#request.removeAllListeners("data");
    discardBody(this.#request);
  }

  #joined(chunks: Buffer[]): Buffer {
    return chunks.length === 1 ? chunks[0] : Buffer.concat(chunks);
  }

  #read(): void {
    if (!this.#reading) this.#request.on("data", (chunk) => this.#take(chunk)).once("end", () => this.#end());
    this.#reading = true;
    this.#request.resume();
  }

  #take(chunk: Buffer): void {
    this.#chunks?.push(chunk);
    this.#bytes += chunk.length;
    const isLong = this.#bytes > this.#keptBytesMax;
    if (this.#target) {
      if (isLong) this.forget();
      if (!this.#target.write(chunk)) this.#request.pause();
    } else if (isLong) {
      this.#request.pause();
      this.#onProgress?.();
    }
  }

  #end(): void {
    this.#ended = true;
    this.#target?.end();
    this.#onProgress?.();
  }
}
