// What `npm test` runs after set-up.
import { availableParallelism } from "node:os";
import { allSuites, startsVms } from "../lab/suites.ts";
import { type Part, runLanes } from "./lanes.ts";

const cores = Math.min(8, availableParallelism());
// One more than there are cores, because some test is always waiting.
const e2e = `vitest run --project e2e --maxWorkers ${cores + 1}`;

/** The parts that a deadline can leave out, with what each takes on two slow cores. */
const LAST = [
  {
    name: "crashes, full disks, teams, first use",
    files: ["test/crashes", "test/full-disk", "packages/e2b-api/test/control/teams", "packages/cli/test/first-use"],
    needsSeconds: 110,
  },
  {
    name: "repositories, images, examples, soak",
    files: ["test/repository", "test/images", "test/examples", "soak/soak"],
    needsSeconds: 170,
  },
  {
    name: "apps, density, other clients",
    files: ["test/interpreter", "test/system", "test/density", "packages/e2b-api/test/envd/clients"],
    needsSeconds: 130,
  },
  { name: "installs, benchmarks", files: ["test/install", "test/bench"], needsSeconds: 320 },
  { name: "refused commits", files: ["packages/runtime/test/refused-commits"], needsSeconds: 220 },
].map((part) => ({ ...part, files: part.files.map((file) => `${file}.e2e.test.ts`) }));
const withoutLast = LAST.flatMap(({ files }) => files.map((file) => `--exclude ${file}`)).join(" ");

const labSuites = allSuites();
const lab = (needsKvm: boolean): string =>
  `node lab/run.ts ${labSuites.filter((path) => startsVms(path) === needsKvm).join(" ")}`;

const front: Part[] = [
  // Leases run out in real time, so these go before the busiest suites. The labs use the time that they wait.
  {
    name: "cluster, kube",
    command: `vitest run --project cluster --project kube --maxWorkers ${cores}`,
  },
  { name: "unit, e2e", command: `${e2e} --project unit ${withoutLast}` },
  ...LAST.map(({ files, ...part }) => ({ ...part, command: `${e2e} ${files.join(" ")}` })),
];
const back: Part[] = [
  { name: "lint", command: "npm run --silent lint" },
  { name: "types", command: "npm run --silent typecheck" },
  { name: "lab: ublk", command: lab(false) },
  { name: "lab: KVM", command: lab(true), needsSeconds: 720 },
];

// Ctrl-C reaches the parts too, which clean up after themselves.
const interrupted = new AbortController();
process.once("SIGINT", () => interrupted.abort());
const deadline = 1000 * Number(process.env.VARVE_TEST_DEADLINE || Number.POSITIVE_INFINITY);
const limits = { signal: interrupted.signal, deadline };
const outcomes = await runLanes({ front, back }, (text) => process.stdout.write(text), limits);
console.log();
for (const { name, result, seconds } of outcomes) {
  console.log(`${result.padEnd(7)} ${`${seconds}`.padStart(5)} s  ${name}`);
}
if (outcomes.some(({ result }) => result === "SKIPPED")) {
  console.log("The skipped parts would not have ended before VARVE_TEST_DEADLINE. Without it, 'npm test' runs them.");
}
process.exitCode = outcomes.some(({ result }) => result === "FAILED") ? 1 : 0;
