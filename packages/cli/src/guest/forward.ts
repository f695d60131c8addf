import { once } from "node:events";
import { type AddressInfo, createServer, type Socket } from "node:net";
import { pipeline } from "node:stream/promises";
import { CliError } from "../errors.ts";
import { reasonOf, type Session } from "./session.ts";

export interface PortPair {
  /** Zero takes any that is free. */
  readonly local: number;
  readonly remote: number;
}

/** Runs until it is interrupted, or until a connection finds the sandbox gone. */
export async function forwardPorts({ envd }: Session, pairs: readonly PortPair[], host: string): Promise<void> {
  using cleanup = new DisposableStack();
  const over = cleanup.adopt(new AbortController(), (controller) => controller.abort());
  const ended = Promise.withResolvers<void>();
  const stop = (): void => ended.resolve();
  process.once("SIGINT", stop).once("SIGTERM", stop);

  const relay = async (socket: Socket, port: number): Promise<void> => {
    socket.on("error", () => {});
    try {
      const tunnel = await envd.openTunnel(port);
      const options = { signal: over.signal };
      const directions = [pipeline(socket, tunnel, options), pipeline(tunnel, socket, options)];
      // Either end may hang up as it likes.
      await Promise.all(directions).catch(() => tunnel.destroy());
    } catch (error) {
      if (reasonOf(error).includes("was not found")) ended.reject(error);
      else console.error(`varve: port ${port}: ${reasonOf(error)}`);
    } finally {
      socket.destroy();
    }
  };

  for (const { local, remote } of pairs) {
    const server = createServer({ allowHalfOpen: true, noDelay: true }, (socket) => relay(socket, remote));
    cleanup.defer(() => server.close());
    await once(server.listen(local, host), "listening").catch((cause) => {
      throw new CliError(`Cannot listen on ${host} port ${local} (${cause.code}). Choose another, as in 0:${remote}.`, {
        cause,
      });
    });
    console.log(`Forwarding ${host}:${(server.address() as AddressInfo).port} to port ${remote} of the sandbox`);
  }
  await ended.promise;
}
