import { type CallOptions, type Client, ConnectError, createClient } from "@connectrpc/connect";
import { createGrpcTransport, Http2SessionManager } from "@connectrpc/connect-node";
import { RuntimeError } from "@varve/runtime";
import { type ClusterAccess, TOKEN_HEADER } from "../access.ts";
import { type Binding, bindingSchema, type Needs } from "../records.ts";
import { Scheduler as Service } from "./gen/scheduler_pb.ts";
import { ERROR_TRAILER } from "./grpc-server.ts";
import { isRefusal, type KnownNode, type Scheduler } from "./scheduler.ts";

/** Longer than a scheduler waits for etcd. */
const CALL_MS = 7000;
const PING = { pingIntervalMs: 5000, pingTimeoutMs: 3000 };

interface Remote {
  readonly url: string;
  readonly sessions: Http2SessionManager;
  readonly client: Client<typeof Service>;
}

/** Calls one of several schedulers, and stays with it until it fails. */
export class RemoteScheduler implements Scheduler {
  readonly #remotes: Remote[];
  readonly #options: CallOptions;
  #current: number;

  constructor(urls: readonly string[], { token, ca }: ClusterAccess) {
    if (urls.length === 0 || !urls.every((url) => /^https?:$/.test(URL.parse(url)?.protocol ?? ""))) {
      throw new RuntimeError("BAD_REQUEST", "--scheduler takes addresses such as http://10.0.0.1:9090.");
    }
    this.#remotes = urls.map((url) => {
      const sessions = new Http2SessionManager(url, PING, { ca });
      return {
        url,
        sessions,
        client: createClient(Service, createGrpcTransport({ baseUrl: url, sessionManager: sessions })),
      };
    });
    this.#options = { headers: { [TOKEN_HEADER]: token }, timeoutMs: CALL_MS };
    this.#current = Math.floor(Math.random() * urls.length);
  }

  async schedule(
    needs: Needs,
    { exclude }: { readonly exclude: readonly string[] },
  ): Promise<{ id: string; url: string }> {
    const layers = needs.layers.map(({ digest, size }) => ({ digest, size: BigInt(size) }));
    const request = { memoryMib: needs.memoryMiB, vmm: needs.vmm, layers, exclude: [...exclude] };
    const { id, url } = await this.#call((client) => client.schedule(request, this.#options));
    return { id, url };
  }

  async lookUp(sandboxId: string): Promise<Binding | undefined> {
    const { binding } = await this.#call((client) => client.lookUp({ sandboxId }, this.#options));
    const shelvedUntil = binding?.shelvedUntil === undefined ? undefined : Number(binding.shelvedUntil);
    return binding && bindingSchema.parse({ ...binding, shelvedUntil });
  }

  async listNodes(): Promise<KnownNode[]> {
    const { nodes } = await this.#call((client) => client.listNodes({}, this.#options));
    return nodes.map(({ id, name, url, alive, draining, fenced }) => ({ id, name, url, alive, draining, fenced }));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    for (const { sessions } of this.#remotes) sessions.abort();
  }

  async #call<T>(call: (client: Client<typeof Service>) => Promise<T>): Promise<T> {
    const first = this.#current;
    for (let tried = 0; ; tried++) {
      const index = (first + tried) % this.#remotes.length;
      const { url, client } = this.#remotes[index];
      try {
        return await call(client);
      } catch (cause) {
        const { metadata, rawMessage } = ConnectError.from(cause);
        const code = metadata.get(ERROR_TRAILER);
        if (isRefusal(code)) throw new RuntimeError(code, rawMessage);
        // Also one that answers, but lacks etcd or has another token. That must not look like the client's fault.
        if (this.#current === index) this.#current = (index + 1) % this.#remotes.length;
        if (tried + 1 < this.#remotes.length) continue;
        const message = code
          ? rawMessage
          : `The scheduler at ${url} does not answer (${rawMessage}). Running sandboxes go on. Try again when it is back.`;
        throw new RuntimeError("CLUSTER_UNAVAILABLE", message, { cause });
      }
    }
  }
}
