import { once } from "node:events";
import { createServer, type IncomingMessage, type Server, type ServerOptions, type ServerResponse } from "node:http";
import { createServer as createTlsServer } from "node:https";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import type { Duplex } from "node:stream";
import type { Runtime } from "@varve/runtime";
import type { Logger } from "pino";
import { Registry } from "prom-client";
import type { ClusterLink } from "./control/cluster.ts";
import { createControlPlane } from "./control/control-plane.ts";
import { errorBody, retryHeaders } from "./control/errors.ts";
import { createDataPlane } from "./envd/data-plane.ts";
import { SandboxHttpError } from "./envd/errors.ts";
import { inItsTurn, sendJson } from "./envd/http.ts";
import { FileKeyStore } from "./keys/file-store.ts";
import { Keyring } from "./keys/keyring.ts";
import type { KeyStore } from "./keys/store.ts";
import { logRequest } from "./observe/request-log.ts";
import { RequestMetrics } from "./observe/request-metrics.ts";
import { refuseUpgrade } from "./proxy/upgrades.ts";
import { Certificate, type TlsFiles } from "./tls.ts";

/** Longer than SDKs keep an idle connection, so that the server never closes one that is being reused. */
const KEEP_ALIVE_MS = 640_000;
const HEADERS_MS = 60_000;
/** Thousands of clients may connect in the same instant. */
const BACKLOG = 8192;

const HTTP_OPTIONS: ServerOptions = {
  keepAliveTimeout: KEEP_ALIVE_MS,
  headersTimeout: HEADERS_MS,
  // An upload or a command's input may take any time.
  requestTimeout: 0,
  keepAlive: true,
  maxHeaderSize: 64 << 10,
  // Java's client and `curl --http2` offer HTTP/2 with an ordinary request, and go on without it.
  shouldUpgradeCallback: (request) => request.headers.upgrade?.toLowerCase() !== "h2c",
};

/** What a cluster puts before a node's routes. */
export interface Front {
  /** Throws to refuse the request. `control` is false if it is for what runs inside a sandbox. */
  check(request: IncomingMessage, kind: { readonly control: boolean }): void;
  /** Gives whether it has taken the request for its own. */
  serve(request: IncomingMessage, response: ServerResponse): boolean;
}

export interface ServeOptions {
  readonly runtime: Runtime;
  /** The server's own, which is an admin key. */
  readonly apiKey: string;
  readonly logger: Logger;
  /** By default `localhost` and the server's port. */
  readonly domain?: string;
  /** By default a file in the data directory. */
  readonly keys?: KeyStore;
  readonly front?: Front;
  readonly cluster?: ClusterLink;
  /** Gets the metrics of requests, and is what `GET /metrics` gives. */
  readonly registry?: Registry;
}

interface Handlers {
  request(request: IncomingMessage, response: ServerResponse): void;
  upgrade(request: IncomingMessage, socket: Duplex, head: Buffer): void;
}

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
  readonly #certificate: Certificate | undefined;
  /** Node's own list lacks those that are upgraded, or in their TLS handshake. */
  readonly #sockets = new Set<Duplex>();

  private constructor(certificate: Certificate | undefined) {
    const http = certificate ? certificate.secure(createTlsServer(HTTP_OPTIONS)) : createServer(HTTP_OPTIONS);
    this.#http = http;
    this.#certificate = certificate;
    http.on("connection", (socket: Duplex) => {
      this.#sockets.add(socket.once("close", () => this.#sockets.delete(socket)));
    });
    const { promise } = this.#ready;
    http.on("request", (request, response) => {
      void promise.then((handlers) => inItsTurn(response, () => handlers.request(request, response)));
    });
    http.on("upgrade", (request, socket, head) => {
      socket.on("error", () => {});
      void promise.then((handlers) => handlers.upgrade(request, socket, head));
    });
  }

  /** Takes the port before anything slow is started. Requests wait until `serve`. */
  static async listen(host: string, port: number, tls?: TlsFiles): Promise<ApiServer> {
    const server = new ApiServer(tls && (await Certificate.read(tls)));
    try {
      await once(server.#http.listen({ host, port, backlog: BACKLOG }), "listening");
    } catch (error) {
      throw listenError(error as NodeJS.ErrnoException, host, port);
    }
    return server;
  }

  get port(): number {
    return (this.#http.address() as AddressInfo).port;
  }

  async serve(options: ServeOptions): Promise<void> {
    const { runtime, logger, front, cluster, domain = `localhost:${this.port}` } = options;
    const keys = options.keys ?? (await FileKeyStore.open(join(runtime.node().dataDirectory, "keys.json")));
    runtime.sandboxes.limitTeams((team) => keys.quotas.get(team));
    const keyring = new Keyring(keys, options.apiKey);
    const isApiKey = (text: string): boolean => keyring.callerOf(text) !== undefined;
    const metrics = new RequestMetrics(options.registry ?? new Registry());
    const control = await createControlPlane({ runtime, domain, cluster }, keyring, logger, metrics);
    this.#resources.defer(() => control.close());
    const data = createDataPlane(runtime.sandboxes, logger, isApiKey);
    this.#resources.defer(() => data.close());
    // The node has said once why it refuses.
    const quiet = logger.child({}, { level: "silent" });
    const refusalOf = (request: IncomingMessage, isControl: boolean): SandboxHttpError | undefined => {
      try {
        front?.check(request, { control: isControl });
        return undefined;
      } catch (error) {
        const body = errorBody(error, quiet);
        return new SandboxHttpError(body.code, body.message, body, retryHeaders(body));
      }
    };
    this.handle(
      { domain, logger },
      {
        request: (request, response) => {
          metrics.watch(request, response);
          const isData = data.handles(request);
          const refusal = refusalOf(request, !isData);
          if (refusal) sendJson(response, refusal.statusCode, refusal.body, refusal.headers);
          else if (isData) data.handle(request, response);
          else if (!front?.serve(request, response)) control.routing(request, response);
        },
        upgrade: (request, socket, head) => {
          const refusal = data.handles(request)
            ? refusalOf(request, false)
            : new SandboxHttpError(400, "Only a request to a sandbox can switch protocols.");
          if (refusal) refuseUpgrade(socket, refusal);
          else data.upgrade(request, socket, head);
        },
      },
    );
  }

  /** Answers by other handlers than a runtime's, as a gateway does. */
  handle({ domain, logger }: { readonly domain: string; readonly logger: Logger }, handlers: Handlers): void {
    // Such as a lack of descriptors in `accept`, which passes.
    this.#http.on("error", (error) => logger.error(error, "The server could not take a connection"));
    this.#resources.use(this.#certificate?.follow(domain, logger));
    this.#ready.resolve({
      request: (request, response) => {
        logRequest(request, response, logger);
        handlers.request(request, response);
      },
      upgrade: (request, socket, head) => handlers.upgrade(request, socket, head),
    });
  }

  /** Cuts every connection, and goes on listening. */
  disconnect(): void {
    for (const socket of this.#sockets) socket.destroy();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#http.close();
    this.disconnect();
    await this.#resources.disposeAsync();
  }
}
