// Connections that have left HTTP, where replies are written by hand.
import { type IncomingMessage, STATUS_CODES } from "node:http";
import type { Duplex } from "node:stream";
import { SandboxHttpError } from "../envd/errors.ts";
import { parsePort } from "../envd/route.ts";
import { TUNNEL_PROTOCOL } from "../envd/wire.ts";
import { connectTo, type Target } from "./target.ts";

export function writeHead(socket: Duplex, status: number, headers: readonly string[]): void {
  const lines = headers.map((text, index) => (index % 2 === 0 ? `${text}: ` : `${text}\r\n`));
  socket.write(`HTTP/1.1 ${status} ${STATUS_CODES[status] ?? ""}\r\n${lines.join("")}\r\n`, "latin1");
}

export function refuseUpgrade(socket: Duplex, error: SandboxHttpError): void {
  const body = Buffer.from(JSON.stringify(error.body));
  const headers = ["content-type", "application/json", "content-length", `${body.length}`, "connection", "close"];
  writeHead(socket, error.statusCode, [...headers, ...Object.entries(error.headers).flat()]);
  socket.end(body, () => socket.destroy());
}

/** Each direction ends on its own. A failure of either side cuts the other. */
export function splice(client: Duplex, guest: Duplex): void {
  for (const [from, to] of [
    [client, guest],
    [guest, client],
  ]) {
    const onClose = (): void => {
      if (from.readableEnded) to.end(() => to.destroy());
      else to.destroy();
    };
    from
      .on("error", () => {})
      .on("close", onClose)
      .pipe(to);
    if (from.destroyed) onClose();
  }
}

export async function openTunnel(
  request: IncomingMessage,
  socket: Duplex,
  { guest, sandbox, url }: Target,
): Promise<void> {
  if (request.headers.upgrade !== TUNNEL_PROTOCOL || !url.startsWith("/tcp/")) {
    throw new SandboxHttpError(
      400,
      `envd upgrades only /tcp/<port>, to ${TUNNEL_PROTOCOL}. Use HTTP/1.1 for the rest.`,
    );
  }
  const stream = await connectTo(guest, sandbox.id, parsePort(url.slice("/tcp/".length), "What follows /tcp/"));
  writeHead(socket, 101, ["connection", "upgrade", "upgrade", TUNNEL_PROTOCOL]);
  splice(socket, stream);
}
