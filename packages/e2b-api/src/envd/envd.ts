// E2B's envd, which its SDKs expect on a port of the guest. It runs here, and calls the agent.
import type { Guest } from "@varve/runtime";
import { hasAccessToken, requireAccessToken, SignedUrl, userOf } from "./access.ts";
import { download } from "./download.ts";
import type { Entrance } from "./entrance.ts";
import { SandboxHttpError, sandboxNotFound } from "./errors.ts";
import { type Exchange, sendJson } from "./http.ts";
import { splitUrl } from "./route.ts";
import { Rpc } from "./rpc.ts";
import type { Logger, SandboxAccess, SandboxDirectory } from "./sandboxes.ts";
import { upload } from "./upload.ts";
import { PolledWatchers } from "./watchers.ts";

const METHODS: Record<string, readonly string[]> = {
  "/health": ["GET", "HEAD"],
  "/files": ["GET", "HEAD", "POST"],
  "/envs": ["GET"],
  "/metrics": ["GET"],
};
const PREFLIGHT_SECONDS = 7200;

async function metricsOf(guest: Guest): Promise<object> {
  const metrics = await guest.metrics();
  return {
    ts: Math.floor(Date.now() / 1000),
    cpu_count: metrics.cpuCount,
    cpu_used_pct: metrics.cpuUsedPercent,
    mem_total: metrics.memoryTotalBytes,
    mem_used: metrics.memoryUsedBytes,
    mem_cache: metrics.memoryCacheBytes,
    mem_total_mib: Math.floor(metrics.memoryTotalBytes / 2 ** 20),
    mem_used_mib: Math.floor(metrics.memoryUsedBytes / 2 ** 20),
    disk_used: metrics.diskUsedBytes,
    disk_total: metrics.diskTotalBytes,
  };
}

/** Any origin may ask, because nothing here is allowed by a cookie. True if the request was only that question. */
export function allowAnyOrigin({ request, response }: Exchange): boolean {
  if (request.headers.origin) {
    response.setHeader("access-control-allow-origin", "*").setHeader("access-control-expose-headers", "*");
  }
  if (request.method !== "OPTIONS") return false;
  response.writeHead(204, {
    "access-control-allow-methods": "GET, HEAD, POST",
    "access-control-allow-headers": request.headers["access-control-request-headers"] ?? "*",
    "access-control-max-age": `${PREFLIGHT_SECONDS}`,
  });
  response.end();
  return true;
}

export class Envd implements Disposable {
  readonly #entrance: Entrance;
  readonly #watchers: PolledWatchers;
  readonly #rpc: Rpc;

  constructor(sandboxes: SandboxDirectory, entrance: Entrance, logger: Logger) {
    this.#entrance = entrance;
    this.#watchers = new PolledWatchers(sandboxes);
    this.#rpc = new Rpc(sandboxes, this.#watchers, logger);
  }

  async serve(exchange: Exchange, sandbox: SandboxAccess, url: string): Promise<void> {
    const { request, response } = exchange;
    const { path, query } = splitUrl(url);
    const methods = this.#rpc.has(path) ? ["POST"] : METHODS[path];
    if (!methods) throw new SandboxHttpError(404, `envd has no ${path}.`);
    if (!methods.includes(request.method ?? "")) {
      response.setHeader("allow", methods.join(", "));
      throw new SandboxHttpError(405, `${path} takes ${methods.join(" or ")}.`);
    }
    if (path === "/health") return this.#answerHealth(exchange, sandbox);
    if (path === "/files") return this.#transfer(exchange, sandbox, query);
    requireAccessToken(request, sandbox);
    const guest = await this.#enter(exchange, sandbox);
    if (path === "/envs") return sendJson(response, 200, guest.defaults.env);
    if (path === "/metrics") return sendJson(response, 200, await metricsOf(guest));
    await this.#rpc.serve(path, exchange, { sandboxId: sandbox.id, guest, userName: userOf(request) });
  }

  [Symbol.dispose](): void {
    this.#watchers[Symbol.dispose]();
  }

  /** Anyone may ask, but only who has the token wakes the sandbox. */
  async #answerHealth(exchange: Exchange, sandbox: SandboxAccess): Promise<void> {
    if (hasAccessToken(exchange.request, sandbox)) await this.#enter(exchange, sandbox);
    else if (sandbox.state === "paused" && !sandbox.pause?.shelved) throw sandboxNotFound(sandbox.id, true);
    exchange.response.writeHead(204, { "cache-control": "no-store" }).end();
  }

  async #transfer(exchange: Exchange, sandbox: SandboxAccess, query: URLSearchParams): Promise<void> {
    const { request } = exchange;
    new SignedUrl(request.method, query).require(request, sandbox);
    const guest = await this.#enter(exchange, sandbox);
    // Only the query names the user, because only the query is signed.
    const user = await guest.user(query.get("username") ?? undefined);
    const path = query.get("path") ?? "";
    if (request.method === "POST") await upload(exchange, guest, user, path);
    else await download(exchange, guest, user.resolvePath(path));
  }

  async #enter({ response, signal }: Exchange, { id }: SandboxAccess): Promise<Guest> {
    const guest = await this.#entrance.enter(id, response, signal);
    await this.#watchers.rearm(id, guest);
    return guest;
  }
}
