// What `npm test` runs after set-up.
import { availableParallelism } from "node:os";
import { type Part, runLanes } from "./lanes.ts";

const cores = Math.min(8, availableParallelism());

const front: Part[] = [
  // Leases run out in real time, so these go before the busiest suites. The labs use the time that they wait.
  {
    name: "cluster, kube",
    command: `vitest run --project cluster --project kube --maxWorkers ${cores}`,
  },
  // One more than there are cores, because some test is always waiting.
  { name: "unit, e2e", command: `vitest run --project unit --project e2e --maxWorkers ${cores + 1}` },
];
const back: Part[] = [
  { name: "lint", command: "npm run --silent lint" },
  { name: "types", command: "npm run --silent typecheck" },
  { name: "lab", command: "node lab/run.ts" },
];

// Ctrl-C reaches the parts too, which clean up after themselves.
const interrupted = new AbortController();
process.once("SIGINT", () => interrupted.abort());
const outcomes = await runLanes({ front, back }, (text) => process.stdout.write(text), interrupted.signal);
console.log();
for (const { name, passed, seconds } of outcomes) {
  console.log(`${passed ? "ok    " : "FAILED"} ${`${seconds}`.padStart(5)} s  ${name}`);
}
process.exitCode = outcomes.every(({ passed }) => passed) ? 0 : 1;
