import { randomInt } from "node:crypto";
import { createSocket } from "node:dgram";
import { Resolver } from "node:dns";
import { addAbortListener, once } from "node:events";
import { connect, isIP } from "node:net";
import { badSetting, isPort } from "../settings.ts";
import {
  DNS_PORT,
  encodeQuery,
  encodeReply,
  framed,
  type Query,
  RCODE,
  rcodeOf,
  readdress,
  unframe,
} from "./messages.ts";

/** A guest asks again after five seconds. */
const TIMEOUT_MS = { all: 4500, serverMin: 1500 };
const MESSAGE_BYTES_MAX = 65535;

export type Transport = "udp" | "tcp";

export interface NameServer {
  readonly host: string;
  readonly port: number;
}

export function parseNameServer(text: string): NameServer {
  if (isIP(text)) return { host: text, port: DNS_PORT };
  const [, bracketed, plain, port = ""] = /^(?:\[(.*)\]|([^:]*)):(\d+)$/.exec(text) ?? [];
  const host = bracketed ?? plain ?? "";
  if (isIP(host) && isPort(port)) return { host, port: Number(port) };
  throw badSetting("--network-dns", text, "is not an address, or an address and a port.");
}

/** The server asks them from the host's namespace, so one on its loopback works too. */
export const hostNameServers = (): NameServer[] => new Resolver().getServers().map(parseNameServer);

/** A socket for each query gives it a port that a forger has to guess. */
async function overUdp({ host, port }: NameServer, request: Buffer, signal: AbortSignal): Promise<Buffer> {
  using cleanup = new DisposableStack();
  const socket = cleanup.adopt(createSocket(isIP(host) === 6 ? "udp6" : "udp4"), (open) => open.close());
  socket.on("error", () => {}).connect(port, host);
  await once(socket, "connect", { signal });
  socket.send(request);
  return (await once(socket, "message", { signal }))[0];
}

async function overTcp(server: NameServer, request: Buffer, signal: AbortSignal): Promise<Buffer | undefined> {
  using cleanup = new DisposableStack();
  const socket = cleanup.adopt(connect({ ...server, signal }), (open) => open.destroy());
  socket.on("error", () => {}).write(framed(request));
  for await (const reply of unframe(socket, MESSAGE_BYTES_MAX)) return reply;
  return undefined;
}

/** Gives the first useful reply, addressed to the guest, or else one that reports the failure. */
export async function forward(
  query: Query,
  transport: Transport,
  servers: readonly NameServer[],
  stop: AbortSignal,
): Promise<Buffer> {
  const timeoutMs = Math.max(TIMEOUT_MS.serverMin, Math.floor(TIMEOUT_MS.all / servers.length));
  for (const server of servers) {
    if (stop.aborted) break;
    const id = randomInt(2 ** 16);
    const attempt = new AbortController();
    using _timer = setTimeout(() => attempt.abort(), timeoutMs);
    using _stop = addAbortListener(stop, () => attempt.abort());
    const exchange = transport === "udp" ? overUdp : overTcp;
    const received = await exchange(server, encodeQuery(query, id), attempt.signal).catch(() => undefined);
    const reply = received && readdress(received, query, id);
    if (reply && (rcodeOf(reply) === RCODE.ok || rcodeOf(reply) === RCODE.noSuchName)) return reply;
  }
  return encodeReply(query, RCODE.serverFailure);
}
