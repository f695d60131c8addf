import { once } from "node:events";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import { createRequire } from "node:module";
import { type AddressInfo, isIPv6 } from "node:net";
import type { Logger } from "pino";
import { collectDefaultMetrics, Gauge, Registry } from "prom-client";
import { CliError } from "./errors.ts";
import { createLogger } from "./logger.ts";
import type { ObserveFlags } from "./observe-options.ts";

const CONNECTIONS_MAX = 256;
const REQUEST_MS = 10_000;
/** The shortest stall of the event loop that shows. A finer one would keep an idle process awake. */
const LAG_RESOLUTION_MS = 100;
/** Gauges with a counter's suffix, which `promtool` refuses. Each is the sum of another metric. */
const MISNAMED = ["nodejs_active_handles_total", "nodejs_active_requests_total", "nodejs_active_resources_total"];

const { version }: { version: string } = createRequire(import.meta.url)("../package.json");

type Component = "server" | "gateway" | "scheduler" | "controller";

/** A long-running command's log, its metrics, and the port on which they and its probes are read. */
export class Observer implements Disposable {
  readonly logger: Logger;
  readonly registry = new Registry();
  readonly #http = createServer({ requestTimeout: REQUEST_MS }, (request, response) => this.#answer(request, response));
  #isReady = (): boolean => false;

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
      collect: () => ready.set(Number(this.#isReady())),
    });
  }

  /** Start it first: the process is healthy from now on, and not ready until `readyWhen`. */
  static async start(component: Component, flags: ObserveFlags): Promise<Observer> {
    const observer = new Observer(component, flags);
    if (flags.metricsPort !== undefined) await observer.#listen(flags.metricsHost, flags.metricsPort);
    return observer;
  }

  readyWhen(isReady: () => boolean): void {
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
    const address = `${isIPv6(host) ? `[${host}]` : host}:${(this.#http.address() as AddressInfo).port}`;
    this.logger.info(`Metrics are at http://${address}/metrics`);
  }

  #answer({ method, url = "" }: IncomingMessage, response: ServerResponse): void {
    const send = (status: number, text: string, type = "text/plain"): void =>
      void response.writeHead(status, { "content-type": type }).end(text);
    const path = method === "GET" || method === "HEAD" ? url.split("?")[0] : "";
    if (path === "/health") send(200, "alive\n");
    else if (path === "/ready" && this.#isReady()) send(200, "ready\n");
    else if (path === "/ready") send(503, "not ready\n");
    else if (path !== "/metrics") send(404, "This port serves GET /metrics, /health and /ready.\n");
    else {
      this.registry.metrics().then(
        (text) => send(200, text, this.registry.contentType),
        (error) => {
          this.logger.error(error, "The metrics could not be read");
          send(500, "The metrics could not be read. See the log.\n");
        },
      );
    }
  }
}
