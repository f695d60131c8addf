// Which sandbox and port a request is for.
import type { IncomingMessage } from "node:http";
import { SandboxHttpError } from "./errors.ts";
import { headerOf } from "./http.ts";
import { AGENTENV_ID_HEADER, ENVD_PORT, ID_HEADERS, PORT_HEADERS } from "./wire.ts";

const SANDBOX_HOST = /^(\d{1,5})-([a-z0-9]+)\./;
/** A shorter label that names no sandbox is more likely the server's own name. */
const SANDBOX_ID_LENGTH_MIN = 16;
const PROXY_PREFIX = /^\/proxy(?:\/|$|(?=\?))/;
const FILES_PATH = /^\/files(?:\?|$)/;

interface Finder {
  find(id: string): unknown;
}

export interface Route {
  /** A signed URL has none: only its signature tells. */
  readonly sandboxId?: string;
  readonly port: number;
  /** The path and the query, as they were sent. */
  readonly url: string;
}

const firstOf = (request: IncomingMessage, names: readonly string[]): string | undefined =>
  names.map((name) => headerOf(request, name)).find(Boolean);

function matchHost(request: IncomingMessage, sandboxes: Finder): { port: string; id: string } | undefined {
  const [, port, id] = SANDBOX_HOST.exec(request.headers.host?.toLowerCase() ?? "") ?? [];
  return id && (id.length >= SANDBOX_ID_LENGTH_MIN || sandboxes.find(id)) ? { port, id } : undefined;
}

export function isForSandbox(request: IncomingMessage, sandboxes: Finder): boolean {
  const url = request.url ?? "";
  return (
    Boolean(firstOf(request, ID_HEADERS) || matchHost(request, sandboxes)) ||
    PROXY_PREFIX.test(url) ||
    FILES_PATH.test(url)
  );
}

/** E2B's SDKs count on E2B's replies even under `/proxy`, so only the header tells whose client this is. */
export function isFromAgentEnv(request: IncomingMessage): boolean {
  return ID_HEADERS.find((name) => headerOf(request, name)) === AGENTENV_ID_HEADER;
}

export function parsePort(text: string | undefined, what: string): number {
  const port = /^\d{1,5}$/.test(text ?? "") ? Number(text) : 0;
  if (port < 1 || port > 65535) throw new SandboxHttpError(400, `${what} must be a port from 1 to 65535.`);
  return port;
}

export function routeOf(request: IncomingMessage, sandboxes: Finder): Route {
  const url = request.url ?? "";
  if (!url.startsWith("/")) throw new SandboxHttpError(400, "The request's target must be a path.");
  const host = matchHost(request, sandboxes);
  const sandboxId = firstOf(request, ID_HEADERS);
  if (sandboxId) {
    const port = parsePort(firstOf(request, PORT_HEADERS) ?? host?.port, "The header E2b-Sandbox-Port");
    return { sandboxId, port, url: host ? url : url.replace(PROXY_PREFIX, "/") };
  }
  if (host) return { sandboxId: host.id, port: parsePort(host.port, "The start of the host's name"), url };
  if (FILES_PATH.test(url)) return { port: ENVD_PORT, url };
  throw new SandboxHttpError(400, "Name a sandbox with the headers E2b-Sandbox-Id and E2b-Sandbox-Port.");
}

export function splitUrl(url: string): { path: string; query: URLSearchParams } {
  const [path] = url.split("?", 1);
  return { path, query: new URLSearchParams(url.slice(path.length + 1)) };
}
