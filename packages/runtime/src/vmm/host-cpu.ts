import { existsSync, readFileSync } from "node:fs";

export interface HostCpu {
  readonly accelerator: "kvm" | "tcg";
  /** Why that accelerator. */
  readonly reason: string;
  readonly tscKHz: number | undefined;
}

/** Judges KVM by the CPU's flags. Some virtual hosts show /dev/kvm without them, and opening it there is unsafe. */
export function inspectHostCpu(
  cpuinfo = readFileSync("/proc/cpuinfo", "utf8"),
  hasKvmNode = (): boolean => existsSync("/dev/kvm"),
): HostCpu {
  // Linux derives BogoMIPS from the counter's rate, while "cpu MHz" follows frequency scaling.
  const bogomips = Number(/^bogomips\s*:\s*([\d.]+)/m.exec(cpuinfo)?.[1]);
  const tscKHz = bogomips > 0 ? Math.round(bogomips * 500) : undefined;
  if (process.env.VARVE_EMULATE === "1") return { accelerator: "tcg", reason: "VARVE_EMULATE is 1", tscKHz };
  const flag = /^flags\s*:.*\s(vmx|svm)(?:\s|$)/m.exec(cpuinfo)?.[1];
  if (!flag) return { accelerator: "tcg", reason: "the CPU has neither vmx nor svm", tscKHz };
  if (!hasKvmNode()) return { accelerator: "tcg", reason: `the CPU has ${flag}, but there is no /dev/kvm`, tscKHz };
  return { accelerator: "kvm", reason: `the CPU has ${flag}`, tscKHz };
}
