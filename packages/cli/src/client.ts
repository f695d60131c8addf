import { once } from "node:events";
import { request as httpRequest, type IncomingMessage } from "node:http";
import { request as httpsRequest } from "node:https";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";
import { keyFromEnvironment, storedKey } from "./api-key.ts";
import { DEFAULT_DATA_DIRECTORY } from "./arguments.ts";
import { CliError } from "./errors.ts";

const DEFAULT_URL = "http://127.0.0.1:8000";
const ID_LENGTH = 20;
export const DEFAULT_TIMEOUT_SECONDS = 300;

export interface Safety {
  readonly powerLoss: boolean;
  readonly nodeLoss: boolean;
  readonly published: boolean;
  readonly problem?: string;
}

export interface SandboxConnection {
  readonly sandboxID: string;
  readonly envdAccessToken?: string;
  readonly trafficAccessToken?: string;
}

export interface JobListeners {
  readonly onProgress?: (progress: { label: string; doneBytes?: number; totalBytes?: number }) => void;
  readonly onItem?: (item: unknown) => void;
}

export const segment = encodeURIComponent;

function parseJson(body: string, url: URL): unknown {
  try {
    return JSON.parse(body);
  } catch (cause) {
    throw new CliError(`What answers at ${url.origin} is not Varve. Check VARVE_URL.`, { cause });
  }
}

/** The control plane of the server at `VARVE_URL`. */
export class Client {
  readonly url: URL;
  readonly #key: string;

  constructor() {
    const address = process.env.VARVE_URL?.trim() || DEFAULT_URL;
    const url = URL.parse(address.includes("://") ? address : `http://${address}`);
    if (!url || !/^https?:$/.test(url.protocol)) throw new CliError(`Set VARVE_URL to a URL such as ${DEFAULT_URL}.`);
    // The stored key is for this machine's server, and goes to no other.
    const isLocal = ["127.0.0.1", "localhost", "[::1]"].includes(url.hostname);
    const key =
      keyFromEnvironment() ?? (isLocal ? storedKey(process.env.VARVE_DATA_DIR || DEFAULT_DATA_DIRECTORY) : undefined);
    if (!key) throw new CliError("Set VARVE_API_KEY to the server's key, as 'varve serve' says at its start.");
    this.url = url;
    this.#key = key;
  }

  async call<Result = undefined>(method: string, path: string, body?: object): Promise<Result> {
    const answer = await text(await this.#send(method, path, body));
    return (answer === "" ? undefined : parseJson(answer, this.url)) as Result;
  }

  /** Gathers every page. */
  async list<Item>(path: string, query: Record<string, string | undefined> = {}): Promise<Item[]> {
    const items: Item[] = [];
    let nextToken: string | undefined;
    do {
      const given = Object.entries({ ...query, nextToken }).filter((pair): pair is [string, string] =>
        Boolean(pair[1]),
      );
      const response = await this.#send("GET", `${path}?${new URLSearchParams(given)}`);
      items.push(...(parseJson(await text(response), this.url) as Item[]));
      nextToken = response.headers["x-next-token"]?.toString();
    } while (nextToken);
    return items;
  }

  async job<Result>(path: string, body: object, { onProgress, onItem }: JobListeners = {}): Promise<Result> {
    type Line = { progress?: { label: string }; item?: unknown; result?: Result; error?: { message: string } };
    const response = await this.#send("POST", path, body);
    const lines = createInterface({ input: response });
    response.once("error", () => lines.close());
    lines.on("error", () => {});
    for await (const line of lines) {
      const { progress, item, result, error } = parseJson(line, this.url) as Line;
      if (error) throw new CliError(error.message);
      if (result !== undefined) return result;
      if (progress) onProgress?.(progress);
      if (item) onItem?.(item);
    }
    throw new CliError("The server went away before it had finished. Try again when it is back.");
  }

  /** Gives the one sandbox whose ID starts with `prefix`. */
  async sandboxId(prefix: string): Promise<string> {
    if (prefix.length >= ID_LENGTH) return prefix;
    const ids = (await this.list<SandboxConnection>("/v2/sandboxes")).map((sandbox) => sandbox.sandboxID);
    const matches = prefix === "" ? [] : ids.filter((id) => id.startsWith(prefix));
    if (matches.length === 1) return matches[0];
    if (matches.length === 0) throw new CliError(`The sandbox "${prefix}" was not found. See 'varve ls'.`);
    throw new CliError(`"${prefix}" could be ${matches.slice(0, 3).join(" or ")}. Give more of the ID.`);
  }

  /** Resumes the sandbox if it is paused, and gives it at least five more minutes. */
  async connect(prefix: string): Promise<SandboxConnection> {
    const path = `/v2/sandboxes/${segment(await this.sandboxId(prefix))}/connect`;
    return this.call("POST", path, { timeout: DEFAULT_TIMEOUT_SECONDS });
  }

  /** Not `fetch`, which gives up on an answer after five minutes. */
  async #send(method: string, path: string, body?: object): Promise<IncomingMessage> {
    const request = (this.url.protocol === "https:" ? httpsRequest : httpRequest)(this.url, {
      method,
      path: this.url.pathname.replace(/\/$/, "") + path,
      headers: { "x-api-key": this.#key, ...(body && { "content-type": "application/json" }) },
    });
    let response: IncomingMessage;
    try {
      [response] = await once(request.end(body && JSON.stringify(body)), "response");
    } catch (cause) {
      const { code, message } = cause as NodeJS.ErrnoException;
      throw new CliError(
        `Cannot reach ${this.url.origin} (${code ?? message}). Start 'varve serve', or set VARVE_URL.`,
        { cause },
      );
    }
    request.on("error", () => {});
    const { statusCode: status = 0 } = response;
    if (status < 300) return response;
    const { message } = parseJson(await text(response), this.url) as { message?: string };
    throw new CliError(message ?? `The server answered ${status}.`, { status });
  }
}
