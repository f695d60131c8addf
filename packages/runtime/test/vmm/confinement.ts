// What the host's /proc and /sys say of a VMM.
import assert from "node:assert/strict";
import { readdirSync, readFileSync, readlinkSync, statSync } from "node:fs";
import { join } from "node:path";
import { locateCgroup } from "../../src/jail/cgroup-layout.ts";
import type { TestVm } from "./rig.ts";

const read = (...parts: string[]): string => readFileSync(join(...parts), "utf8").trim();

export function statusOf(task: string, name: string): string | undefined {
  return new RegExp(`^${name}:(.*)`, "m").exec(read("/proc", task, "status"))?.[1].trim();
}

export function cgroupsOf(pid: number): string[] {
  return Object.values(locateCgroup(read(`/proc/${pid}/cgroup`)).directories);
}

function limitsOf(pid: number): string[] {
  const { version, directories } = locateCgroup(read(`/proc/${pid}/cgroup`));
  const [memory, cpu] = version === 2 ? ["memory.max", "cpu.max"] : ["memory.limit_in_bytes", "cpu.cfs_quota_us"];
  const files = [join(directories.memory, memory), join(directories.cpu, cpu), join(directories.pids, "pids.max")];
  return files.map((path) => read(path).split(" ")[0]);
}

/** All that its root holds, but for the directories of libraries and firmware, which must be read-only. */
function entriesOf(pid: number): string[] {
  const mounts = read(`/proc/${pid}/mounts`)
    .split("\n")
    .map((line) => line.split(" "));
  const writable = mounts.filter(([, , , options]) => options.startsWith("rw")).map(([, point]) => point);
  assert.deepEqual(
    writable.filter((point) => !["/", "/root", "/rack"].includes(point)),
    [],
  );
  const list = (path: string): string[] => {
    if (!statSync(`/proc/${pid}/root${path}`).isDirectory()) return [path];
    if (mounts.some(([, point]) => point === path)) return [];
    return readdirSync(`/proc/${pid}/root${path}`).flatMap((name) => list(`${path}/${name}`));
  };
  return list("");
}

export function assertConfined({ vm: { pid }, shape }: TestVm, ownDevices: readonly string[]): void {
  // KVM has a thread of the kernel's own among them.
  const threads = readdirSync(`/proc/${pid}/task`).filter(
    (id) => !read(`/proc/${pid}/task/${id}/comm`).startsWith("kvm-"),
  );
  for (const thread of threads) {
    const status = (name: string) => statusOf(`${pid}/task/${thread}`, name);
    const [uid, ...others] = new Set(`${status("Uid")}\t${status("Gid")}`.split("\t"));
    assert.ok(Number(uid) >= 0x70000000 && others.length === 0, `${uid} ${others}`);
    assert.deepEqual(["CapPrm", "CapEff", "CapInh", "CapAmb"].map(status).map(Number), [0, 0, 0, 0]);
    assert.deepEqual(["Groups", "NoNewPrivs", "Seccomp"].map(status), ["", "1", "2"]);
  }
  for (const name of ["mnt", "net", "pid"]) {
    assert.notEqual(readlinkSync(`/proc/${pid}/ns/${name}`), readlinkSync(`/proc/self/ns/${name}`));
  }
  assert.equal(statSync(`/proc/${pid}/ns/net`).ino, statSync(shape.networkNamespace).ino);

  const entries = entriesOf(pid);
  const isDevice = (path: string): boolean => statSync(`/proc/${pid}/root${path}`).rdev !== 0;
  // The jailer adds this one where the host has it.
  const devices = entries.filter((path) => isDevice(path) && path !== "/dev/userfaultfd");
  assert.deepEqual(devices.sort(), ownDevices);
  assert.ok(entries.length < 20, entries.join(" "));

  const [memoryBytes, cpuQuota, threadsMax] = limitsOf(pid).map(Number);
  assert.ok(memoryBytes > shape.memoryMiB * 2 ** 20 && memoryBytes < 2 ** 30, `${memoryBytes}`);
  assert.deepEqual([cpuQuota, threadsMax], [200_000, 97]);
  assert.equal(read(`/proc/${pid}/oom_score_adj`), "500");
}

/** Every way that it has to the shared memory: its mappings' and descriptors' modes, as "rw-p" and "r". */
export function accessToMemory(pid: number): string[] {
  const lines = read(`/proc/${pid}/maps`).split("\n");
  const [, , , device, inode] =
    lines.find((line) => / rw-p .* (\/memory|\/dev\/ublkb\d+|\S+\/block\/\S+)$/.test(line))?.split(/\s+/) ?? [];
  const mappings = lines.map((line) => line.split(/\s+/)).filter((words) => words[3] === device && words[4] === inode);
  const descriptors = readdirSync(`/proc/${pid}/fd`)
    .filter((fd) => readlinkSync(`/proc/${pid}/fd/${fd}`) === mappings[0][5])
    .map((fd) => (/^flags:.*0$/m.test(read(`/proc/${pid}/fdinfo/${fd}`)) ? "r" : "w"));
  return [...new Set([...mappings.map(([, mode]) => mode), ...descriptors])];
}
