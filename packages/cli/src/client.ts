import { once } from "node:events";
import { readFileSync } from "node:fs";
import { request as httpRequest, type IncomingMessage } from "node:http";
import { request as httpsRequest } from "node:https";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";
import { getCACertificates } from "node:tls";
import { DEFAULT_TIMEOUT_SECONDS } from "./arguments.ts";
import { type Credentials, findCredentials } from "./credentials.ts";
import { CliError } from "./errors.ts";

export const ID_LENGTH = 20;
/** A shorter word is more likely a misspelt name. */
const SNAPSHOT_PREFIX = /^[a-z0-9]{4,19}$/;
const WENT_AWAY = "The server went away before it had finished. Try again when it is back.";
const WHERE = "Check the URL, which is VARVE_URL or else what 'varve auth' was given.";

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

export interface Snapshot {
  readonly snapshotID: string;
  readonly names: readonly string[];
  readonly sandboxID?: string;
  readonly createdAt: string;
  readonly image: string;
  readonly cpuCount: number;
  readonly memoryMB: number;
  readonly memory: boolean;
  readonly safety: Safety;
}

export interface JobListeners {
  readonly onProgress?: (progress: { label: string; doneBytes?: number; totalBytes?: number }) => void;
  readonly onItem?: (item: unknown) => void;
}

export const segment = encodeURIComponent;

function certificatesFor({ url, caFile }: Credentials): string[] | undefined {
  if (url.protocol !== "https:") return undefined;
  if (!caFile) return [...getCACertificates(), ...getCACertificates("system")];
  try {
    return [readFileSync(caFile, "utf8")];
  } catch (cause) {
    const { code } = cause as NodeJS.ErrnoException;
    throw new CliError(`Cannot read the certificate ${caFile} (${code}). See VARVE_CA_FILE and 'varve auth'.`, {
      cause,
    });
  }
}

function mendFor(code: string, { protocol }: URL): string {
  if (code === "ERR_TLS_CERT_ALTNAME_INVALID") return "Its certificate is for another name. Use that in the URL.";
  if (code === "CERT_HAS_EXPIRED") return "Its certificate has expired, and needs renewing.";
  if (/CERT|SIGNATURE/.test(code)) return "Name its certificate with 'varve auth --ca-file', or in VARVE_CA_FILE.";
  if (/EPROTO|ERR_SSL/.test(code)) return "It does not speak TLS. Use http:// in the URL.";
  if (code === "ECONNRESET" && protocol === "http:") return "It hung up. If it speaks TLS, use https:// in the URL.";
  return "Start 'varve serve', or name another server with 'varve auth' or VARVE_URL.";
}

const missingNodesOf = ({ headers }: IncomingMessage): string[] =>
  headers["x-varve-missing-nodes"]?.toString().split(",") ?? [];

function warnOfMissing(nodes: readonly string[] = []): void {
  if (nodes.length > 0)
    console.error(`varve: this lacks nodes that did not answer: ${nodes.join(", ")}. See 'varve node ls'.`);
}

function onlyMatch(prefix: string, ids: readonly string[]): string | undefined {
  const matches = [...new Set(ids)].filter((id) => prefix !== "" && id.startsWith(prefix));
  if (matches.length <= 1) return matches[0];
  throw new CliError(`"${prefix}" could be ${matches.slice(0, 3).join(" or ")}. Give more of the ID.`);
}

/** A server's control plane. */
export class Client {
  readonly url: URL;
  /** What a server with TLS is checked against. */
  readonly ca: string[] | undefined;
  readonly #headers: Record<string, string>;

  constructor(credentials: Credentials = findCredentials()) {
    const { url, key, team } = credentials;
    this.url = url;
    this.ca = certificatesFor(credentials);
    this.#headers = { "x-api-key": key, ...(team && { "x-team-id": team }) };
  }

  async call<Result = undefined>(method: string, path: string, body?: object): Promise<Result> {
    return this.#read(await this.#send(method, path, body));
  }

  /** For a list with no pages. A gateway names the nodes that did not answer. */
  async gather<Item>(path: string): Promise<{ items: Item[]; missingNodes: string[] }> {
    const response = await this.#send("GET", path);
    return { items: await this.#read<Item[]>(response), missingNodes: missingNodesOf(response) };
  }

  /** Gathers every page. */
  async list<Item>(path: string, query: Record<string, string | undefined> = {}): Promise<Item[]> {
    const items: Item[] = [];
    const missing = new Set<string>();
    let nextToken: string | undefined;
    do {
      const given = Object.entries({ ...query, nextToken }).filter((pair): pair is [string, string] =>
        Boolean(pair[1]),
      );
      const response = await this.#send("GET", `${path}?${new URLSearchParams(given)}`);
      for (const node of missingNodesOf(response)) missing.add(node);
      items.push(...(await this.#read<Item[]>(response)));
      nextToken = response.headers["x-next-token"]?.toString();
    } while (nextToken);
    warnOfMissing([...missing]);
    return items;
  }

  async job<Result>(path: string, body: object, { onProgress, onItem }: JobListeners = {}): Promise<Result> {
    type Line = {
      progress?: { label: string };
      item?: unknown;
      result?: Result & { missingNodes?: string[] };
      error?: { message: string };
    };
    const response = await this.#send("POST", path, body);
    const lines = createInterface({ input: response });
    response.once("error", () => lines.close());
    lines.on("error", () => {});
    for await (const line of lines) {
      const { progress, item, result, error } = this.#parse(line, response) as Line;
      if (error) throw new CliError(error.message);
      warnOfMissing(result?.missingNodes);
      if (result !== undefined) return result;
      if (progress) onProgress?.(progress);
      if (item) onItem?.(item);
    }
    throw new CliError(WENT_AWAY, { isAway: true });
  }

  /** Gives the one sandbox whose ID starts with `prefix`. */
  async sandboxId(prefix: string): Promise<string> {
    if (prefix.length >= ID_LENGTH) return prefix;
    const found = await this.call<SandboxConnection[]>("GET", `/v2/sandboxes?idPrefix=${segment(prefix)}`);
    const id = onlyMatch(
      prefix,
      found.map(({ sandboxID }) => sandboxID),
    );
    if (!id) throw new CliError(`The sandbox "${prefix}" was not found. See 'varve ls'.`);
    return id;
  }

  /** Does `work` on a template or a snapshot. What names none is tried as the start of an ID. */
  async withSnapshot<Result>(reference: string, work: (reference: string) => Promise<Result>): Promise<Result> {
    try {
      return await work(reference);
    } catch (error) {
      if (!(error instanceof CliError && error.status === 404 && SNAPSHOT_PREFIX.test(reference))) throw error;
      const all = await Promise.all(["/varve/templates", "/snapshots"].map((path) => this.list<Snapshot>(path)));
      const id = onlyMatch(
        reference,
        all.flat().map(({ snapshotID }) => snapshotID),
      );
      if (!id) throw error;
      return work(id);
    }
  }

  async snapshotId(reference: string): Promise<string> {
    const read = (exact: string): Promise<Snapshot> => this.call("GET", `/snapshots/${segment(exact)}`);
    return (await this.withSnapshot(reference, read)).snapshotID;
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
      headers: { ...this.#headers, ...(body && { "content-type": "application/json" }) },
      ca: this.ca,
    });
    let response: IncomingMessage;
    try {
      [response] = await once(request.end(body && JSON.stringify(body)), "response");
    } catch (cause) {
      const { message, code = message } = cause as NodeJS.ErrnoException;
      throw new CliError(`Cannot reach ${this.url.origin} (${code}). ${mendFor(code, this.url)}`, {
        cause,
        isAway: true,
      });
    }
    request.on("error", () => {});
    const { statusCode: status = 0 } = response;
    if (status < 300) return response;
    const refusal = await this.#read<{ message?: unknown } | undefined>(response);
    const message = typeof refusal?.message === "string" ? refusal.message : `The server answered ${status}. ${WHERE}`;
    const mend = status === 401 ? " The key is VARVE_API_KEY, or else what 'varve auth' was given." : "";
    throw new CliError(message + mend, { status, isAway: status >= 502 && status <= 504 });
  }

  async #read<Result>(response: IncomingMessage): Promise<Result> {
    const body = await text(response).catch((cause) => {
      throw new CliError(WENT_AWAY, { cause, isAway: true });
    });
    return (body === "" ? undefined : this.#parse(body, response)) as Result;
  }

  #parse(body: string, { statusCode }: IncomingMessage): unknown {
    try {
      return JSON.parse(body);
    } catch (cause) {
      throw new CliError(`What answers at ${this.url.origin}, with ${statusCode}, is not Varve. ${WHERE}`, { cause });
    }
  }
}
