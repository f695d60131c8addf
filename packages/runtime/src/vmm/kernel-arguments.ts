import type { HostCpu } from "./host-cpu.ts";

export function kernelCommandLine(cpu: HostCpu, extra: readonly string[] = []): string {
  const options = ["console=ttyS0", "quiet", "panic=-1", "reboot=t", "pci=off", "transparent_hugepage=never"];
  // Freezing the disk for a snapshot waits out three grace periods.
  options.push("rcupdate.rcu_expedited=1");
  // With it on, Docker runs no container unless the image has AppArmor's tools.
  options.push("apparmor=0");
  if (cpu.accelerator === "tcg") {
    // Timing one emulated clock against another fails on a busy host, and the boot then hangs.
    if (cpu.tscKHz) options.push(`tsc_early_khz=${cpu.tscKHz}`);
    // An emulated CPU does not speculate.
    options.push("tsc=reliable", "no_timer_check", "mitigations=off", "nosoftlockup");
    // QEMU 7.2's `cmpxchg16b` can leave garbage in the flags, which an interrupt then makes real. The kernel's
    // allocator uses it constantly. Programs still see the feature.
    options.push("clearcpuid=cx16");
    // Code at a new address is translated anew, which makes a login shell four times slower.
    options.push("norandmaps");
    // A quarter of an emulated boot: the ciphers' self-tests, and timing a CPU for an entropy source that only FIPS needs.
    options.push("cryptomgr.notests", "initcall_blacklist=jent_mod_init");
  }
  return [...options, ...extra].join(" ");
}
