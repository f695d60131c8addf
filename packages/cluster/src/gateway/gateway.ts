import type { IncomingMessage, ServerResponse } from "node:http";
import type { Duplex } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import {
  DOMAIN_HEADER,
  errorBody,
  HttpError,
  hasBody,
  isForSandbox,
  retryHeaders,
  routeOf,
  splitUrl,
} from "@varve/e2b-api/internal";
import type { Logger } from "pino";
import { Registry } from "prom-client";
import { type ClusterAccess, TOKEN_HEADER, tokenCheck } from "../access.ts";
import type { Scheduler } from "../scheduler/scheduler.ts";
import { Callers } from "./callers.ts";
import { type Choose, deliver, type Plan, Refusal } from "./deliver.ts";
import { asJson, Exchange, type Whole } from "./exchange.ts";
import { answerJob, answerMerged } from "./fan-out.ts";
import { Fleet } from "./fleet.ts";
import { MERGES } from "./merges.ts";
import { GatewayMetrics } from "./metrics.ts";
import { Owners } from "./owners.ts";
import { Placement } from "./placement.ts";
import { type Destination, type Match, type Merge, matchRoute } from "./routes.ts";
import { Sharing } from "./sharing.ts";
import type { Answer, Upstream } from "./upstream.ts";

const DEFAULT_SILENCE_MS = 15_000;
/** How much of a body is kept for a repeat: a node's limit for JSON, and for a build's plan. */
const KEPT_BYTES = { usual: 1 << 20, plan: 8 << 20 };
/** A body of up to this size goes to its node in one write with the headers. */
const GATHERED_BYTES_MAX = 64 << 10;
const TCP_KEEPALIVE_MS = 60_000;
const FINISH_POLL_MS = 50;
const SHOWN_PATH_CHARACTERS_MAX = 200;

/** To a gateway, only a host's label that is as long as an ID names a sandbox. */
const NO_SANDBOXES = { find: (): undefined => undefined };

const RETRY_HEADERS: Partial<Record<string, Record<string, string>>> = {
  NODE_FAILED: { "should-retry": "false" },
  NODE_UNREACHABLE: { "should-retry": "true", "retry-after": "1" },
};

const isMerge = (destination: Destination): destination is Merge => Object.hasOwn(MERGES, destination);

function sandboxRouteOf(request: IncomingMessage): ReturnType<typeof routeOf> | undefined {
  try {
    return routeOf(request, NO_SANDBOXES);
  } catch {
    // A node says what is wrong with it.
    return undefined;
  }
}

export interface GatewayOptions {
  readonly scheduler: Scheduler;
  readonly access: ClusterAccess;
  /** Sandboxes' ports are at `PORT-ID.DOMAIN`. */
  readonly domain: string;
  readonly logger: Logger;
  readonly registry?: Registry;
  /** Connections to a node that has been silent for this long are cut. */
  readonly silenceMs?: number;
}

/** A cluster's API, envd and port proxy at one address. All that it keeps in memory, it can ask for again. */
export class Gateway implements AsyncDisposable {
  readonly #options: GatewayOptions;
  readonly #fleet: Fleet;
  readonly #callers: Callers;
  readonly #placement: Placement;
  readonly #owners: Owners;
  readonly #sharing: Sharing;
  readonly #metrics: GatewayMetrics;
  readonly #any: Choose = (failed) => this.#fleet.any(failed);
  #open = 0;
  #isStopping = false;

  constructor(options: GatewayOptions) {
    const { scheduler, access, logger, registry = new Registry(), silenceMs = DEFAULT_SILENCE_MS } = options;
    tokenCheck(access);
    this.#options = options;
    this.#fleet = new Fleet({ scheduler, access, logger, silenceMs });
    this.#callers = new Callers(this.#fleet);
    this.#placement = new Placement(scheduler, this.#fleet, this.#callers);
    this.#owners = new Owners(scheduler, this.#fleet, this.#placement);
    this.#sharing = new Sharing(this.#fleet, logger);
    this.#metrics = new GatewayMetrics(registry, this.#fleet);
    void this.#fleet.refresh();
  }

  /** Whether it knows a node that answers, and is not stopping. */
  get isReady(): boolean {
    return !this.#isStopping && this.#fleet.members.some(({ upstream }) => upstream?.isSuspect === false);
  }

  request(request: IncomingMessage, response: ServerResponse): void {
    if (this.#isStopping) response.shouldKeepAlive = false;
    void this.#serve(request, response);
  }

  upgrade(request: IncomingMessage, socket: Duplex, head: Buffer): void {
    if (socket.destroyed) return;
    socket.on("error", () => socket.destroy());
    if (!isForSandbox(request, NO_SANDBOXES) || hasBody(request)) {
      const refusal = "HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";
      return void socket.end(refusal, () => socket.destroy());
    }
    if (head.length > 0) socket.unshift(head);
    void this.#serve(request, socket);
  }

  /** Turns load balancers away, and gives the requests that are open up to `limitMs` to end. */
  async finish(limitMs: number): Promise<void> {
    this.#isStopping = true;
    for (const deadline = Date.now() + limitMs; this.#open > 0 && Date.now() < deadline; ) await sleep(FINISH_POLL_MS);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#fleet[Symbol.asyncDispose]();
  }

  async #serve(request: IncomingMessage, client: ServerResponse | Duplex): Promise<void> {
    const startedAt = performance.now();
    const isData = isForSandbox(request, NO_SANDBOXES);
    const match = isData ? undefined : matchRoute(request.method ?? "", request.url ?? "");
    const exchange = new Exchange(request, client, KEPT_BYTES[match?.parameters.buildID ? "plan" : "usual"]);
    this.#open++;
    client.once("close", () => this.#open--);
    try {
      await (isData ? this.#serveSandbox(exchange) : this.#serveApi(exchange, match));
    } catch (error) {
      if (!exchange.hasLeft) exchange.answer(this.#explain(error, request));
    }
    this.#metrics.answered(isData ? "sandbox" : (match?.name ?? "unknown"), exchange.status || 499, startedAt);
  }

  /** These requests carry the sandbox's own tokens, and never the cluster's. */
  async #serveSandbox(exchange: Exchange): Promise<void> {
    const { request, method, url } = exchange;
    // A stream may be silent for a day, so only TCP can tell that its client has vanished.
    request.socket.setKeepAlive(true, TCP_KEEPALIVE_MS);
    const route = sandboxRouteOf(request);
    let id = route?.sandboxId;
    if (route && id === undefined && method !== "OPTIONS" && splitUrl(url).query.has("signature")) {
      id = await this.#owners.signerOf(method, url);
      if (id !== undefined) exchange.headers.unshift("e2b-sandbox-id", id, "e2b-sandbox-port", `${route.port}`);
    }
    if (id === undefined) return exchange.relay(await this.#deliver(exchange, { choose: this.#any }));
    const isSmall = !hasBody(request) || Number(request.headers["content-length"]) <= GATHERED_BYTES_MAX;
    if (isSmall) await exchange.body.gather();
    const choose = this.#owners.chooserFor(id, { wakes: true, fresh: !isSmall });
    const answer = await this.#deliver(exchange, { choose, refusalIsClean: true });
    this.#learn(id, answer);
    exchange.relay(answer);
  }

  async #serveApi(exchange: Exchange, match: Match | undefined): Promise<void> {
    if (!match) {
      const path = exchange.url.split("?")[0].slice(0, SHOWN_PATH_CHARACTERS_MAX);
      throw new HttpError(404, `This server has no route ${exchange.method} ${path}.`);
    }
    const { destination, change, parameters } = match;
    if (destination === "nowhere") {
      throw new HttpError(404, "Each node has its own. Ask the node itself, or for this gateway's see --metrics-port.");
    }
    if (destination === "here" && this.#isStopping)
      throw new HttpError(503, "This gateway is stopping.", "SHUTTING_DOWN");
    if (destination === "here") return exchange.answer({ status: 204, headers: [], body: Buffer.alloc(0) });
    exchange.headers.push(TOKEN_HEADER, this.#options.access.token, DOMAIN_HEADER, this.#options.domain);
    // A stranger's request goes to one node, which refuses it.
    if (isMerge(destination) && (await this.#callers.teamOf(exchange.request)) !== undefined) {
      return answerMerged(exchange, destination, this.#fleet);
    }
    const answer = await this.#deliver(exchange, await this.#planOf(exchange, match));
    const { statusCode = 0, headers } = answer.reply;
    const sandbox = parameters.sandboxID ?? headers["x-agentenv-sandbox-id"];
    if (typeof sandbox === "string") this.#learn(sandbox, answer);
    if (statusCode >= 300) return exchange.relay(answer);
    if (change) return this.#sharing.relay(exchange, answer, change, match);
    if (destination === "gc" || destination === "df") return answerJob(exchange, destination, answer, this.#fleet);
    if (!isMerge(destination)) return exchange.relay(answer);
    answer.reply.resume();
    return answerMerged(exchange, destination, this.#fleet);
  }

  async #planOf(exchange: Exchange, { destination, parameters }: Match): Promise<Plan> {
    const { request } = exchange;
    switch (destination) {
      case "sandbox":
        return { choose: this.#owners.chooserFor(parameters.sandboxID, {}), refusalIsClean: true };
      case "resume": {
        const resumes = (await this.#callers.teamOf(request).catch(() => undefined)) !== undefined;
        return { choose: this.#owners.chooserFor(parameters.sandboxID, { resumes }), refusalIsClean: true };
      }
      case "create":
      case "build":
        exchange.isIdempotent = destination === "create" && request.headers["idempotency-key"] !== undefined;
        return { choose: await this.#placement.chooserFor(exchange), refusalIsClean: true };
      case "snapshot":
        return { choose: await this.#placement.holderOf(exchange, parameters.snapshotID ?? parameters.templateID) };
      case "volume":
        return { choose: (failed) => this.#nodeOfVolume(parameters.volumeID, failed) };
      case "node":
        return { choose: (failed) => this.#nodeNamed(parameters.nodeID, failed) };
      default:
        return { choose: this.#any };
    }
  }

  /** With no writer, the same node each time, so that one helper VM serves a run of requests. */
  async #nodeOfVolume(id: string, failed: ReadonlySet<string>): Promise<Upstream> {
    const { node } = await this.#fleet.callAny("volume", { id });
    const writer = node === undefined || failed.has(node) ? undefined : await this.#fleet.find(node);
    return writer ?? (await this.#fleet.any(failed, id));
  }

  async #nodeNamed(id: string, failed: ReadonlySet<string>): Promise<Upstream> {
    if (failed.has(id)) throw new HttpError(503, "The node does not answer.", "NODE_UNREACHABLE");
    return (await this.#fleet.find(id)) ?? (await this.#fleet.any(failed));
  }

  #deliver(exchange: Exchange, plan: Plan): Promise<Answer> {
    return deliver(exchange, plan, this.#fleet, this.#metrics.repeated);
  }

  /** Only a success shows that the node has the sandbox. */
  #learn(id: string, { node, reply }: Answer): void {
    if ((reply.statusCode ?? 0) < 400) this.#owners.remember(id, node);
  }

  #explain(error: unknown, { headers }: IncomingMessage): Whole {
    if (error instanceof Refusal) return error.whole;
    const body = errorBody(error, this.#options.logger.child({ requestId: headers["x-request-id"] }));
    return asJson(body.code, body, { ...retryHeaders(body), ...RETRY_HEADERS[body.error_code ?? ""] });
  }
}
