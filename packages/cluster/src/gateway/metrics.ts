import { Counter, Gauge, Histogram, type Registry } from "prom-client";
import type { RepeatReason } from "./deliver.ts";
import type { Fleet } from "./fleet.ts";

const SECONDS = [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60];

export class GatewayMetrics {
  readonly #answers: Histogram<"route" | "status">;
  readonly #repeats: Counter<"reason">;

  constructor(registry: Registry, fleet: Fleet) {
    const registers = [registry];
    this.#answers = new Histogram({
      name: "varve_gateway_answer_seconds",
      help: "Time from a request to the start of its answer",
      labelNames: ["route", "status"],
      buckets: SECONDS,
      registers,
    });
    this.#repeats = new Counter({
      name: "varve_gateway_repeats_total",
      help: "Requests that were sent again, because a node had moved them on, refused them or did not answer",
      labelNames: ["reason"],
      registers,
    });
    new Gauge({
      name: "varve_gateway_nodes",
      help: "Nodes, by whether they hold their lease and answer",
      labelNames: ["state"],
      registers,
      collect() {
        const sound = fleet.members.filter(({ id }) => fleet.isSound(id)).length;
        this.set({ state: "sound" }, sound);
        this.set({ state: "silent" }, fleet.members.length - sound);
      },
    });
    new Gauge({
      name: "varve_gateway_open_requests",
      help: "Requests, streams and tunnels that are open to nodes",
      registers,
      collect() {
        this.set(fleet.members.reduce((sum, { upstream }) => sum + (upstream?.openRequests ?? 0), 0));
      },
    });
  }

  answered(route: string, status: number, startedAt: number): void {
    // A guest's own server chooses its statuses, and each would be a series for good.
    const label = route === "sandbox" ? `${Math.floor(status / 100)}xx` : status;
    this.#answers.observe({ route, status: label }, (performance.now() - startedAt) / 1000);
  }

  readonly repeated = (reason: RepeatReason): void => this.#repeats.inc({ reason });
}
