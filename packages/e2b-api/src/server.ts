import { createHash, timingSafeEqual } from "node:crypto";
import { once } from "node:events";
import { createServer, type IncomingMessage, type Server, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import type { Duplex } from "node:stream";
import type { Runtime } from "@varve/runtime";
import type { Logger } from "pino";
import { createControlPlane } from "./control/control-plane.ts";
import { createDataPlane } from "./envd/index.ts";

/** Longer than SDKs keep an idle connection, so that the server never closes one that is being reused. */
const KEEP_ALIVE_MS = 640_000;
const HEADERS_MS = 60_000;
/** Thousands of clients may connect in the same instant. */
const BACKLOG = 8192;

export interface ServeOptions {
  readonly runtime: Runtime;
  readonly apiKey: string;
  readonly logger: Logger;
  /** By default `localhost` and the server's port. */
  readonly domain?: string;
}

interface Handlers {
  request(request: IncomingMessage, response: ServerResponse): void;
  upgrade(request: IncomingMessage, socket: Duplex, head: Buffer): void;
}

const digestOf = (key: string): Buffer => createHash("sha256").update(key).digest();

function listenError(cause: NodeJS.ErrnoException, host: string, port: number): Error {
  const message =
    cause.code === "EADDRINUSE"
      ? `Port ${port} on ${host} is in use. Stop what has it, or choose another --port.`
      : `Cannot listen on ${host} port ${port}: ${cause.message}. Check --host and --port.`;
  return Object.assign(new Error(message, { cause }), { code: cause.code });
}

/** E2B's control plane, envd and the port proxy, all on one port. */
export class ApiServer implements AsyncDisposable {
  readonly #http: Server;
  readonly #resources = new AsyncDisposableStack();
  readonly #ready = Promise.withResolvers<Handlers>();

  private constructor(http: Server) {
    this.#http = http;
    const { promise } = this.#ready;
    http.on("request", (request, response) => void promise.then((handlers) => handlers.request(request, response)));
    http.on("upgrade", (request, socket, head) => {
      socket.on("error", () => {});
      void promise.then((handlers) => handlers.upgrade(request, socket, head));
    });
  }

  /** Takes the port before anything slow is started. Requests wait until `serve`. */
  static async listen(host: string, port: number): Promise<ApiServer> {
    // An upload or a command's input may take any time.
    const http = createServer({
      keepAliveTimeout: KEEP_ALIVE_MS,
      headersTimeout: HEADERS_MS,
      requestTimeout: 0,
      keepAlive: true,
    });
    try {
      await once(http.listen({ host, port, backlog: BACKLOG }), "listening");
    } catch (error) {
      throw listenError(error as NodeJS.ErrnoException, host, port);
    }
    return new ApiServer(http);
  }

  get port(): number {
    return (this.#http.address() as AddressInfo).port;
  }

  async serve({ runtime, apiKey, logger, domain = `localhost:${this.port}` }: ServeOptions): Promise<void> {
    const keyDigest = digestOf(apiKey);
    const isApiKey = (text: string): boolean => timingSafeEqual(digestOf(text), keyDigest);
    const control = await createControlPlane({ runtime, isApiKey, domain, logger });
    this.#resources.defer(() => control.close());
    const data = createDataPlane(runtime.sandboxes, logger, { isApiKey });
    this.#resources.defer(() => data.close());
    this.#ready.resolve({
      request: (request, response) => {
        if (data.handles(request)) return void data.handle(request, response);
        control.routing(request, response);
      },
      upgrade: (request, socket, head) => {
        if (data.handles(request)) return void data.upgrade(request, socket, head);
        socket.end("HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
      },
    });
  }

  /** Cuts every connection. */
  async [Symbol.asyncDispose](): Promise<void> {
    this.#http.close();
    this.#http.closeAllConnections();
    await this.#resources.disposeAsync();
  }
}
