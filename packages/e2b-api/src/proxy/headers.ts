// What passes between a client and a guest's server. Headers are flat lists of names and values, in their order.
import type { IncomingMessage } from "node:http";
import { GATEWAY_HEADERS, MOVED_HEADER, REFUSED_HEADER } from "../control/cluster-headers.ts";
import { ID_HEADERS, PORT_HEADERS, TRAFFIC_TOKEN_HEADER } from "../envd/wire.ts";
import type { Target } from "./target.ts";

const HOP_BY_HOP = [
  ...["connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"],
  ...["te", "trailer", "transfer-encoding", "upgrade"],
];
const FORWARDED = ["x-forwarded-host", "x-forwarded-proto", "x-forwarded-method", "x-forwarded-uri"];
const NOT_FOR_GUESTS = new Set([
  ...ID_HEADERS,
  ...PORT_HEADERS,
  ...FORWARDED,
  TRAFFIC_TOKEN_HEADER,
  ...GATEWAY_HEADERS,
  "expect",
  "host",
]);
const KEY_HEADERS = new Set(["x-api-key", "x-admin-token", "authorization"]);
const PORT_IN_MASK = /\$\{PORT\}/g;
const E2B_KEY = /^e2b_[0-9a-f]+$/;

export function endToEndHeaders(
  message: IncomingMessage,
  keep: (name: string, value: string) => boolean = () => true,
): string[] {
  const listed = message.headers.connection?.toLowerCase().split(/\s*,\s*/) ?? [];
  const headers: string[] = [];
  for (let index = 0; index < message.rawHeaders.length; index += 2) {
    const [name, value] = [message.rawHeaders[index].toLowerCase(), message.rawHeaders[index + 1]];
    // Without its length, a body would be read as the next message.
    const isHop = HOP_BY_HOP.includes(name) || (listed.includes(name) && name !== "content-length");
    if (!isHop && keep(name, value)) headers.push(message.rawHeaders[index], value);
  }
  return headers;
}

/** A gateway acts on what a node says in its own headers, so no guest may write them. */
export const headersFromGuest = (reply: IncomingMessage): string[] =>
  endToEndHeaders(reply, (name) => name !== MOVED_HEADER && name !== REFUSED_HEADER);

export function hasBody({ headers }: IncomingMessage): boolean {
  return headers["transfer-encoding"] !== undefined || Number(headers["content-length"]) > 0;
}

/** A guest's own server may use the same header names for its own secrets, so ours are known by their values. */
export function headersForGuest(
  request: IncomingMessage,
  target: Target,
  isApiKey: (text: string) => boolean,
): string[] {
  const tokens = [target.sandbox.accessToken, target.sandbox.trafficToken];
  const isSecret = (name: string, value: string): boolean => {
    const key = KEY_HEADERS.has(name) ? value.replace(/^bearer +/i, "") : undefined;
    if (key !== undefined && (E2B_KEY.test(key) || isApiKey(key))) return true;
    return tokens.some((token) => token && value.includes(token));
  };
  const headers = endToEndHeaders(request, (name, value) => !NOT_FOR_GUESTS.has(name) && !isSecret(name, value));
  const { host = `localhost:${target.port}` } = request.headers;
  // A proxy in front of this server knows better what its client used.
  const protocol = request.headers["x-forwarded-proto"] ?? ("encrypted" in request.socket ? "https" : "http");
  const forwarded = [request.headers["x-forwarded-host"] ?? host, protocol, request.method, target.url];
  headers.push(...FORWARDED.flatMap((name, index) => [name, `${forwarded[index]}`]));
  headers.unshift("Host", target.sandbox.maskRequestHost?.replaceAll(PORT_IN_MASK, `${target.port}`) || host);
  if (request.headers["transfer-encoding"]) headers.push("transfer-encoding", "chunked");
  else if (!request.headers["content-length"] && !["GET", "HEAD"].includes(request.method ?? "")) {
    headers.push("content-length", "0");
  }
  return headers;
}
