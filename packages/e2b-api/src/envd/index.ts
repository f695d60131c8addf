// Everything that is addressed to a sandbox: envd, and the guest's own ports.
import type { IncomingMessage, ServerResponse } from "node:http";
import type { Duplex } from "node:stream";
import { PortProxy } from "../proxy/port-proxy.ts";
import { openTunnel, refuseUpgrade } from "../proxy/upgrades.ts";
import { requireAccessToken, requireTrafficToken, SignedUrl } from "./access.ts";
import { Entrance } from "./entrance.ts";
import { allowAnyOrigin, Envd } from "./envd.ts";
import { HttpError, inAgentEnvTerms, sandboxNotFound, toHttpError } from "./errors.ts";
import { discardBody, type Exchange, errorBody, inItsTurn, sendJson } from "./http.ts";
import { isForSandbox, isFromAgentEnv, type Route, routeOf, splitUrl } from "./route.ts";
import type { Logger, SandboxAccess, SandboxDirectory } from "./sandboxes.ts";
import { ENVD_PORT } from "./wire.ts";

export type { SandboxAccess, SandboxDirectory } from "./sandboxes.ts";

/** The version that the SDKs must be told, since they choose their requests by it. */
export const ENVD_VERSION = "0.6.13";

const TCP_KEEPALIVE_MS = 60_000;

export interface DataPlaneOptions {
  /** Recognises the server's own keys, which are kept from guests. Any that has E2B's form is, without this. */
  readonly isApiKey?: (text: string) => boolean;
}

/** Its server must have no `requestTimeout`: uploads and streams of input take as long as they take. */
export interface DataPlane {
  handles(request: IncomingMessage): boolean;
  handle(request: IncomingMessage, response: ServerResponse): void;
  upgrade(request: IncomingMessage, socket: Duplex, head: Buffer): void;
  /** Cuts every request that is under way. Commands run on, and can be connected to again. */
  close(): void;
}

export function createDataPlane(
  sandboxes: SandboxDirectory,
  logger: Logger,
  options: DataPlaneOptions = {},
): DataPlane {
  const entrance = new Entrance(sandboxes);
  const envd = new Envd(sandboxes, entrance, logger);
  const proxy = new PortProxy(options.isApiKey);
  const open = new Set<ServerResponse | Duplex>();

  const track = (request: IncomingMessage, connection: ServerResponse | Duplex): AbortSignal => {
    // A stream may be silent for a day, so only TCP can tell that its client has vanished.
    request.socket.setKeepAlive(true, TCP_KEEPALIVE_MS);
    const gone = new AbortController();
    open.add(connection);
    connection.once("close", () => {
      open.delete(connection);
      if (!connection.writableFinished) gone.abort();
    });
    return gone.signal;
  };

  const find = (request: IncomingMessage, { sandboxId, url }: Route): Promise<SandboxAccess> | SandboxAccess => {
    if (!sandboxId) return new SignedUrl(request.method, splitUrl(url).query).findSigner(sandboxes);
    const sandbox = entrance.find(sandboxId) ?? sandboxes.get?.(sandboxId);
    if (!sandbox) throw sandboxNotFound(sandboxId);
    return sandbox;
  };

  const explain = (request: IncomingMessage, error: unknown, sandboxId: string | undefined): HttpError => {
    const known = toHttpError(error, sandboxId);
    if (known) return isFromAgentEnv(request) ? inAgentEnvTerms(known) : known;
    logger.error({ err: error, sandboxId }, "a request to a sandbox failed");
    return new HttpError(500, "The server failed. Its log says why.");
  };

  const serve = async (exchange: Exchange): Promise<void> => {
    const { request, response, signal } = exchange;
    let sandboxId: string | undefined;
    try {
      const route = routeOf(request, entrance);
      if (route.port === ENVD_PORT && allowAnyOrigin(exchange)) return;
      sandboxId = route.sandboxId;
      const sandbox = await find(request, route);
      sandboxId = sandbox.id;
      if (route.port === ENVD_PORT) return await envd.serve(exchange, sandbox, route.url);
      requireTrafficToken(request, sandbox);
      await proxy.forward(exchange, { ...route, sandbox, guest: await entrance.enter(sandbox.id, response, signal) });
    } catch (error) {
      if (signal.aborted) return;
      const refusal = explain(request, error, sandboxId);
      if (response.headersSent) response.destroy();
      else sendJson(response, refusal.status, errorBody(refusal), refusal.headers);
    } finally {
      discardBody(request);
    }
  };

  const upgrade = async (request: IncomingMessage, socket: Duplex, head: Buffer): Promise<void> => {
    if (socket.destroyed) return;
    socket.on("error", () => socket.destroy());
    if (head.length > 0) socket.unshift(head);
    const signal = track(request, socket);
    let sandboxId: string | undefined;
    try {
      const route = routeOf(request, entrance);
      sandboxId = route.sandboxId;
      const sandbox = await find(request, route);
      sandboxId = sandbox.id;
      if (route.port === ENVD_PORT) requireAccessToken(request, sandbox);
      else requireTrafficToken(request, sandbox);
      const target = { ...route, sandbox, guest: await entrance.enter(sandbox.id, socket, signal) };
      if (route.port === ENVD_PORT) await openTunnel(request, socket, target);
      else await proxy.upgrade(request, socket, target, signal);
    } catch (error) {
      if (!signal.aborted) refuseUpgrade(socket, explain(request, error, sandboxId));
    }
  };

  return {
    handles: (request) => isForSandbox(request, entrance),
    handle: (request, response) =>
      inItsTurn(response, () => void serve({ request, response, signal: track(request, response) })),
    upgrade: (request, socket, head) => void upgrade(request, socket, head),
    close() {
      envd[Symbol.dispose]();
      for (const connection of open) connection.destroy();
    },
  };
}
