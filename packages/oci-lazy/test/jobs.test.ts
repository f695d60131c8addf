import { expect, test } from "vitest";
import { type Job, runJob } from "../src/jobs/run.ts";
import { isCollected } from "./support/heap.ts";

test("a job's signal, which holds its process, is freed once it has ended", async () => {
  const server = new AbortController();
  const signals: WeakRef<AbortSignal>[] = [];
  const job: Job = {
    request: { kind: "diff", differing: [] },
    failure: "Cannot compare",
    devices: [{ size: 0 }, { size: 0 }] as unknown as Job["devices"],
    signal: server.signal,
    input(signal) {
      signals.push(new WeakRef(signal));
      return [];
    },
  };
  await expect(Array.fromAsync(runJob(job))).rejects.toThrow(/no sound ext4/);
  await expect.poll(() => isCollected(signals[0]), { timeout: 10_000 }).toBe(true);
});
