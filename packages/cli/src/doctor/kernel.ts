// What the server needs of the host's kernel.
import { join } from "node:path";
import { CONTROLLERS, inspectHostCpu, locateCgroup } from "@varve/runtime/host";
import { type Finding, fail, ok, warn } from "./finding.ts";
import type { Host } from "./host.ts";

const LIBRARY_DIRECTORIES = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/lib"];
const NETWORK_MODULES = {
  nf_tables: "NF_TABLES",
  nf_conntrack_netlink: "NF_CT_NETLINK",
  nf_nat: "NF_NAT",
  veth: "VETH",
};
const CGROUP_MEND = "Mount /sys/fs/cgroup for writing, with those controllers. A container needs --privileged.";

export function checkKernel(host: Host): Finding {
  const detail = `Linux ${host.release}`;
  return host.isAtLeast(5, 9)
    ? ok(detail)
    : fail(`${detail} is too old`, "Boot Linux 5.9 or later. From 6.8 it has ublk.");
}

/** It goes by the CPU's flags. Some virtual hosts show /dev/kvm without them, and opening it there is unsafe. */
export function checkKvm(host: Host, isRequired: boolean): Finding {
  const { accelerator, reason, flags } = inspectHostCpu(host.read("/proc/cpuinfo"), () => host.has("/dev/kvm"));
  if (accelerator === "kvm") return ok(reason);
  const module = flags.includes("vmx") ? "kvm_intel" : flags.includes("svm") ? "kvm_amd" : undefined;
  const mend = !module
    ? "Turn virtualisation on in the firmware, or nested virtualisation in the hypervisor."
    : host.has("/dev/kvm")
      ? "Turn the setting emulate off."
      : `Run 'modprobe ${module}', or give the container /dev/kvm.`;
  if (isRequired) return fail(`${reason}, and Firecracker needs KVM`, `${mend} Or set vmm to auto.`);
  return warn(`${reason}, so guests are emulated: slow, and no security boundary`, mend);
}

export function checkUblk(host: Host): Finding {
  const lacking = (reason: string, mend: string): Finding => warn(`${reason}, so disks go through FUSE`, mend);
  if (!host.isAtLeast(6, 8)) return lacking("the kernel is too old", "Boot Linux 6.8 or later.");
  if (host.read("/proc/sys/kernel/io_uring_disabled").trim() === "2") {
    return lacking("io_uring is turned off", "Run 'sysctl kernel.io_uring_disabled=1', which allows it to root.");
  }
  if (host.has("/dev/ublk-control")) return ok("/dev/ublk-control");
  if (host.has("/sys/module/ublk_drv"))
    return lacking("there is no /dev/ublk-control", "Give the container the host's /dev.");
  if (host.hasModule("ublk_drv", "BLK_DEV_UBLK")) return ok("the server will load ublk_drv");
  const mend =
    "Boot a kernel with CONFIG_BLK_DEV_UBLK. On Ubuntu, run 'apt-get install linux-modules-extra-$(uname -r)'.";
  return lacking("there is no ublk_drv", mend);
}

export function checkFuse(host: Host): Finding {
  if (host.has("/dev/fuse")) return ok("/dev/fuse");
  return fail("there is no /dev/fuse", "Run 'modprobe fuse', or give the container that device.");
}

export function checkCgroups(host: Host): Finding {
  let place: ReturnType<typeof locateCgroup>;
  try {
    place = locateCgroup(host.read("/proc/self/cgroup"), host.read("/proc/self/mountinfo"));
  } catch {
    return fail(`the controllers ${CONTROLLERS.join(", ")} are not all mounted`, CGROUP_MEND);
  }
  const readOnly = Object.values(place.directories).find((directory) => host.isMountedReadOnly(directory));
  if (readOnly) return fail(`${readOnly} is read-only`, CGROUP_MEND);
  if (place.version === 1) return ok("version 1");
  // The server climbs until it finds them, so what counts is the top.
  let top = place.directories.memory;
  while (host.has(join(top, "../cgroup.controllers"))) top = join(top, "..");
  const offered = host.read(join(top, "cgroup.controllers")).split(/\s/);
  const missing = CONTROLLERS.filter((name) => !offered.includes(name));
  if (missing.length === 0) return ok("version 2");
  const mend = "Take cgroup_disable off the kernel's command line, or delegate it to the container.";
  return fail(`${top} lacks the controller ${missing.join(", ")}`, mend);
}

export function checkNftables(host: Host, isUsed: boolean): Finding {
  if (!isUsed) return ok("not needed, since guests have no network");
  const lacking = (detail: string, mend: string): Finding => fail(detail, `${mend} Or set network to none.`);
  if (!LIBRARY_DIRECTORIES.some((directory) => host.has(join(directory, "libnftables.so.1")))) {
    return lacking("there is no libnftables", "Run 'apt-get install nftables'.");
  }
  if (!host.has("/dev/net/tun")) {
    return lacking("there is no /dev/net/tun", "Run 'modprobe tun', or give the container that device.");
  }
  if (host.isMountedReadOnly("/proc/sys/net/ipv4/ip_forward")) {
    return lacking("/proc/sys is read-only", "A container needs --privileged.");
  }
  const states = Object.entries(NETWORK_MODULES).map(([name, option]) => ({ name, has: host.hasModule(name, option) }));
  const named = (has: boolean | undefined): string =>
    states.flatMap((state) => (state.has === has ? state.name : [])).join(", ");
  if (named(false)) return lacking(`the kernel has no ${named(false)}`, "Boot the distribution's kernel.");
  if (named(undefined)) {
    return warn(
      `cannot tell whether the kernel has ${named(undefined)}`,
      "Give the container the host's /lib/modules.",
    );
  }
  if (host.hasModule("sch_tbf", "NET_SCH_TBF") === false) {
    return warn("the kernel has no sch_tbf, which bandwidth limits need", "Boot the distribution's kernel.");
  }
  return ok(`libnftables, tun, ${named(true)}`);
}
