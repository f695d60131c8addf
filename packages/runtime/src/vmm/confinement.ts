// What both drivers ask of their jails.
import { existsSync } from "node:fs";
import { join } from "node:path";
import { RuntimeError } from "../errors.ts";
import type { CgroupLimits } from "../jail/cgroup.ts";
import type { Jail } from "../jail/jail.ts";
import type { Jails } from "../jail/jails.ts";
import type { Step } from "../jail/launcher.ts";
import { TAP_NAME, type Vm, type VmShape } from "./vmm.ts";

/** Each has this name in every jail, since a snapshot may hold it. */
export const DISKS = ["root", "rack"] as const;
export const STATE_FILE = "state";
export const STATE_BYTES_MAX = 16 << 20;
/** What a VMM says of its memory must not send the server through a whole address space. */
export const MEMORY_BYTES_MAX = 2 ** 42;

/** For the VMM itself and its sockets' buffers. */
const OVERHEAD_BYTES = 256 << 20;
/** For translated code, for page tables, and for enough page cache that a full guest does not thrash. */
const OVERHEAD_SHARE = 1 / 8;
/** QEMU has up to 64 for its disks. */
const THREADS_BESIDE_CPUS = 96;

/**
 * Page cache counts too, but the kernel reclaims it before it kills, so no VM dies of being the first to touch what
 * others share. One more core than the guest's serves its devices.
 */
export function limitsFor({ memoryMiB, cpuCount }: VmShape, extraBytes = 0): CgroupLimits {
  const memoryBytes = memoryMiB * 2 ** 20 * (1 + OVERHEAD_SHARE) + OVERHEAD_BYTES + extraBytes;
  return { memoryBytes, cores: cpuCount + 1, threads: cpuCount + THREADS_BESIDE_CPUS };
}

export const TAP_FD = 9;
export const tapStep: Step = ["tap", TAP_NAME, TAP_FD];

export function diskSteps({ disk: root, rack }: VmShape): Step[] {
  const disks = { root, rack };
  return DISKS.map((name) => [disks[name].frontEnd === "ublk" ? "device" : "lend", disks[name].path, name]);
}

/** Of the names in a VM's directory, the one that tells whose it is. */
export const DRIVER_MARKS = { qemu: "qmp", firecracker: "firecracker" } as const;

/** Leaves out the VMs that end meanwhile. It ends none for being another driver's. */
export async function adoptVms(
  jails: Jails,
  parent: string,
  driver: keyof typeof DRIVER_MARKS,
  attach: (jail: Jail) => Promise<Vm>,
): Promise<Map<string, Vm>> {
  const found = jails.adopt(parent);
  for (const [other, mark] of Object.entries(DRIVER_MARKS)) {
    if (other === driver || ![...found.values()].some((jail) => existsSync(join(jail.directory, mark)))) continue;
    for (const jail of found.values()) jail.release();
    const mend = `Start the server with --vmm ${other}, and kill them or pause them without memory.`;
    throw new RuntimeError("HOST_UNFIT", `VMs of this data directory still run under ${other}. ${mend}`);
  }
  const adopted = new Map<string, Vm>();
  for (const [name, jail] of found) {
    try {
      adopted.set(name, await attach(jail));
    } catch (error) {
      if (!(error instanceof RuntimeError)) throw error;
      void jail.kill();
    }
  }
  return adopted;
}
