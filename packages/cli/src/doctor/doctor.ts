import { defaultCacheDirectory, isCacheFilled } from "@varve/runtime/host";
import { checkSettings } from "../config/checks.ts";
import { printJson } from "../output.ts";
import type { ServeFlags } from "../serve.ts";
import { checkAddons, checkDisk, checkFirecracker, checkGuestFiles, checkPrograms, checkRclone } from "./files.ts";
import { type Finding, fail, ok, warn } from "./finding.ts";
import { Host } from "./host.ts";
import { checkCgroups, checkFuse, checkKernel, checkKvm, checkNftables, checkUblk } from "./kernel.ts";

export type HostFlags = Partial<ServeFlags> & Pick<ServeFlags, "dataDir">;
export type Findings = Record<string, Finding>;

function checkSystem(): Finding {
  const detail = `${process.platform} on ${process.arch}, with Node ${process.versions.node}`;
  if (process.platform !== "linux" || process.arch !== "x64") {
    return fail(detail, "Run the server on Linux on x86-64. The client commands work here.");
  }
  return process.getuid?.() === 0 ? ok(detail) : warn(`${detail}, but not as root`, "Run the server with sudo.");
}

function judgeSettings(flags: HostFlags): Finding {
  try {
    checkSettings(flags);
    return ok("the network, the repository and the directories are well formed");
  } catch (error) {
    return fail((error as Error).message, "Mend the setting, and check it with 'varve serve --show-config'.");
  }
}

export async function examine(flags: HostFlags, host = new Host()): Promise<Findings> {
  const system = checkSystem();
  if (system.status === "fail") return { system };
  const cache = defaultCacheDirectory();
  const isFilled = await isCacheFilled(cache, flags.kernel);
  const kvm = checkKvm(host, flags.vmm === "firecracker");
  const insists = flags.vmm === "firecracker" || Boolean(process.env.VARVE_FIRECRACKER);
  const firecracker = kvm.status === "ok" && flags.vmm !== "qemu" ? await checkFirecracker(cache, insists) : undefined;
  return {
    system,
    settings: judgeSettings(flags),
    kernel: checkKernel(host),
    kvm,
    ...(firecracker && { firecracker }),
    ublk: checkUblk(host),
    fuse: checkFuse(host),
    cgroups: checkCgroups(host),
    nftables: checkNftables(host, flags.network !== "none"),
    addons: checkAddons(),
    programs: checkPrograms({ qemu: firecracker?.status !== "ok", images: !isFilled }),
    ...(flags.workspace && { rclone: checkRclone() }),
    images: checkGuestFiles(host, cache, isFilled),
    disk: checkDisk(host, flags.dataDir, flags.cacheSize),
  };
}

export const isFit = (findings: Findings): boolean => Object.values(findings).every(({ status }) => status !== "fail");

export function printFindings(findings: Findings): void {
  const width = Math.max(...Object.keys(findings).map((name) => name.length));
  for (const [name, finding] of Object.entries(findings)) {
    const head = `${finding.status.padEnd(4)}  ${name.padEnd(width)}  `;
    console.log(head + finding.detail);
    if (finding.status !== "ok") console.log(" ".repeat(head.length) + finding.mend);
  }
}

export async function doctor(flags: HostFlags & { readonly json?: boolean }): Promise<void> {
  const findings = await examine(flags);
  if (flags.json) printJson({ fit: isFit(findings), checks: findings });
  else printFindings(findings);
  if (!isFit(findings)) process.exitCode = 1;
}
