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

/** Flags that no running guest depends on. Most come and go with the host's kernel, its options and its firmware. */
const HOST_ONLY_FLAGS = [
  // What Linux has concluded or turned on for itself.
  "constant_tsc nonstop_tsc tsc_known_freq tsc_reliable art rep_good nopl xtopology cpuid cpuid_fault extd_apicid",
  "amd_dcm ht hypervisor pti invpcid_single split_lock_detect user_shstk",
  // Power and heat.
  "acpi aperfmperf cpb cppc dtherm epb est hfi hw_pstate hwp hwp_.* ida monitor pbe pln pts rapl tm tm2",
  // Profiling, and the sharing out of caches.
  "amd_lbr_v2 arch_lbr arch_perfmon bts ds_cpl dtes64 dts ibs intel_pt pebs cat_l. cdp_l. cqm cqm_.* mba rdt_a",
  // How the host runs guests.
  "ept ept_ad flexpriority tpr_shadow vnmi vpid avic x2avic decodeassists flushbyasid lbrv npt nrip_save pausefilter",
  "pfthreshold svm_lock tsc_scale v_spec_ctrl v_vmsave_vmload vgif vmcb_clean",
  // The platform.
  "amd_ppin intel_ppin dca pconfig sdbg sev sev_.* skinit sme smx tme wdt xtpr",
];
const HOST_ONLY_FLAG = new RegExp(`^(${HOST_ONLY_FLAGS.join(" ").replaceAll(" ", "|")})$`);

/** What a guest that is given the host's own CPU may need wherever it is restored. An unknown flag counts. */
export const guestFeatures = ({ flags }: HostCpu): string[] => flags.filter((flag) => !HOST_ONLY_FLAG.test(flag));
