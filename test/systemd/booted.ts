// A real systemd, as the init of a container inside the lab's guest.
import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, globSync, mkdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { setTimeout } from "node:timers/promises";
import { output } from "../support/run.ts";

assert.equal(process.env.VARVE_LAB, "emulated", "This replaces /etc, and so runs only in the lab's guest.");

const KEPT = "alternatives group hosts ld.so.cache nsswitch.conf os-release passwd protocols services";

/** Gives the guest an /etc of its own, in which systemd starts nothing but the journal. */
export function replaceEtc(): void {
  const script = `mkdir /scratch/etc && cd /etc && cp -a ${KEPT} /scratch/etc && mount --bind /scratch/etc /etc`;
  execFileSync("sh", ["-c", script]);
  writeFileSync("/etc/machine-id", `${"1".repeat(32)}\n`);
  mkdirSync("/etc/systemd/system", { recursive: true });
  const wanted = new Set(globSync("/lib/systemd/system/*.wants/*").map((path) => basename(path)));
  for (const unit of wanted.add("systemd-remount-fs.service")) {
    if (!unit.startsWith("systemd-journald")) symlinkSync("/dev/null", `/etc/systemd/system/${unit}`);
  }
}

export interface Booted {
  /** Gives the output of a command that must succeed. */
  run(...command: string[]): Promise<string>;
  powerOff(): Promise<void>;
}

export async function boot(name: string): Promise<Booted> {
  const cgroup = `/sys/fs/cgroup/${name}`;
  mkdirSync(cgroup);
  const within = (path: string): string[] => ["-c", `echo 0 >${path}/cgroup.procs && exec "$@"`, "sh"];
  const init = [
    "umount /sys/fs/cgroup && mount -t cgroup2 cgroup2 /sys/fs/cgroup && mount -t tmpfs tmpfs /run",
    "exec env -i container=lab /lib/systemd/systemd --unit=multi-user.target --log-target=console --show-status=no",
  ].join(" && ");
  // Only systemd may be in the cgroup, or it could not hand the controllers down.
  const inside = ["sh", ...within(cgroup), "unshare", "--cgroup", "sh", "-c", init];
  const child = spawn("unshare", ["--pid", "--fork", "--mount-proc", ...inside], {
    stdio: ["ignore", "inherit", "inherit"],
  });
  const exited = once(child, "exit");
  let pid = "";
  while (!(pid && existsSync(`/proc/${pid}/root/run/systemd/private`))) {
    assert.equal(child.exitCode, null, "systemd did not start");
    await setTimeout(200);
    pid = readFileSync(`/proc/${child.pid}/task/${child.pid}/children`, "utf8").trim();
  }
  return {
    run: (...command) => output("sh", [...within(`${cgroup}/init.scope`), "nsenter", "--all", "-t", pid, ...command]),
    powerOff: async () => {
      execFileSync("sh", ["-c", `kill -s RTMIN+4 ${pid}`]);
      await exited;
    },
  };
}
