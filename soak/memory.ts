import { readFileSync } from "node:fs";
import { quantile } from "../bench/row.ts";

/** A garbage-collected heap moves by this much with no leak. */
const GROWTH_MIB_MAX = 24;
/** With fewer, a process is still warming up. */
export const SAMPLES_MIN = 240;

export function privateMiB(pid: number): number {
  return Number(/^RssAnon:\s+(\d+)/m.exec(readFileSync(`/proc/${pid}/status`, "utf8"))?.[1]) / 1024;
}

export interface Trend {
  readonly earlierMiB: number;
  readonly laterMiB: number;
  readonly verdict: "flat" | "grows" | "too short to judge";
}

/** Leaves the first third for warming up, and compares the floors of the other two, which garbage does not raise. */
export function trendOf(samplesMiB: number[]): Trend {
  const third = Math.ceil(samplesMiB.length / 3);
  const [earlierMiB, laterMiB] = [samplesMiB.slice(-2 * third, -third), samplesMiB.slice(-third)].map((samples) =>
    Math.round(quantile(samples, 0.1)),
  );
  if (samplesMiB.length < SAMPLES_MIN) return { earlierMiB, laterMiB, verdict: "too short to judge" };
  return { earlierMiB, laterMiB, verdict: laterMiB - earlierMiB > GROWTH_MIB_MAX ? "grows" : "flat" };
}
