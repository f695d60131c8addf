// Serves the Connect services over node:http.
import { Code, ConnectError, createConnectRouter, createContextValues, type Interceptor } from "@connectrpc/connect";
import type { UniversalHandler } from "@connectrpc/connect/protocol";
import { compressionGzip } from "@connectrpc/connect-node";
import { CALLER, type Caller } from "./call.ts";
import { HttpError, toConnectError } from "./errors.ts";
import { createFilesystemService } from "./filesystem-service.ts";
import { Filesystem } from "./gen/filesystem_pb.ts";
import { Process } from "./gen/process_pb.ts";
import { Tree } from "./gen/tree_pb.ts";
import { bodyOf, type Exchange, sendBody, sendJson } from "./http.ts";
import { createProcessService } from "./process-service.ts";
import type { Logger } from "./sandboxes.ts";
import { treeService } from "./tree-service.ts";
import type { PolledWatchers } from "./watchers.ts";

/** Room for 48 MiB of input in one message, as JSON carries it. */
const MESSAGE_BYTES_MAX = 65 << 20;
const TCP_KEEPALIVE_MS = 60_000;

export class Rpc {
  readonly #handlers: Map<string, UniversalHandler>;
  readonly #logger: Logger;
  /** The callers whose request could be read, and so reached its method. */
  readonly #understood = new WeakSet<Caller>();

  constructor(watchers: PolledWatchers, logger: Logger) {
    this.#logger = logger;
    const router = createConnectRouter({
      grpc: false,
      grpcWeb: false,
      readMaxBytes: MESSAGE_BYTES_MAX,
      acceptCompression: [compressionGzip],
      interceptors: [this.#translateErrors],
    })
      .service(Process, createProcessService())
      .service(Filesystem, createFilesystemService(watchers))
      .service(Tree, treeService);
    this.#handlers = new Map(router.handlers.map((handler) => [handler.requestPath, handler]));
  }

  has(path: string): boolean {
    return this.#handlers.has(path);
  }

  async serve(path: string, exchange: Exchange, caller: Caller): Promise<void> {
    const { request, response, signal } = exchange;
    const handler = this.#handlers.get(path);
    if (!handler) throw new HttpError(404, `envd has no ${path}.`);
    const kind = handler.method.methodKind;
    // A stream may be silent for a day, so only TCP can tell that its client has vanished.
    if (kind !== "unary") request.socket.setKeepAlive(true, TCP_KEEPALIVE_MS);
    const header = new Headers();
    for (const [name, value] of Object.entries(request.headers))
      if (!name.startsWith(":")) header.set(name, `${value}`);
    const reply = await handler({
      httpVersion: request.httpVersion,
      method: request.method ?? "",
      url: `http://envd${path}`,
      header,
      body: bodyOf(request, kind === "client_streaming" ? Infinity : undefined),
      signal,
      contextValues: createContextValues().set(CALLER, caller),
    });
    // The library takes a message that it cannot decode for a fault of its own.
    if (reply.status === 500 && !this.#understood.has(caller)) {
      const message = `The body is not a valid ${handler.method.input.name} message.`;
      return sendJson(response, 400, { code: "invalid_argument", message });
    }
    // It answers an unknown compression with 501.
    response.writeHead(reply.status === 501 ? 415 : reply.status, Object.fromEntries(reply.header ?? []));
    if (reply.body) await sendBody(exchange, reply.body);
    else response.end();
  }

  readonly #translateErrors: Interceptor = (next) => async (request) => {
    const caller = request.contextValues.get(CALLER);
    if (caller) this.#understood.add(caller);
    const rethrow = (error: unknown): never => {
      const known = toConnectError(error);
      if (known) throw known;
      if (request.signal.aborted) throw ConnectError.from(request.signal.reason, Code.Canceled);
      if (error instanceof HttpError) throw new ConnectError(error.message, Code.InvalidArgument);
      this.#logger.error({ err: error, method: request.method.name, sandboxId: caller?.sandboxId }, "envd failed");
      throw error;
    };
    const reply = await next(request).catch(rethrow);
    if (!reply.stream) return reply;
    async function* translated<Message>(messages: AsyncIterable<Message>): AsyncGenerator<Message> {
      try {
        yield* messages;
      } catch (error) {
        rethrow(error);
      }
    }
    return { ...reply, message: translated(reply.message) };
  };
}
