// npm run fuzz -- [TARGET…] [--minutes N | --runs N] [--seed N] [--path PATH]
import { spawnSync } from "node:child_process";
import { randomInt } from "node:crypto";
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
    try {
      await TARGETS[name].check({ seed, path: flags.path, numRuns, timeout: CASE_MS_MAX });
    } catch (error) {
      console.error(error, `\nReplay it: npm run fuzz -- ${name} --seed ${seed} --runs ${numRuns}`);
      process.exit(1);
    }
    done += numRuns;
  }
  console.log(`${name}: ${done} cases passed`);
}

if (flags.child) await fuzz(names[0]);
else {
  for (const name of names) {
    const options = ["--child", `--seed=${firstSeed}`, `--minutes=${minutes / names.length}`];
    if (flags.runs) options.push(`--runs=${runs}`);
    if (flags.path) options.push(`--path=${flags.path}`);
    console.log(`${name}: from seed ${firstSeed}`);
    const env = TARGETS[name].sanitized ? sanitizedEnvironment() : process.env;
    const { status } = spawnSync(process.execPath, [import.meta.filename, name, ...options], { env, stdio: "inherit" });
    if (status !== 0) process.exitCode = 1;
  }
}
