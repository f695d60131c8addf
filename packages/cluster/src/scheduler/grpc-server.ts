import { once } from "node:events";
import { createSecureServer, createServer, type Http2Session } from "node:http2";
import type { AddressInfo } from "node:net";
import { Code, ConnectError, type ConnectRouter, type Interceptor } from "@connectrpc/connect";
import { connectNodeAdapter } from "@connectrpc/connect-node";
import { RuntimeError } from "@varve/runtime";
import { codeOf, messageOf } from "@varve/runtime/internal";
import type { Logger } from "pino";
import { type ClusterAccess, TOKEN_HEADER, tokenCheck, WRONG_TOKEN } from "../access.ts";
import { Scheduler as Service } from "./gen/scheduler_pb.ts";
import type { Scheduler } from "./scheduler.ts";

export const ERROR_TRAILER = "x-varve-error";
const MESSAGE_BYTES_MAX = 1 << 20;

const STATUSES: Partial<Record<string, Code>> = {
  FORBIDDEN: Code.Unauthenticated,
  NODE_FULL: Code.ResourceExhausted,
  SNAPSHOT_INCOMPATIBLE: Code.FailedPrecondition,
};

export interface SchedulerServerOptions {
  readonly scheduler: Scheduler;
  readonly access: ClusterAccess;
  readonly host: string;
  readonly port: number;
  /** PEM. */
  readonly tls?: { readonly cert: string; readonly key: string };
  readonly logger: Logger;
}

const routesOf = (scheduler: Scheduler) => (router: ConnectRouter) =>
  router.service(Service, {
    schedule({ memoryMib: memoryMiB, vmm, layers, exclude }) {
      const sized = layers.map(({ digest, size }) => ({ digest, size: Number(size) }));
      return scheduler.schedule({ memoryMiB, vmm, layers: sized }, { exclude });
    },
    async lookUp({ sandboxId }) {
      const binding = await scheduler.lookUp(sandboxId);
      const shelvedUntil = binding?.shelvedUntil === undefined ? undefined : BigInt(binding.shelvedUntil);
      return { binding: binding && { ...binding, shelvedUntil } };
    },
    listNodes: async () => ({ nodes: await scheduler.listNodes() }),
  });

function guard({ access, logger }: SchedulerServerOptions): Interceptor {
  const isToken = tokenCheck(access);
  return (next) => async (request) => {
    try {
      if (!isToken(request.header.get(TOKEN_HEADER))) throw new RuntimeError("FORBIDDEN", WRONG_TOKEN);
      return await next(request);
    } catch (error) {
      const code = error instanceof RuntimeError ? error.code : undefined;
      if (code) throw new ConnectError(messageOf(error), STATUSES[code] ?? Code.Unavailable, { [ERROR_TRAILER]: code });
      logger.error(error, "A call to the scheduler failed");
      throw new ConnectError("The scheduler met a fault of its own. Its log has the details.", Code.Internal);
    }
  };
}

export async function serveScheduler(
  options: SchedulerServerOptions,
): Promise<AsyncDisposable & { readonly port: number }> {
  const { scheduler, host, port, tls, logger } = options;
  const handler = connectNodeAdapter({
    routes: routesOf(scheduler),
    interceptors: [guard(options)],
    readMaxBytes: MESSAGE_BYTES_MAX,
    connect: false,
    grpcWeb: false,
  });
  const server = tls ? createSecureServer(tls, handler) : createServer(handler);
  const sessions = new Set<Http2Session>();
  server.on("session", (session: Http2Session) => sessions.add(session.once("close", () => sessions.delete(session))));
  await once(server.listen(port, host), "listening").catch((cause) => {
    const message = `Cannot listen on ${host} port ${port}: ${codeOf(cause)}. Check --host and --port.`;
    throw new RuntimeError("HOST_UNFIT", message, { cause });
  });
  server.on("error", (error: Error) => logger.error(error, "The scheduler could not take a connection"));
  return {
    port: (server.address() as AddressInfo).port,
    async [Symbol.asyncDispose]() {
      server.close();
      for (const session of sessions) session.destroy();
    },
  };
}
