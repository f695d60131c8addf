// npm run soak -- [--minutes 30] [--seed TEXT] [--clients 16] [--think SECONDS]
import { randomBytes } from "node:crypto";
import { mkdtemp, readFile, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { parseArgs } from "node:util";
import { Soak } from "./soak.ts";
import { startWorld, type World } from "./world.ts";

const CLIENTS_MAX = 24;

function refuse(reason: string): never {
  console.error(`${reason}\nUsage: npm run soak -- [--minutes 30] [--seed TEXT] [--clients 16] [--think SECONDS]`);
  process.exit(2);
}

function readFlags() {
  try {
    return parseArgs({
      options: {
        minutes: { type: "string", default: "30" },
        seed: { type: "string", default: randomBytes(4).toString("hex") },
        clients: { type: "string", default: "16" },
        think: { type: "string", default: "10" },
      },
    }).values;
  } catch (error) {
    refuse((error as Error).message);
  }
}

function numberOf(flag: "minutes" | "clients" | "think", least: number, most: number): number {
  const value = Number(flags[flag]);
  return value >= least && value <= most ? value : refuse(`--${flag} takes a number from ${least} to ${most}.`);
}

async function keepLogs({ server }: World): Promise<string> {
  const directory = await mkdtemp(join(tmpdir(), "varve-soak-logs-"));
  await writeFile(join(directory, "server.log"), server.log);
  await writeFile(join(directory, "daemon.log"), await readFile(join(server.directory, "block/daemon.log")));
  return directory;
}

const log = (line: string): void => console.error(`${new Date().toISOString().slice(11, 19)} ${line}`);
const listed = (counts: Map<string, number>): string =>
  [...counts]
    .map((pair) => pair.join(" "))
    .sort()
    .join(", ") || "none";

const flags = readFlags();
const interrupted = new AbortController();
const options = {
  seed: flags.seed,
  durationMs: numberOf("minutes", 0, 7 * 24 * 60) * 60_000,
  clients: Math.floor(numberOf("clients", 1, CLIENTS_MAX)),
  thinkMs: numberOf("think", 0, 600) * 1000,
  signal: interrupted.signal,
  log,
};
for (const name of ["SIGINT", "SIGTERM"]) process.on(name, () => interrupted.abort());

log(`seed ${options.seed}, ${options.clients} clients, ${flags.minutes} minutes`);
await using world = await startWorld(options.clients);
if (!world.workspace) log("leaving out shared workspaces, which need rclone");
const soak = new Soak(world, options);
await soak.run();

console.log(`operations: ${listed(soak.done)}`);
console.log(`faults: ${listed(soak.injected)}`);
console.log(`errors that a fault allowed: ${listed(soak.excused)}`);
for (const [name, { earlierMiB, laterMiB, verdict }] of soak.memory) {
  const figures = verdict === "too short to judge" ? "" : ` (${earlierMiB} MiB, then ${laterMiB} MiB)`;
  console.log(`memory of the ${name}: ${verdict}${figures}`);
}
for (const finding of soak.findings) console.log(`FINDING ${finding}`);
if (soak.findings.length > 0)
  console.log(`FAILED with seed ${options.seed}. The logs are in ${await keepLogs(world)}.`);
else
  console.log(interrupted.signal.aborted ? "Interrupted." : "PASSED: no wrong content, no other error, and no leak.");
process.exitCode = soak.findings.length > 0 || interrupted.signal.aborted ? 1 : 0;
