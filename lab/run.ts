// Runs the suites that need real ublk and real KVM: here if this host has both, and else in an emulated guest.
//
//   lab/run.ts [--guest] [--name PATTERN] [FILE...]   the given suites, or every *.lab.test.ts
//   lab/run.ts [--guest] [--one-cpu] --exec -- COMMAND...
//
// Suites that start VMs are named *.kvm.lab.test.ts, and get a guest with one CPU, as `GuestOptions.oneCpu` explains.
import { spawnSync } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { resolve } from "node:path";
import { parseArgs } from "node:util";
import { runInGuest } from "./guest.ts";
import { CHECKOUT } from "./root.ts";
import { allSuites, startsVms } from "./suites.ts";

const TIMEOUT_MS = 45 * 60_000;

/** Some virtual hosts show /dev/kvm without the CPU's flag, and opening it there is unsafe. */
function hasRealDevices(): boolean {
  if (!/^flags\b.* (vmx|svm)\b/m.test(readFileSync("/proc/cpuinfo", "utf8")) || !existsSync("/dev/kvm")) return false;
  if (!existsSync("/dev/ublk-control")) spawnSync("modprobe", ["ublk_drv"]);
  return existsSync("/dev/ublk-control");
}

function testCommand(suites: readonly string[], pattern: string | undefined): string[] {
  const filter = pattern === undefined ? [] : [`--test-name-pattern=${pattern}`];
  // One process for all suites, because each start of Node costs seconds under emulation.
  return ["node", "--test", "--test-isolation=none", "--test-reporter=spec", ...filter, ...suites];
}

interface Job {
  readonly command: readonly string[];
  readonly oneCpu: boolean;
}

function testJobs(files: readonly string[], pattern: string | undefined): Job[] {
  const suites = files.length > 0 ? files.map((file) => resolve(file)) : allSuites();
  return [false, true].flatMap((oneCpu) => {
    const own = suites.filter((path) => startsVms(path) === oneCpu);
    return own.length > 0 ? [{ command: testCommand(own, pattern), oneCpu }] : [];
  });
}

function runHere({ command }: Job): number {
  console.error("lab: this host has ublk and KVM, so no guest is needed.");
  return spawnSync(command[0], command.slice(1), { cwd: CHECKOUT, stdio: "inherit" }).status ?? 1;
}

async function runEmulated({ command, oneCpu }: Job, signal: AbortSignal): Promise<number> {
  console.error("lab: booting an emulated guest. Its timings say nothing about real hardware.");
  const onOutput = (text: string): void => void process.stdout.write(text);
  try {
    return await runInGuest(command, { timeoutMs: TIMEOUT_MS, oneCpu, signal, onOutput });
  } catch (error) {
    if (!(error instanceof Error && "code" in error)) throw error;
    console.error(`lab: ${error.message}`);
    return 1;
  }
}

const { values: flags, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    guest: { type: "boolean" },
    exec: { type: "boolean" },
    "one-cpu": { type: "boolean", default: false },
    name: { type: "string" },
  },
});
const jobs = flags.exec ? [{ command: positionals, oneCpu: flags["one-cpu"] }] : testJobs(positionals, flags.name);
const emulated = flags.guest || !hasRealDevices();
const interrupted = new AbortController();
if (emulated) for (const name of ["SIGINT", "SIGTERM"]) process.once(name, () => interrupted.abort());
for (const job of jobs) {
  if (interrupted.signal.aborted) break;
  const status = emulated ? await runEmulated(job, interrupted.signal) : runHere(job);
  process.exitCode ||= status;
}
