import { existsSync, readFileSync } from "node:fs";

export interface HostCpu {
  readonly accelerator: "kvm" | "tcg";
  /** Why that accelerator. */
  readonly reason: string;
  readonly tscKHz: number | undefined;
  readonly vendor: string;
  readonly flags: readonly string[];
}

/** Judges KVM by the CPU's flags. Some virtual hosts show /dev/kvm without them, and opening it there is unsafe. */
export function inspectHostCpu(
  cpuinfo = readFileSync("/proc/cpuinfo", "utf8"),
  hasKvmNode = (): boolean => existsSync("/dev/kvm"),
): HostCpu {
  // Linux derives BogoMIPS from the counter's rate, while "cpu MHz" follows frequency scaling.
  const bogomips = Number(/^bogomips\s*:\s*([\d.]+)/m.exec(cpuinfo)?.[1]);
  const tscKHz = bogomips > 0 ? Math.round(bogomips * 500) : undefined;
  const field = (name: string): string => new RegExp(`^${name}\\s*: (.*)`, "m").exec(cpuinfo)?.[1] ?? "";
  const cpu = { tscKHz, vendor: field("vendor_id"), flags: field("flags").split(" ").sort() };
  const emulated = (reason: string): HostCpu => ({ ...cpu, accelerator: "tcg", reason });
  if (process.env.VARVE_EMULATE === "1") return emulated("VARVE_EMULATE is 1");
  const flag = cpu.flags.find((name) => name === "vmx" || name === "svm");
  if (!flag) return emulated("the CPU has neither vmx nor svm");
  if (!hasKvmNode()) return emulated(`the CPU has ${flag}, but there is no /dev/kvm`);
  return { ...cpu, accelerator: "kvm", reason: `the CPU has ${flag}` };
}
