// What `npm test` runs after set-up.
import { availableParallelism } from "node:os";
import { type Part, runLanes } from "./lanes.ts";

const cores = Math.min(8, availableParallelism());

const front: Part[] = [
  // Leases run out in real time, so these leave a core free. They mostly wait, and the labs use that time.
  {
    name: "cluster, kube",
    command: `vitest run --project cluster --project kube --passWithNoTests --maxWorkers ${Math.max(1, cores - 1)}`,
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
