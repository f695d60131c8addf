import { Agent, type ClientRequest, type ClientRequestArgs } from "node:http";
import type { Duplex } from "node:stream";
import type { Guest } from "@varve/runtime";
import { connectTo } from "./target.ts";

/** Below the idle limit of common servers, and short because some serve one connection at a time. */
const IDLE_MS = 1000;
const IDLE_CONNECTIONS_MAX = 64;

/** HTTP connections to one guest. It lives no longer than the connection to that guest's agent. */
export class GuestHttpAgent extends Agent {
  readonly #guest: Guest;
  readonly #sandboxId: string;
  readonly #idle = new WeakMap<Duplex, () => void>();

  constructor(guest: Guest, sandboxId: string, keepAlive: boolean) {
    super({ keepAlive, maxFreeSockets: IDLE_CONNECTIONS_MAX });
    this.#guest = guest;
    this.#sandboxId = sandboxId;
  }

  override createConnection(
    options: ClientRequestArgs,
    done?: (error: Error | null, stream: Duplex) => void,
  ): undefined {
    connectTo(this.#guest, this.#sandboxId, Number(options.port)).then(
      // Node's client counts on both, as a socket has them.
      (stream) => done?.(null, Object.assign(stream, { allowHalfOpen: false, ref: () => stream })),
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
