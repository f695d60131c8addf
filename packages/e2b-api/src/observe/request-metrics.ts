import type { IncomingMessage, ServerResponse } from "node:http";
import { Counter, Gauge, Histogram, type Registry } from "prom-client";
import { z } from "zod";
import type { Api } from "../control/api.ts";
import { addresseeOf, whenAnswered } from "./request-log.ts";

const SECONDS = [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60];

/** A server's requests. A label is a route's pattern or a status, and never what a client or a guest wrote. */
export class RequestMetrics {
  readonly #registry: Registry;
  readonly #routes = new WeakMap<IncomingMessage, string>();
  readonly #requests: Counter<"route" | "status">;
  readonly #seconds: Histogram<"route">;
  readonly #sandboxRequests: Counter<"target" | "status">;
  readonly #open: Gauge;

  constructor(registry: Registry) {
    const registers = [registry];
    this.#registry = registry;
    this.#requests = new Counter({
      name: "varve_api_requests_total",
      help: "Requests to the control plane",
      labelNames: ["route", "status"],
      registers,
    });
    this.#seconds = new Histogram({
      name: "varve_api_request_seconds",
      help: "Time from a request to the control plane to the end of its answer",
      labelNames: ["route"],
      buckets: SECONDS,
      registers,
    });
    this.#sandboxRequests = new Counter({
      name: "varve_sandbox_requests_total",
      help: "Requests to envd and to guests' ports, by the class of their status",
      labelNames: ["target", "status"],
      registers,
    });
    this.#open = new Gauge({ name: "varve_open_requests", help: "Requests and streams under way", registers });
  }

  /** Call it before any hook that may refuse a request. */
  nameRoutes(api: Api): void {
    api.addHook("onRequest", ({ raw, method, routeOptions: { url } }, _reply, done) => {
      if (url) this.#routes.set(raw, `${method} ${url.replace(/:(\w+)/g, "{$1}")}`);
      done();
    });
  }

  /** They are one node's, so a gateway refuses the route. */
  addRoute(api: Api): void {
    const response = { 200: { content: { "text/plain": { schema: z.string() } } } };
    const schema = { summary: "This node's metrics, for Prometheus", response };
    api.get("/metrics", { config: { access: "admin" }, schema }, async (_request, reply) =>
      reply.type(this.#registry.contentType).send(await this.#registry.metrics()),
    );
  }

  watch(request: IncomingMessage, response: ServerResponse): void {
    const { kind } = addresseeOf(request);
    const end = kind === "api" ? this.#seconds.startTimer() : undefined;
    this.#open.inc();
    whenAnswered(response, (status) => {
      this.#open.dec();
      if (!end) return this.#sandboxRequests.inc({ target: kind, status: `${Math.floor(status / 100)}xx` });
      const route = this.#routes.get(request) ?? "other";
      this.#requests.inc({ route, status });
      end({ route });
    });
  }
}
