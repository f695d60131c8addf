import type { Dispatcher } from "undici";
import { collect } from "../oci/content.ts";
import { PEER_PATH, type PeerRequest, type PeerSettings, type PeerStatistics } from "./protocol.ts";

const TIMEOUT_MS = 1000;
/** One late answer is mostly a busy moment, and while a peer rests the origin is read twice. */
const REST_MS_MIN = 1000;
const REST_MS_MAX = 600_000;
const REST_GROWTH = 8;
/** A request behind others of the same peer's may take this many timeouts, as long as those are answered. */
const TIMEOUTS_MAX = 3;
const PING_MS = 10_000;
/** A peer that has served this long since its last rest starts with a clean record. */
const FORGIVEN_MS = 60_000;
/** It lacks the chunks, does not know the layer, or is busy. None of these is a fault. */
const DECLINED = 204;

export interface PeerContext {
  readonly settings: Omit<PeerSettings, "peers">;
  readonly dispatcher: Promise<Dispatcher>;
  readonly statistics: PeerStatistics;
}

/** Another node. After one failure no read waits for it again, until it has rested and answered a ping. */
export class Peer {
  readonly id: string;
  readonly url: string;
  /** Until then it is asked only for what it has. */
  fetchesFrom = 0;
  readonly #context: PeerContext;
  #failed = new AbortController();
  #restMs = REST_MS_MIN;
  #restsUntil = 0;
  #backAt = 0;
  #answers = 0;

  constructor(id: string, url: string, context: PeerContext) {
    this.id = id;
    this.url = url;
    this.#context = context;
  }

  isUsable(): boolean {
    if (!this.#failed.signal.aborted) return true;
    if (performance.now() >= this.#restsUntil) void this.#ping();
    return false;
  }

  /** Gives `length` bytes that are not yet verified, or `undefined`. It never rejects. */
  async ask(request: PeerRequest, length: number): Promise<Buffer | undefined> {
    // One failure also ends the other requests that wait for this peer.
    const failed = this.#failed.signal;
    try {
      return await this.#exchange(request, length, failed);
    } catch {
      if (failed.aborted) return undefined;
      this.#context.statistics.failures++;
      if (performance.now() - this.#backAt > FORGIVEN_MS) this.#restMs = REST_MS_MIN;
      this.#rest();
      // The origin may be to blame, and then what the peer has is all the more wanted. A ping will tell.
      if (request.ask === "fetch") [this.fetchesFrom, this.#restsUntil] = [this.#restsUntil, 0];
      return undefined;
    }
  }

  /** Says that it sent bytes which were not the layer's. */
  distrust(): void {
    this.#context.statistics.forgeries++;
    this.#restMs = REST_MS_MAX;
    this.#rest();
  }

  #rest(): void {
    this.#failed.abort();
    this.#restsUntil = performance.now() + this.#restMs;
    this.#restMs = Math.min(REST_MS_MAX, REST_GROWTH * this.#restMs);
  }

  async #ping(): Promise<void> {
    this.#restsUntil = Number.POSITIVE_INFINITY;
    try {
      await this.#exchange({ ask: "ping" }, 0);
      this.#failed = new AbortController();
      this.#backAt = performance.now();
    } catch {
      this.#restsUntil = performance.now() + PING_MS;
    }
  }

  async #exchange(request: PeerRequest, length: number, signal?: AbortSignal): Promise<Buffer | undefined> {
    const { headers, timeoutMs = TIMEOUT_MS } = this.#context.settings;
    const dispatcher = await this.#context.dispatcher;
    const late = new AbortController();
    let [answers, timeouts] = [this.#answers, 0];
    const check = (): void => {
      if (this.#answers === answers || ++timeouts === TIMEOUTS_MAX) late.abort();
      answers = this.#answers;
    };
    // After a stall of this thread timers run first, and the answer may be waiting in the socket.
    using _clock = setInterval(() => setImmediate(check), request.ask === "fetch" ? 2 * timeoutMs : timeoutMs);
    const either = AbortSignal.any(signal ? [late.signal, signal] : [late.signal]);
    const exchange = async (): Promise<Buffer | undefined> => {
      const { statusCode, body } = await dispatcher.request({
        origin: new URL(this.url).origin,
        path: PEER_PATH,
        method: "POST",
        headers: { ...headers, "content-type": "application/json" },
        body: JSON.stringify(request),
        signal: either,
      });
      const bytes = await collect(body, length, "A peer's answer");
      if (statusCode === DECLINED) return undefined;
      if (statusCode !== 200 || bytes.length !== length) throw new Error(`The peer answered HTTP ${statusCode}.`);
      this.#answers++;
      return bytes;
    };
    either.throwIfAborted();
    // undici heeds a signal only once it has connected.
    const { promise, resolve, reject } = Promise.withResolvers<Buffer | undefined>();
    either.addEventListener("abort", reject);
    exchange().then(resolve, reject);
    return await promise.finally(() => either.removeEventListener("abort", reject));
  }
}
