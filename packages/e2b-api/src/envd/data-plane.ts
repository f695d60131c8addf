// Everything that is addressed to a sandbox: envd, and the guest's own ports.

import type { IncomingMessage, ServerResponse } from "node:http";
import type { Duplex } from "node:stream";
import { REQUEST_ID_HEADER } from "../observe/request-log.ts";
import { PortProxy } from "../proxy/port-proxy.ts";
import { openTunnel, refuseUpgrade } from "../proxy/upgrades.ts";
import { requireAccessToken, requireTrafficToken, SignedUrl } from "./access.ts";
import { Entrance } from "./entrance.ts";
import { allowAnyOrigin, Envd } from "./envd.ts";
import { inAgentEnvTerms, SandboxHttpError, toHttpError } from "./errors.ts";
import { discardBody, type Exchange, sendJson } from "./http.ts";
import { isForSandbox, isFromAgentEnv, type Route, routeOf, splitUrl } from "./route.ts";
import type { Logger, SandboxAccess, SandboxDirectory } from "./sandboxes.ts";
import { ENVD_PORT } from "./wire.ts";

const TCP_KEEPALIVE_MS = 60_000;

/** Its server must hand over each request `inItsTurn`, and have no `requestTimeout`: uploads take as long as they take. */
export interface DataPlane {
  handles(request: IncomingMessage): boolean;
  handle(request: IncomingMessage, response: ServerResponse): void;
  upgrade(request: IncomingMessage, socket: Duplex, head: Buffer): void;
  /** Cuts every request that is under way. Commands run on, and can be connected to again. */
  close(): void;
}

/** `isApiKey` recognises the keys that are kept from guests. */
export function createDataPlane(
  sandboxes: SandboxDirectory,
  logger: Logger,
  isApiKey: (text: string) => boolean,
): DataPlane {
  const entrance = new Entrance(sandboxes);
  const envd = new Envd(sandboxes, entrance, logger);
  const proxy = new PortProxy(isApiKey);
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
    return entrance.find(sandboxId) ?? sandboxes.get(sandboxId);
  };

  const explain = (request: IncomingMessage, error: unknown, sandboxId: string | undefined): SandboxHttpError => {
    const known = toHttpError(error, sandboxId);
    if (known) return isFromAgentEnv(request) ? inAgentEnvTerms(known) : known;
    logger.error(
      { err: error, requestId: request.headers[REQUEST_ID_HEADER], sandboxId },
      "a request to a sandbox failed",
    );
    return new SandboxHttpError(500, "The server failed. Its log says why.");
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
      else sendJson(response, refusal.statusCode, refusal.body, refusal.headers);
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
    handle: (request, response) => void serve({ request, response, signal: track(request, response) }),
    upgrade: (request, socket, head) => void upgrade(request, socket, head),
    close() {
      envd[Symbol.dispose]();
      for (const connection of open) connection.destroy();
    },
  };
}
