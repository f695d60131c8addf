// A real gateway before nodes that fail as a test tells them to.
import { once } from "node:events";
import { createServer, type IncomingMessage, type Server, type ServerResponse } from "node:http";
import { createServer as createTlsServer, Server as TlsServer } from "node:https";
import type { AddressInfo, Socket } from "node:net";
import { ApiServer } from "@varve/e2b-api";
import { RuntimeError } from "@varve/runtime";
import { pino } from "pino";
import { Gateway } from "../../src/gateway/index.ts";
import type { Binding } from "../../src/records.ts";
import type { KnownNode, Scheduler } from "../../src/scheduler/scheduler.ts";

export const TOKEN = "a-token-of-the-cluster";
export const KEY = { "x-api-key": "right" };

type Handler = (request: IncomingMessage, response: ServerResponse) => unknown;

export const json = (response: ServerResponse, status: number, body: unknown, headers: object = {}): void =>
  void response.writeHead(status, { "content-type": "application/json", ...headers }).end(JSON.stringify(body));

export class FakeNode implements Disposable {
  readonly id: string;
  /** `METHOD URL` of what clients sent, and the names of the cluster's calls. */
  readonly seen: string[] = [];
  readonly calls: string[] = [];
  readonly http: Server;
  url = "";
  frozen = false;
  health = 204;
  alive = true;
  handle: Handler = (request, response) => request.resume().once("end", () => json(response, 200, { node: this.id }));
  answers: Record<string, (body: never) => unknown> = {
    caller: ({ key }: { key: string }) => (key === KEY["x-api-key"] ? { team: "red" } : {}),
    needs: () => ({ memoryMiB: 128, layers: [] }),
    origin: () => ({ needs: { memoryMiB: 128, layers: [] }, published: true }),
    grant: () => ({ state: "" }),
  };
  readonly #sockets = new Set<Socket>();

  constructor(id: string, tls?: { readonly cert: string; readonly key: string }) {
    this.id = id;
    this.http = tls ? createTlsServer(tls) : createServer();
    this.http.on("request", (request, response) => void this.#serve(request, response));
    this.http.on("connection", (socket) => this.#sockets.add(socket));
  }

  async listen(): Promise<this> {
    await once(this.http.listen(Number(URL.parse(this.url)?.port ?? 0), "127.0.0.1"), "listening");
    this.url = `${this.http instanceof TlsServer ? "https" : "http"}://127.0.0.1:${(this.http.address() as AddressInfo).port}`;
    return this;
  }

  [Symbol.dispose](): void {
    this.http.close();
    for (const socket of this.#sockets) socket.destroy();
  }

  async #serve(request: IncomingMessage, response: ServerResponse): Promise<unknown> {
    if (this.frozen) return;
    if (request.url === "/health") return response.writeHead(this.health).end();
    const [, call] = request.url?.split("/varve/node/") ?? [];
    if (call === undefined) {
      this.seen.push(`${request.method} ${request.url}`);
      return this.handle(request, response);
    }
    this.calls.push(call);
    const body = JSON.parse(Buffer.concat(await request.toArray()).toString());
    try {
      json(response, 200, (await this.answers[call]?.(body as never)) ?? {});
    } catch (error) {
      json(response, 503, { message: "It failed.", error_code: (error as RuntimeError).code });
    }
  }
}

/** Places on the first node that is left. */
export class FakeScheduler implements Scheduler {
  readonly bindings = new Map<string, Binding>();
  readonly nodes: FakeNode[];
  isDown = false;
  placements = 0;

  constructor(nodes: FakeNode[]) {
    this.nodes = nodes;
  }

  readonly schedule: Scheduler["schedule"] = async (_needs, { exclude }) => {
    this.placements++;
    await this.listNodes();
    const node = this.nodes.find(({ id, alive }) => alive && !exclude.includes(id));
    if (!node) throw new RuntimeError("NODE_FULL", "No node is left.");
    return node;
  };

  async lookUp(id: string): Promise<Binding | undefined> {
    await this.listNodes();
    return this.bindings.get(id);
  }

  async listNodes(): Promise<KnownNode[]> {
    if (this.isDown) throw new RuntimeError("CLUSTER_UNAVAILABLE", "The scheduler is down.");
    return this.nodes.map(({ id, url, alive }) => ({ id, name: id, url, alive, draining: false, fenced: false }));
  }

  async [Symbol.asyncDispose](): Promise<void> {}
}

export interface Rig extends AsyncDisposable {
  readonly nodes: readonly FakeNode[];
  readonly scheduler: FakeScheduler;
  readonly gateway: Gateway;
  readonly url: string;
  readonly port: number;
  /** `route` is `METHOD /path`. */
  send(route: string, body?: RequestInit["body"], headers?: Record<string, string>): Promise<Response>;
}

interface RigOptions {
  readonly silenceMs?: number;
  /** The gateway trusts the certificate of `a`. */
  tls?(node: string): { readonly cert: string; readonly key: string };
}

/** The nodes are `a`, `b` and `c`. */
export async function startRig({ silenceMs, tls }: RigOptions = {}): Promise<Rig> {
  const resources = new AsyncDisposableStack();
  const nodes = await Promise.all(["a", "b", "c"].map((id) => resources.use(new FakeNode(id, tls?.(id))).listen()));
  const scheduler = new FakeScheduler([...nodes]);
  const settings = { domain: "gateway.test", logger: pino({ enabled: false }) };
  const gateway = resources.use(
    new Gateway({ ...settings, scheduler, access: { token: TOKEN, ca: tls?.("a").cert }, silenceMs }),
  );
  const server = resources.use(await ApiServer.listen("127.0.0.1", 0));
  server.handle(settings, gateway);
  const url = `http://127.0.0.1:${server.port}`;
  const send: Rig["send"] = (route, body, headers = KEY) => {
    const [method, path] = route.split(" ");
    return fetch(url + path, { method, headers, body, duplex: "half" });
  };
  return {
    nodes,
    scheduler,
    gateway,
    url,
    port: server.port,
    send,
    [Symbol.asyncDispose]: () => resources.disposeAsync(),
  };
}
