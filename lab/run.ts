// Runs the suites that need real ublk and real KVM: here if this host has both, and else in an emulated guest.
//
//   lab/run.ts [--guest] [--name PATTERN] [FILE...]   the given suites, or every *.lab.test.ts
//   lab/run.ts [--guest] --exec -- COMMAND...         any command
import { spawnSync } from "node:child_process";
import { existsSync, globSync, readFileSync } from "node:fs";
import { resolve } from "node:path";
import { parseArgs } from "node:util";
import { runInGuest } from "./guest.ts";
import { CHECKOUT } from "./root.ts";

const TIMEOUT_MS = 45 * 60_000;

/** Some virtual hosts show /dev/kvm without the CPU's flag, and opening it there is unsafe. */
function hasRealDevices(): boolean {
  if (!/^flags\b.* (vmx|svm)\b/m.test(readFileSync("/proc/cpuinfo", "utf8")) || !existsSync("/dev/kvm")) return false;
  if (!existsSync("/dev/ublk-control")) spawnSync("modprobe", ["ublk_drv"]);
  return existsSync("/dev/ublk-control");
}

function testCommand(files: readonly string[], pattern: string | undefined): string[] {
  const suites =
    files.length > 0
      ? files.map((file) => resolve(file))
      : globSync("{packages/*/test,test}/**/*.lab.test.ts", { cwd: CHECKOUT }).sort();
  const filter = pattern === undefined ? [] : [`--test-name-pattern=${pattern}`];
  // One process for all suites, because each start of Node costs seconds under emulation.
  return ["node", "--test", "--test-isolation=none", "--test-reporter=spec", ...filter, ...suites];
}

const { values: flags, positionals } = parseArgs({
  allowPositionals: true,
  options: { guest: { type: "boolean" }, exec: { type: "boolean" }, name: { type: "string" } },
});
const command = flags.exec ? positionals : testCommand(positionals, flags.name);

if (!flags.guest && hasRealDevices()) {
  console.error("lab: this host has ublk and KVM, so no guest is needed.");
  process.exitCode = spawnSync(command[0], command.slice(1), { cwd: CHECKOUT, stdio: "inherit" }).status ?? 1;
} else {
  console.error("lab: booting an emulated guest. Its timings say nothing about real hardware.");
  const interrupted = new AbortController();
  for (const name of ["SIGINT", "SIGTERM"]) process.once(name, () => interrupted.abort());
  const onOutput = (text: string): void => void process.stdout.write(text);
  try {
    process.exitCode = await runInGuest(command, { timeoutMs: TIMEOUT_MS, signal: interrupted.signal, onOutput });
  } catch (error) {
    if (!(error instanceof Error && "code" in error)) throw error;
    console.error(`lab: ${error.message}`);
    process.exitCode = 1;
  }
}
