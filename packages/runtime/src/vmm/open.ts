import { messageOf } from "@varve/native/portable";
import { RuntimeError } from "../errors.ts";
import { Firecracker } from "./firecracker.ts";
import { findFirecracker, type Installation } from "./firecracker-release.ts";
import { type HostCpu, inspectHostCpu } from "./host-cpu.ts";
import { Qemu } from "./qemu.ts";
import type { Vmm } from "./vmm.ts";

const VMM_CHOICES = ["auto", "firecracker", "qemu"] as const;
export type VmmChoice = (typeof VMM_CHOICES)[number];

export interface VmmOptions {
  readonly choice?: VmmChoice;
  /** Where set-up puts Firecracker. */
  readonly cacheDirectory: string;
}

/** Without `firecracker` it is QEMU. `cpu.reason` says why. */
export interface Decision {
  readonly cpu: HostCpu;
  readonly firecracker?: Installation;
}

export async function decide(options: VmmOptions, cpu: HostCpu, env = process.env): Promise<Decision> {
  const { choice = "auto", cacheDirectory } = options;
  const and = (reason: string): Decision => ({ cpu: { ...cpu, reason: `${cpu.reason} and ${reason}` } });
  if (cpu.accelerator !== "kvm") {
    if (choice !== "firecracker") return { cpu };
    throw new RuntimeError("HOST_UNFIT", `Firecracker needs KVM, but ${cpu.reason}. Use --vmm qemu.`);
  }
  if (choice === "qemu") return and("--vmm is qemu");
  try {
    return { cpu, firecracker: await findFirecracker(cacheDirectory, env) };
  } catch (cause) {
    if (choice === "auto" && !env.VARVE_FIRECRACKER) return and(messageOf(cause));
    const mend = "Name a good copy in VARVE_FIRECRACKER, or unset that and run 'varve setup'.";
    throw new RuntimeError("HOST_UNFIT", `${messageOf(cause)}. ${mend}`, { cause });
  }
}

/** By default Firecracker on a KVM host, QEMU on KVM if there is no Firecracker, and otherwise emulation. */
export async function openVmm(options: VmmOptions): Promise<Vmm> {
  const { cpu, firecracker } = await decide(options, inspectHostCpu());
  return firecracker ? new Firecracker(firecracker, cpu) : Qemu.open(cpu);
}
