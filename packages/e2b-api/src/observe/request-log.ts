// Each request's ID, and its line in the log. A gateway passes the ID on as it does any header.
import { randomUUID } from "node:crypto";
import type { IncomingMessage, ServerResponse } from "node:http";
import type { Logger } from "pino";
import { isForSandbox, routeOf } from "../envd/route.ts";
import { AGENTENV_ID_HEADER, ENVD_PORT } from "../envd/wire.ts";

export const REQUEST_ID_HEADER = "x-request-id";
const REQUEST_ID = /^[\w.:=-]{1,128}$/;
const SANDBOX_IN_PATH = /^(?:\/v2)?\/sandboxes\/([a-z0-9]{20})(?:\/|$)/;
/** A key may be given by mistake for an ID, as to `DELETE /varve/keys/ID`. */
const API_KEY = /e2b_[0-9a-f]{16,}/g;
const LOGGED_CHARACTERS_MAX = 200;
/** Nodes and gateways call each other all the time. */
const INTERNAL_PATH = "/varve/node/";
const NO_SANDBOXES = { find: (): undefined => undefined };

interface Addressee {
  readonly kind: "api" | "envd" | "port";
  readonly sandboxId?: string;
}

export function addresseeOf(request: IncomingMessage): Addressee {
  if (!isForSandbox(request, NO_SANDBOXES)) return { kind: "api" };
  try {
    const { port, sandboxId } = routeOf(request, NO_SANDBOXES);
    return { kind: port === ENVD_PORT ? "envd" : "port", sandboxId };
  } catch {
    // The data plane says what is wrong with it.
    return { kind: "envd" };
  }
}

/** Calls `listener` with the status once the answer has ended, or with 499 if the client left before it began. */
export function whenAnswered(response: ServerResponse, listener: (status: number) => void): void {
  // A piped answer is close to the count of listeners at which Node warns of a leak.
  response.setMaxListeners(response.getMaxListeners() + 1);
  response.once("close", () => listener(response.headersSent ? response.statusCode : 499));
}

/** Keeps the ID that a client or a gateway gave, if it is fit for a log. */
function identify(request: IncomingMessage): string {
  const given = request.headers[REQUEST_ID_HEADER];
  if (typeof given === "string" && REQUEST_ID.test(given)) return given;
  const id = randomUUID();
  const { rawHeaders } = request;
  for (let index = 0; index < rawHeaders.length; index += 2) {
    if (rawHeaders[index].toLowerCase() === REQUEST_ID_HEADER) rawHeaders[index + 1] = id;
  }
  if (given === undefined) rawHeaders.push(REQUEST_ID_HEADER, id);
  request.headers[REQUEST_ID_HEADER] = id;
  return id;
}

/**
 * Gives the request an ID, and logs it when it has ended, with no query, header or body, which may hold secrets. Traffic
 * to a guest's own ports is left as it is.
 */
export function logRequest(request: IncomingMessage, response: ServerResponse, logger: Logger): void {
  const { kind, sandboxId } = addresseeOf(request);
  if (kind === "port") return;
  const startedAt = performance.now();
  const requestId = identify(request);
  response.setHeader(REQUEST_ID_HEADER, requestId);
  const { method = "", url = "" } = request;
  whenAnswered(response, (status) => {
    const path = url.split("?", 1)[0].replace(API_KEY, "e2b_...").slice(0, LOGGED_CHARACTERS_MAX);
    const isChange = kind === "api" && method !== "GET" && method !== "HEAD" && !path.startsWith(INTERNAL_PATH);
    // The SDKs poll envd's health, and take 502 for "not running".
    const isFault = kind === "api" ? status >= 500 : status === 500;
    const level = isFault ? "warn" : isChange ? "info" : "debug";
    if (!logger.isLevelEnabled(level)) return;
    const named = sandboxId ?? SANDBOX_IN_PATH.exec(path)?.[1] ?? response.getHeader(AGENTENV_ID_HEADER);
    const ms = Math.round(10 * (performance.now() - startedAt)) / 10;
    const shown = named?.toString().slice(0, LOGGED_CHARACTERS_MAX);
    logger[level]({ requestId, sandboxId: shown, method, path, status, ms }, "A request ended");
  });
}
