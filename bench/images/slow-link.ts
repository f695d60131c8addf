import { once } from "node:events";
import { type AddressInfo, connect, createServer, type Socket } from "node:net";

const ROUND_TRIP_MS = 20;
const BYTES_PER_MS = 100_000;
/** How far a connection may queue ahead of the wire before its sender must wait. */
const WINDOW_BYTES = 4 * 2 ** 20;

export interface SlowLink extends Disposable {
  readonly host: string;
  /** All that has gone to clients, with headers. */
  readonly downloadedBytes: number;
}

interface Wire {
  freeAt: number;
  bytes: number;
}

/** A TCP proxy with a round trip of 20 ms, one more to connect, and 100 MB/s each way that all connections share. */
export async function startSlowLink(port: number): Promise<SlowLink> {
  const up: Wire = { freeAt: 0, bytes: 0 };
  const down: Wire = { freeAt: 0, bytes: 0 };
  const sockets = new Set<Socket>();
  const server = createServer({ noDelay: true, allowHalfOpen: true }, (client) => {
    const registry = connect({ port, host: "127.0.0.1", noDelay: true, allowHalfOpen: true });
    for (const socket of [client, registry]) {
      sockets.add(socket);
      socket.on("close", () => sockets.delete(socket)).on("error", () => [client.destroy(), registry.destroy()]);
    }
    carry(client, registry, up, performance.now() + ROUND_TRIP_MS);
    carry(registry, client, down, 0);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  return {
    host: `127.0.0.1:${(server.address() as AddressInfo).port}`,
    get downloadedBytes() {
      return down.bytes;
    },
    [Symbol.dispose]() {
      server.close();
      for (const socket of sockets) socket.destroy();
    },
  };
}

function carry(from: Socket, to: Socket, wire: Wire, connectedAt: number): void {
  const queue: { piece?: Buffer; dueAt: number }[] = [];
  let queuedBytes = 0;
  const regulate = (): void => void (queuedBytes + to.writableLength > WINDOW_BYTES ? from.pause() : from.resume());
  const deliver = (): void => {
    while (queue.length > 0 && queue[0].dueAt <= performance.now()) {
      const piece = queue.shift()?.piece;
      queuedBytes -= piece?.length ?? 0;
      if (piece) to.write(piece, regulate);
      else to.end();
    }
    if (queue.length > 0) setTimeout(deliver, Math.max(0, queue[0].dueAt - performance.now()));
  };
  const send = (piece?: Buffer): void => {
    const length = piece?.length ?? 0;
    wire.freeAt = Math.max(wire.freeAt, performance.now()) + length / BYTES_PER_MS;
    wire.bytes += length;
    queuedBytes += length;
    if (queue.push({ piece, dueAt: Math.max(wire.freeAt, connectedAt) + ROUND_TRIP_MS / 2 }) === 1) deliver();
    regulate();
  };
  from.on("data", send).on("end", () => send());
}
