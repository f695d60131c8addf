// npm run fuzz -- [TARGET…] [--minutes N | --runs N] [--seed N] [--path PATH]
import { spawn } from "node:child_process";
import { randomInt } from "node:crypto";
import { once } from "node:events";
import { writeSync } from "node:fs";
import { createInterface } from "node:readline";
import { parseArgs } from "node:util";
import * as fc from "fast-check";
import { addonProperty } from "./addon.ts";
import { crashProperty } from "./crashes.ts";
import { modelProperty } from "./model.ts";
import { parserProperty } from "./parsers.ts";
import { sanitizedEnvironment } from "./sanitizer.ts";

/** A case that takes longer counts as a hang. */
const CASE_MS_MAX = 120_000;
const BATCH_RUNS = 20;
/** A loop that never yields stops the child's own timers, so its parent keeps this one. */
const BATCH_MS_MAX = 3 * CASE_MS_MAX;
/** The child tells its parent here how to replay the batch that it begins. */
const BATCH_FD = 3;

type Check = (parameters: { seed: number; path?: string; numRuns: number; timeout: number }) => Promise<void>;

const TARGETS: Record<string, { sanitized: boolean; check: Check }> = {
  model: { sanitized: false, check: (parameters) => fc.assert(modelProperty, parameters) },
  crashes: { sanitized: false, check: (parameters) => fc.assert(crashProperty, parameters) },
  parsers: { sanitized: true, check: (parameters) => fc.assert(parserProperty, parameters) },
  addon: { sanitized: true, check: (parameters) => fc.assert(addonProperty, parameters) },
};

const { values: flags, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    minutes: { type: "string", default: "20" },
    runs: { type: "string" },
    seed: { type: "string", default: String(randomInt(2 ** 30)) },
    path: { type: "string" },
    child: { type: "boolean" },
  },
});
const names = positionals.length > 0 ? positionals : Object.keys(TARGETS);
const [minutes, firstSeed, runs] = [
  Number(flags.minutes),
  Number(flags.seed),
  Number(flags.runs ?? Number.POSITIVE_INFINITY),
];
if (!(names.every((name) => Object.hasOwn(TARGETS, name)) && minutes > 0 && runs > 0 && Number.isInteger(firstSeed))) {
  console.error(
    `Usage: npm run fuzz -- [${Object.keys(TARGETS).join("|")}]… [--minutes N | --runs N] [--seed N] [--path PATH]`,
  );
  process.exit(2);
}

/** Each batch has the next seed, so that a failure replays without the batches before it. */
async function fuzz(name: string): Promise<void> {
  const deadline = performance.now() + minutes * 60_000;
  let done = 0;
  for (let seed = firstSeed; done < runs && performance.now() < deadline; seed++) {
    const numRuns = Math.min(BATCH_RUNS, runs - done);
    writeSync(BATCH_FD, `--seed ${seed} --runs ${numRuns}\n`);
    await TARGETS[name].check({ seed, path: flags.path, numRuns, timeout: CASE_MS_MAX });
    done += numRuns;
  }
  console.log(`${name}: ${done} cases passed`);
}

/** Says whether the target passed. However the child fails, even by an abort or a hang, the batch is named. */
async function supervise(name: string, options: readonly string[]): Promise<boolean> {
  const env = TARGETS[name].sanitized ? sanitizedEnvironment() : process.env;
  const child = spawn(process.execPath, [import.meta.filename, name, ...options], {
    env,
    stdio: ["inherit", "inherit", "inherit", "pipe"],
  });
  const closed = once(child, "close");
  const watchdog = setTimeout(() => child.kill("SIGKILL"), BATCH_MS_MAX);
  let batch = `--seed ${firstSeed} --runs 1`;
  for await (const line of createInterface(child.stdio[BATCH_FD] as NodeJS.ReadableStream)) {
    batch = line;
    watchdog.refresh();
  }
  const [status, signal] = await closed;
  clearTimeout(watchdog);
  if (status === 0) return true;
  const outcome = child.killed ? "hung" : `ended with ${signal ?? `status ${status}`}`;
  console.error(`${name} ${outcome}. Replay it: npm run fuzz -- ${name} ${batch}`);
  return false;
}

if (flags.child) await fuzz(names[0]);
else {
  for (const name of names) {
    const options = ["--child", `--seed=${firstSeed}`, `--minutes=${minutes / names.length}`];
    if (flags.runs) options.push(`--runs=${runs}`);
    if (flags.path) options.push(`--path=${flags.path}`);
    console.log(`${name}: from seed ${firstSeed}`);
    if (!(await supervise(name, options))) process.exitCode = 1;
  }
}
