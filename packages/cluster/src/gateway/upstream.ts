import {
  Agent,
  type ClientRequest,
  request as httpRequest,
  type IncomingMessage,
  type RequestOptions,
} from "node:http";
import { Agent as TlsAgent } from "node:https";
import { isIP } from "node:net";
import type { Duplex } from "node:stream";
import { createSecureContext } from "node:tls";
import { urlToHttpOptions } from "node:url";
import { codeOf, messageOf } from "@varve/runtime/internal";

const CONNECT_MS = 3000;
const IDLE_CONNECTIONS_MAX = 256;
/** A guest's 64 KiB, and what its node adds. */
const HEADER_BYTES_MAX = 80 << 10;
const TICKS_PER_PROBE = 2;
const PROBE_MS = 20_000;

export interface Message {
  readonly method: string;
  readonly url: string;
  /** Names and values in turn. */
  readonly headers: readonly string[];
  /** Writes the body, and ends the request. */
  write(request: ClientRequest): void;
}

export interface Answer {
  readonly node: Upstream;
  readonly reply: IncomingMessage;
  /** If the node switched protocols. */
  readonly stream?: Duplex;
}

export class NoAnswer extends Error {
  /** Whether the node may have received the request. */
  readonly wasSent: boolean;
  /** The connection had been idle, and may have been closed before. */
  readonly wasIdle: boolean;

  constructor({ name }: Upstream, reason: string, wasSent = false, wasIdle = false) {
    super(`The node ${name} does not answer (${reason}).`);
    this.wasSent = wasSent;
    this.wasIdle = wasIdle;
  }
}

export interface UpstreamOptions {
  readonly ca?: string;
  /** How many calls of `tick` a node may be silent for. */
  readonly silentTicksMax: number;
  onCut(reason: string): void;
}

/** The connections to one node, and whether it answers. */
export class Upstream implements Disposable {
  readonly id: string;
  readonly name: string;
  readonly url: string;
  /** Its last connection or probe failed, so it gets only what no other node can do. */
  isSuspect = false;
  readonly #options: UpstreamOptions;
  readonly #agent: Agent;
  readonly #target: RequestOptions;
  readonly #sockets = new Set<Duplex>();
  readonly #connectFailures = new WeakSet<Error>();
  #open = 0;
  #ticks = 0;
  /** Since the first probe that it has not answered. */
  #silentTicks: number | undefined;
  #probing = false;

  constructor({ id, name, url }: Pick<Upstream, "id" | "name" | "url">, options: UpstreamOptions) {
    [this.id, this.name, this.url] = [id, name, url];
    this.#options = options;
    const { protocol, hostname, port } = urlToHttpOptions(new URL(url));
    const host = hostname ?? "";
    const pool = { keepAlive: true, maxFreeSockets: IDLE_CONNECTIONS_MAX };
    const secure = protocol === "https:";
    // The name is the node's, whatever `Host` the client gave.
    const tls = secure && {
      servername: isIP(host) ? "" : host,
      secureContext: createSecureContext({ ca: options.ca }),
    };
    const agent = tls ? new TlsAgent({ ...pool, ...tls }) : new Agent(pool);
    const connect = agent.createConnection.bind(agent);
    agent.createConnection = (...given) => this.#track(connect(...given) as Duplex, secure);
    this.#agent = agent;
    this.#target = { agent, protocol, host, port: port ?? (secure ? 443 : 80), maxHeaderSize: HEADER_BYTES_MAX };
  }

  get openRequests(): number {
    return this.#open;
  }

  /** Gives the head of the answer, or fails with `NoAnswer`. */
  send(message: Message): Promise<Answer> {
    if ((this.#silentTicks ?? 0) < this.#options.silentTicksMax) return this.#send(message);
    return Promise.reject(new NoAnswer(this, "it has been silent for some time"));
  }

  /** Neither TCP nor a stream's silence shows that a node is frozen, so one that is in use is asked. */
  tick(): void {
    if (this.#silentTicks !== undefined && ++this.#silentTicks === this.#options.silentTicksMax) {
      this.isSuspect = true;
      this.#cut("it does not answer");
    }
    const isDue =
      this.isSuspect || this.#silentTicks !== undefined || (this.#open > 0 && ++this.#ticks % TICKS_PER_PROBE === 0);
    if (isDue && !this.#probing) void this.#probe();
  }

  [Symbol.dispose](): void {
    for (const socket of this.#sockets) socket.destroy();
    this.#agent.maxFreeSockets = 0;
  }

  #send({ method, url: path, headers, write }: Message): Promise<Answer> {
    return new Promise((resolve, reject) => {
      const request = httpRequest({ ...this.#target, method, path, headers });
      this.#open++;
      request.on("close", this.#onClose).on("response", (reply) => resolve({ node: this, reply }));
      request.on("error", (error) => {
        const wasSent = !this.#connectFailures.has(error);
        reject(new NoAnswer(this, codeOf(error) ?? messageOf(error), wasSent, request.reusedSocket));
      });
      request.on("upgrade", (reply, stream, head) => {
        this.#open++;
        // Half a tunnel may go on after the other has ended.
        stream.allowHalfOpen = true;
        stream.on("error", () => {}).on("close", this.#onClose);
        if (head.length > 0) stream.unshift(head);
        resolve({ node: this, reply, stream });
      });
      write(request);
    });
  }

  readonly #onClose = (): void => void this.#open--;

  #track(socket: Duplex, secure: boolean): Duplex {
    const timer = setTimeout(
      () => socket.destroy(new Error(`no connection within ${CONNECT_MS / 1000} s`)),
      CONNECT_MS,
    );
    const onFailure = (error: Error): void => {
      this.#connectFailures.add(error);
      this.isSuspect = true;
    };
    this.#sockets.add(socket);
    socket.once("error", onFailure).once(secure ? "secureConnect" : "connect", () => {
      clearTimeout(timer);
      socket.off("error", onFailure);
    });
    return socket.once("close", () => {
      clearTimeout(timer);
      this.#sockets.delete(socket);
    });
  }

  async #probe(): Promise<void> {
    this.#probing = true;
    this.#silentTicks ??= 0;
    const headers = ["host", new URL(this.url).host];
    const write = (request: ClientRequest): void => void request.setTimeout(PROBE_MS, () => request.destroy()).end();
    const answer = await this.#send({ method: "HEAD", url: "/health", headers, write }).catch(() => undefined);
    this.#probing = false;
    this.isSuspect = answer?.reply.resume().statusCode !== 204;
    if (!answer) return;
    this.#silentTicks = undefined;
    if (answer.reply.statusCode === 503 && this.#open > 1) this.#cut("it is cut off from the cluster");
  }

  #cut(reason: string): void {
    this.#options.onCut(reason);
    for (const socket of this.#sockets) socket.destroy(new Error(reason));
  }
}
