import { codeOf } from "@varve/runtime/internal";
import { Gauge, Histogram, type Registry } from "prom-client";
import { isRefusal, type KnownNode, type Scheduler } from "./scheduler.ts";

const SECONDS = [0.0001, 0.0005, 0.0025, 0.01, 0.05, 0.25, 1, 5];
const STATES = ["ready", "draining", "silent", "fenced"] as const;

function stateOf({ fenced, alive, draining }: KnownNode): (typeof STATES)[number] {
  if (fenced) return "fenced";
  if (!alive) return "silent";
  return draining ? "draining" : "ready";
}

/** The same scheduler, with its calls timed and its nodes counted. */
export function withMetrics(scheduler: Scheduler, registry: Registry): Scheduler {
  const calls = new Histogram({
    name: "varve_scheduler_call_seconds",
    help: "Time of a call to the scheduler",
    labelNames: ["call", "outcome"],
    buckets: SECONDS,
    registers: [registry],
  });
  new Gauge({
    name: "varve_scheduler_nodes",
    help: "The nodes that it knows",
    labelNames: ["state"],
    registers: [registry],
    async collect() {
      const states = (await scheduler.listNodes().catch(() => [])).map(stateOf);
      for (const state of STATES) this.set({ state }, states.filter((one) => one === state).length);
    },
  });
  const timed = async <T>(call: string, work: () => Promise<T>): Promise<T> => {
    const end = calls.startTimer({ call });
    try {
      const result = await work();
      end({ outcome: "ok" });
      return result;
    } catch (error) {
      end({ outcome: isRefusal(codeOf(error)) ? "refused" : "failed" });
      throw error;
    }
  };
  return {
    schedule: (needs, options) => timed("schedule", () => scheduler.schedule(needs, options)),
    lookUp: (id) => timed("look_up", () => scheduler.lookUp(id)),
    listNodes: () => timed("list_nodes", () => scheduler.listNodes()),
    [Symbol.asyncDispose]: async () => scheduler[Symbol.asyncDispose](),
  };
}
