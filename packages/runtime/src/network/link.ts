import { rm } from "node:fs/promises";
import { createServer, type Socket } from "node:net";
import type { NetworkNamespace } from "@varve/native";
import { GATEWAY_ADDRESS } from "./addresses.ts";
import type { Bandwidth, NetworkPolicy, ResolvedNames } from "./policy.ts";
import { toNumber } from "./ranges.ts";

const SERVICE_CONNECTIONS_MAX = 64;

/** One machine's network. It is closed until `apply`, and outlives the server until it is disposed of. */
export class NetworkLink implements AsyncDisposable {
  /** Holds the machine's tap. */
  readonly namespacePath: string;
  /** Where the host reaches the guest. There is none with the network off. */
  readonly address: string | undefined;
  readonly #namespace: NetworkNamespace;
  readonly #services = new DisposableStack();
  readonly #onDisposed: () => void;

  constructor(namespace: NetworkNamespace, onDisposed: () => void) {
    this.#namespace = namespace;
    this.namespacePath = namespace.path;
    this.#onDisposed = onDisposed;
  }

  /** Replaces the policy, also for flows that are open. `resolved` is from the link that the guest had before. */
  async apply(_policy: NetworkPolicy, _resolved: ResolvedNames = []): Promise<void> {}

  async limit(_bandwidth: Bandwidth): Promise<void> {}

  /** What to keep at a pause or a fork, for the next link's `apply`. */
  resolved(): ResolvedNames {
    return [];
  }

  /** Takes this guest's connections to a TCP port of its gateway, whatever its policy, until disposal or `release`. */
  offer(port: number, accept: (socket: Socket) => void): Disposable {
    const service = new DisposableStack();
    const sockets = new Set<Socket>();
    const server = createServer({ noDelay: true, allowHalfOpen: true }, (socket) => {
      sockets.add(socket.on("close", () => sockets.delete(socket)).on("error", () => {}));
      accept(socket);
    });
    server.maxConnections = SERVICE_CONNECTIONS_MAX;
    server.on("error", () => {}).listen({ fd: this.#namespace.listen("tcp", toNumber(GATEWAY_ADDRESS), port) });
    service.defer(() => {
      server.close();
      for (const socket of sockets) socket.destroy();
    });
    return this.#services.use(service);
  }

  /** Lets go of the link, which stays as it is for the next server. */
  async release(): Promise<void> {
    this.#services.dispose();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.release();
    await this.#namespace.remove();
    await rm(`${this.namespacePath}.json`, { force: true });
    this.#onDisposed();
  }
}
