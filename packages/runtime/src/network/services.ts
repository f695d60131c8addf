import { createServer, type Socket } from "node:net";
import type { NetworkNamespace } from "@varve/native";
import { GATEWAY_ADDRESS } from "./addresses.ts";

/** Takes one guest's TCP connections to a port of its gateway. Disposal ends them too. */
export function serveAtGateway(
  namespace: NetworkNamespace,
  port: number,
  connectionsMax: number,
  accept: (socket: Socket) => void,
): Disposable {
  const sockets = new Set<Socket>();
  const server = createServer({ noDelay: true, allowHalfOpen: true }, (socket) => {
    sockets.add(socket.on("close", () => sockets.delete(socket)).on("error", () => {}));
    accept(socket);
  });
  server.maxConnections = connectionsMax;
  server.on("error", () => {}).listen({ fd: namespace.listen("tcp", GATEWAY_ADDRESS, port) });
  const service = new DisposableStack();
  service.defer(() => {
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  return service;
}
