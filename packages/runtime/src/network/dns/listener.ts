import { createSocket } from "node:dgram";
import { setMaxListeners } from "node:events";
import type { Socket } from "node:net";
import type { NetworkNamespace } from "@varve/native";
import { GATEWAY_ADDRESS } from "../addresses.ts";
import { serveAtGateway } from "../services.ts";
import { DNS_PORT, fitDatagram, framed, parseQuery, QUERY_BYTES_MAX, type Query, unframe } from "./messages.ts";
import type { Transport } from "./upstream.ts";

const QUERIES = { perSecond: 200, burst: 1000, waitingMax: 128 };
const TCP = { connectionsMax: 16, idleMs: 10_000, unsentBytesMax: 128 << 10 };

/** It never rejects. */
export type Responder = (query: Query, transport: Transport, stop: AbortSignal) => Promise<Buffer>;

/** One guest's name server. Its sockets are in the guest's namespace, so a flood fills no other guest's queue. */
export class DnsListener implements Disposable {
  readonly #respond: Responder;
  readonly #stop = new AbortController();
  readonly #resources: DisposableStack;
  #tokens = QUERIES.burst;
  #refilledAt = performance.now();
  #waiting = 0;

  constructor(namespace: NetworkNamespace, respond: Responder) {
    using resources = new DisposableStack();
    this.#respond = respond;
    setMaxListeners(0, this.#stop.signal);
    resources.use(serveAtGateway(namespace, DNS_PORT, TCP.connectionsMax, (socket) => this.#converse(socket)));
    const fd = namespace.listen("udp", GATEWAY_ADDRESS, DNS_PORT);
    const udp = resources.adopt(createSocket("udp4").bind({ fd }), (socket) => socket.close());
    udp.on("error", () => {});
    udp.on("message", async (bytes, { address, port }) => {
      const reply = port === 0 ? undefined : await this.#answer(bytes, "udp");
      // A guest that has stopped reading would have replies pile up here.
      if (reply && !this.#stop.signal.aborted && udp.getSendQueueCount() < QUERIES.waitingMax) {
        udp.send(reply, port, address);
      }
    });
    resources.defer(() => this.#stop.abort());
    this.#resources = resources.move();
  }

  [Symbol.dispose](): void {
    this.#resources.dispose();
  }

  async #converse(socket: Socket): Promise<void> {
    socket.setTimeout(TCP.idleMs, () => socket.destroy());
    try {
      for await (const bytes of unframe(socket, QUERY_BYTES_MAX)) {
        const reply = await this.#answer(bytes, "tcp");
        if (!reply || socket.writableLength > TCP.unsentBytesMax) break;
        socket.write(framed(reply));
      }
      socket.destroySoon();
    } catch {
      socket.destroy();
    }
  }

  /** Whatever is malformed or past the limits gets no reply. */
  async #answer(bytes: Buffer, transport: Transport): Promise<Buffer | undefined> {
    const query = this.#admits() ? parseQuery(bytes) : undefined;
    if (!query) return undefined;
    this.#waiting++;
    const reply = await this.#respond(query, transport, this.#stop.signal);
    this.#waiting--;
    return transport === "udp" ? fitDatagram(reply, query) : reply;
  }

  #admits(): boolean {
    const now = performance.now();
    this.#tokens = Math.min(QUERIES.burst, this.#tokens + ((now - this.#refilledAt) / 1000) * QUERIES.perSecond);
    this.#refilledAt = now;
    if (this.#tokens < 1 || this.#waiting >= QUERIES.waitingMax) return false;
    this.#tokens--;
    return true;
  }
}
