import { Agent, type ClientRequest, type ClientRequestArgs } from "node:http";
import type { Duplex } from "node:stream";
import { connect as connectTls } from "node:tls";
import type { Guest } from "@varve/runtime";
import type { SandboxAccess } from "../envd/sandboxes.ts";
import { connectTo } from "./target.ts";

/** Below the idle limit of common servers, and short because some serve one connection at a time. */
const IDLE_MS = 1000;
const IDLE_CONNECTIONS_MAX = 64;

/** What Node's client counts on in a socket. Without `destroySoon` it would wake the guest only to say goodbye. */
const plain = (stream: Duplex): Duplex =>
  Object.assign(stream, { allowHalfOpen: false, ref: () => stream, destroySoon: () => stream.destroy() });

/** The connection never leaves the guest, so its certificate has nothing to prove. Some servers want a name. */
const encrypted = (stream: Duplex): Duplex =>
  connectTls({
    socket: plain(stream),
    servername: "localhost",
    rejectUnauthorized: false,
    ALPNProtocols: ["http/1.1"],
  });

/** HTTP connections to one guest. It lives no longer than the connection to that guest's agent. */
export class GuestHttpAgent extends Agent {
  readonly #guest: Guest;
  readonly #sandbox: SandboxAccess;
  readonly #isPooled: boolean;
  readonly #idle = new WeakMap<Duplex, () => void>();

  constructor(guest: Guest, sandbox: SandboxAccess, keepAlive: boolean) {
    super({ keepAlive, maxFreeSockets: IDLE_CONNECTIONS_MAX });
    this.#isPooled = keepAlive;
    this.#guest = guest;
    this.#sandbox = sandbox;
  }

  override createConnection(
    options: ClientRequestArgs,
    done?: (error: Error | null, stream: Duplex) => void,
  ): undefined {
    const port = Number(options.port);
    const wrap = this.#sandbox.httpsPorts?.includes(port) ? encrypted : plain;
    // Only requests that can be sent again use connections that are kept.
    connectTo(this.#guest, this.#sandbox.id, port, this.#isPooled).then(
      (stream) => done?.(null, wrap(stream)),
      (error) => done?.(error, undefined as never),
    );
    return undefined;
  }

  override keepSocketAlive(socket: Duplex): boolean {
    const destroy = (): void => void socket.destroy();
    const timer = setTimeout(destroy, IDLE_MS).unref();
    socket.on("data", destroy);
    this.#idle.set(socket, () => {
      clearTimeout(timer);
      socket.off("data", destroy);
    });
    return !socket.readableEnded;
  }

  override reuseSocket(socket: Duplex, request: ClientRequest): void {
    this.#idle.get(socket)?.();
    super.reuseSocket(socket, request);
  }
}
