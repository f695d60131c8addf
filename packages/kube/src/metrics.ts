import { Gauge, Histogram, type Registry } from "prom-client";

type Outcome = "done" | "conflict" | "failed";

export class Metrics {
  readonly #reconciles: Histogram<"kind" | "outcome">;
  readonly #depths = new Map<string, () => number>();

  constructor(registry: Registry, isLeader: () => boolean) {
    const [registers, depths] = [[registry], this.#depths];
    this.#reconciles = new Histogram({
      name: "varve_controller_reconcile_duration_seconds",
      help: "How long one pass over an object took",
      labelNames: ["kind", "outcome"],
      buckets: [0.001, 0.005, 0.02, 0.1, 0.5, 2, 10, 60],
      registers,
    });
    new Gauge({
      name: "varve_controller_queue_depth",
      help: "Objects that wait for their turn",
      labelNames: ["kind"],
      registers,
      collect() {
        for (const [kind, depth] of depths) this.set({ kind }, depth());
      },
    });
    new Gauge({
      name: "varve_controller_leader",
      help: "1 while this controller holds the Lease",
      registers,
      collect() {
        this.set(Number(isLeader()));
      },
    });
  }

  watchQueue(kind: string, depth: () => number): void {
    this.#depths.set(kind, depth);
  }

  timeReconcile(kind: string): (outcome: Outcome) => void {
    const end = this.#reconciles.startTimer({ kind });
    return (outcome) => void end({ outcome });
  }
}
