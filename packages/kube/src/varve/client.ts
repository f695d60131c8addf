import { Agent as HttpAgent } from "node:http";
import { Agent as HttpsAgent } from "node:https";
import { EnvdClient } from "@varve/e2b-api/envd-client";
import { causeOf, exchange, type Mandate, type Reply } from "../http.ts";

/** A start, a pause or a snapshot may take minutes on a busy node. */
const TIMEOUT_MS = 600_000;

export interface VarveAddress {
  readonly url: URL;
  /** An admin key. */
  readonly key: string;
  /** The certificates that a server with TLS is checked against, in place of Node's. */
  readonly ca?: string[];
}

export interface Call {
  /** Acts as this namespace's team. Without one it acts as the admin. */
  readonly namespace?: string;
  readonly body?: object;
  readonly headers?: Record<string, string>;
}

export class VarveError extends Error {
  readonly code = "VARVE_REQUEST_FAILED";
  /** 0 if no answer came. */
  readonly status: number;
  readonly errorCode: string | undefined;

  constructor(status: number, message: string, errorCode?: string) {
    super(message);
    this.status = status;
    this.errorCode = errorCode;
  }
}

export const isVarveStatus = (error: unknown, ...statuses: number[]): error is VarveError =>
  error instanceof VarveError && statuses.includes(error.status);

/** For `catch`: these statuses give `undefined`. */
export const unless =
  (...statuses: number[]) =>
  (error: unknown): undefined => {
    if (!isVarveStatus(error, ...statuses)) throw error;
  };

/** The team `default` is the operator's own, and stays out of reach. No namespace has "_" in its name. */
export const teamOf = (namespace: string): string => (namespace === "default" ? "kube_default" : namespace);

export const segment = encodeURIComponent;

/** A server's or a gateway's API. */
export class VarveClient implements Disposable {
  readonly #address: VarveAddress;
  readonly #mandate: Mandate;
  readonly #agent: HttpAgent;

  constructor(address: VarveAddress, mandate: Mandate) {
    const { url, ca } = address;
    this.#address = address;
    this.#mandate = mandate;
    this.#agent =
      url.protocol === "https:" ? new HttpsAgent({ keepAlive: true, ca }) : new HttpAgent({ keepAlive: true });
  }

  async call<Result = undefined>(method: string, path: string, call: Call = {}): Promise<Result> {
    return (await this.#send(method, path, call)).body as Result;
  }

  /** Gathers every page. A gateway's list lacks what silent nodes have, so it proves nothing absent. */
  async list<Item>(path: string, query: Record<string, string> = {}, namespace?: string): Promise<Item[]> {
    const items: Item[] = [];
    let nextToken: string | undefined;
    do {
      const parameters = new URLSearchParams({ ...query, ...(nextToken && { nextToken }) });
      const { body, headers } = await this.#send("GET", `${path}?${parameters}`, { namespace });
      items.push(...(body as Item[]));
      nextToken = headers["x-next-token"]?.toString();
    } while (nextToken);
    return items;
  }

  /** Commands and files of a running sandbox, as its default user unless one is given. */
  envd({ sandboxID, envdAccessToken }: { sandboxID: string; envdAccessToken?: string }, user?: string): EnvdClient {
    this.#mandate.check();
    const { url, ca } = this.#address;
    return new EnvdClient({ url, ca, sandboxId: sandboxID, accessToken: envdAccessToken, user });
  }

  [Symbol.dispose](): void {
    this.#agent.destroy();
  }

  async #send(method: string, path: string, { namespace, body, headers: more }: Call): Promise<Reply> {
    this.#mandate.check();
    const { url, key } = this.#address;
    const headers = {
      ...more,
      "x-api-key": key,
      ...(namespace !== undefined && { "x-team-id": teamOf(namespace) }),
      ...(body && { "content-type": "application/json" }),
    };
    const options = { method, headers, agent: this.#agent, timeout: TIMEOUT_MS, signal: this.#mandate.signal };
    const reply = await exchange(url, path, options, body).catch((cause) => {
      throw new VarveError(0, `Cannot reach Varve at ${url.origin} (${causeOf(cause)}).`);
    });
    if (reply.status < 300) return reply;
    const refusal = (reply.body ?? {}) as { code?: number; message?: string; error_code?: string };
    // A 404 from a proxy in front of Varve must not pass for a sandbox that is gone.
    if (refusal.code !== reply.status || refusal.message === undefined)
      throw new VarveError(0, `What answers at ${url.origin}, with ${reply.status}, is not Varve.`);
    throw new VarveError(reply.status, refusal.message, refusal.error_code);
  }
}
