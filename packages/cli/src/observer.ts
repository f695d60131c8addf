import { once } from "node:events";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import { createRequire } from "node:module";
import type { AddressInfo } from "node:net";
import type { Logger } from "pino";
import { collectDefaultMetrics, Gauge, Registry } from "prom-client";
import { CliError } from "./errors.ts";
import { originOf } from "./listener.ts";
import { createLogger } from "./logger.ts";
import type { ObserveFlags } from "./observe-options.ts";

const CONNECTIONS_MAX = 256;
const REQUEST_MS = 10_000;
/** The shortest stall of the event loop that shows. A finer one would keep an idle process awake. */
const LAG_RESOLUTION_MS = 100;
/** Gauges with a counter's suffix, which `promtool` refuses. Each is the sum of another metric. */
const MISNAMED = ["nodejs_active_handles_total", "nodejs_active_requests_total", "nodejs_active_resources_total"];

const { version }: { version: string } = createRequire(import.meta.url)("../package.json");

type Readiness = () => Promise<boolean> | boolean;
type Component = "server" | "gateway" | "scheduler" | "controller";

/** A long-running command's log, its metrics, and the port on which they and its probes are read. */
export class Observer implements Disposable {
  readonly logger: Logger;
  readonly registry = new Registry();
  readonly #http = createServer(
    { requestTimeout: REQUEST_MS },
    (request, response) => void this.#answer(request, response),
  );
  #isReady: Readiness = () => false;

  private constructor(component: Component, flags: ObserveFlags) {
    this.logger = createLogger(flags.logLevel);
    const registers = [this.registry];
    collectDefaultMetrics({ register: this.registry, eventLoopMonitoringPrecision: LAG_RESOLUTION_MS });
    for (const name of MISNAMED) this.registry.removeSingleMetric(name);
    const labelNames = ["component", "version"];
    new Gauge({ name: "varve_build_info", help: "Always 1", labelNames, registers }).set({ component, version }, 1);
    const ready: Gauge = new Gauge({
      name: "varve_ready",
      help: "1 while the process can do its work, as /ready says",
      registers,
      collect: async () => ready.set(Number(await this.#isReady())),
    });
  }

  /** Start it first: the process is healthy from now on, and not ready until `readyWhen`. */
  static async start(component: Component, flags: ObserveFlags): Promise<Observer> {
    const observer = new Observer(component, flags);
    if (flags.metricsPort !== undefined) await observer.#listen(flags.metricsHost, flags.metricsPort);
    return observer;
  }

  readyWhen(isReady: Readiness): void {
    this.#isReady = isReady;
  }

  [Symbol.dispose](): void {
    this.#http.close().closeAllConnections();
  }

  async #listen(host: string, port: number): Promise<void> {
    this.#http.maxConnections = CONNECTIONS_MAX;
    await once(this.#http.listen({ host, port }), "listening").catch((error: Error) => {
      throw new CliError(`Cannot serve metrics: ${error.message}. Check --metrics-host and --metrics-port.`);
    });
    this.#http.on("error", (error) => this.logger.error(error, "The metrics port could not take a connection"));
    this.logger.info(`Metrics are at ${originOf(host, (this.#http.address() as AddressInfo).port)}/metrics`);
  }

  async #answer({ method, url = "" }: IncomingMessage, response: ServerResponse): Promise<void> {
    const send = (status: number, text: string, type = "text/plain"): void =>
      void response.writeHead(status, { "content-type": type }).end(text);
    try {
      switch (method === "GET" || method === "HEAD" ? url.split("?")[0] : "") {
        case "/health":
          return send(200, "alive\n");
        case "/ready":
          return (await this.#isReady()) ? send(200, "ready\n") : send(503, "not ready\n");
        case "/metrics":
          return send(200, await this.registry.metrics(), this.registry.contentType);
        default:
          return send(404, "This port serves GET /metrics, /health and /ready.\n");
      }
    } catch (error) {
      this.logger.error(error, "A request to the metrics port failed");
      send(500, "The process met a fault of its own. Its log has the details.\n");
    }
  }
}
