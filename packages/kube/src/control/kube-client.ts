import { Agent, type RequestOptions } from "node:https";
import type { KubeConfig } from "@kubernetes/client-node";
import { causeOf, exchange, type Mandate } from "../http.ts";
import { type Address, type Kind, type KubeObject, pathOf } from "./objects.ts";

const TIMEOUT_MS = 30_000;

export class KubeError extends Error {
  readonly code = "KUBE_REQUEST_FAILED";
  /** 0 if no answer came, in which case a write may still have happened. */
  readonly status: number;

  constructor(status: number, message: string) {
    super(message);
    this.status = status;
  }
}

export const isKubeStatus = (error: unknown, ...statuses: number[]): error is KubeError =>
  error instanceof KubeError && statuses.includes(error.status);

/** Plain JSON with the library's credentials. Its generated clients rename fields and drop those that they do not know. */
export class KubeClient implements Disposable {
  readonly config: KubeConfig;
  readonly #server: URL;
  readonly #mandate: Mandate | undefined;
  /** The library's own agent makes a TLS handshake for each request. */
  readonly #agent: Agent | undefined;

  constructor(config: KubeConfig, mandate?: Mandate) {
    const cluster = config.getCurrentCluster();
    if (!cluster) throw new KubeError(0, "The kubeconfig has no current cluster. Set its current-context.");
    this.config = config;
    this.#server = new URL(cluster.server);
    this.#mandate = mandate;
    this.#agent = this.#server.protocol === "https:" && !cluster.proxyUrl ? new Agent({ keepAlive: true }) : undefined;
  }

  async request<Result>(method: string, path: string, body?: unknown, type = "application/json"): Promise<Result> {
    const options: RequestOptions = { method, headers: { accept: "application/json", "content-type": type } };
    await this.config.applyToHTTPSOptions(options);
    this.#mandate?.check();
    const transport = { agent: this.#agent ?? options.agent, timeout: TIMEOUT_MS, signal: this.#mandate?.signal };
    const reply = await exchange(this.#server, path, { ...options, ...transport }, body).catch((cause) => {
      throw new KubeError(0, `Cannot reach Kubernetes at ${this.#server.origin} (${causeOf(cause)}).`);
    });
    if (reply.status < 300 && reply.body !== undefined) return reply.body as Result;
    const { message = `Kubernetes answered ${reply.status}.` } = (reply.body ?? {}) as { message?: string };
    throw new KubeError(reply.status, message);
  }

  /** Asks the server, and no cache. */
  async get<Item extends KubeObject>(kind: Kind<Item>, address: Address): Promise<Item | undefined> {
    try {
      return await this.request<Item>("GET", pathOf(kind, address));
    } catch (error) {
      if (isKubeStatus(error, 404)) return undefined;
      throw error;
    }
  }

  [Symbol.dispose](): void {
    this.#agent?.destroy();
  }
}
