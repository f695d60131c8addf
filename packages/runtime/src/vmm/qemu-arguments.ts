import { basename } from "node:path";
import { AGENT_PORT_NAME } from "../guest/protocol.ts";
import type { HostCpu } from "./host-cpu.ts";
import { type BootRequest, GUEST_MAC, type LoadRequest, type VmDisk, type VmShape } from "./vmm.ts";

/** The version of the devices below. Snapshots hold it, so a changed device needs a new one beside this. */
export const QEMU_HARDWARE = 1;

/** The launcher listens on these, in the VM's directory, at descriptors from 10 upwards. */
export const SOCKETS = ["qmp", "agent", "console"] as const;
export const STATE_FD = 4;
const TAP_FD = 9;
const FIRST_SOCKET_FD = 10;
export const DISKS = ["root", "rack"] as const;

/** A smaller cache of translated code saves memory, but at 32 MiB Python runs three times slower. */
const TRANSLATION_CACHE_MIB = 64;

export const processMarker = (directory: string): string => `varve-${basename(directory)}`;

/** A comma in the value of an option is doubled. */
const escaped = (value: string): string => value.replaceAll(",", ",,");

export function cpuArguments(cpu: HostCpu): { accelerator: string; model: string; without: readonly string[] } {
  if (cpu.accelerator === "kvm") return { accelerator: "kvm", model: "host", without: ["vmx", "svm"] };
  // Emulated, `rep movsb` moves one byte at a time, and a fifth level of page tables slows every miss.
  const without = ["erms", "fsrm", "la57", "svm"];
  return { accelerator: `tcg,tb-size=${TRANSLATION_CACHE_MIB}`, model: "max", without };
}

function diskArguments(name: (typeof DISKS)[number], disk: VmDisk | undefined): string[] {
  const backend = disk && {
    driver: disk.frontEnd === "ublk" ? "host_device" : "file",
    filename: disk.path,
    locking: "off",
    cache: { direct: true },
    // On a file a discard is a `fallocate`, which the launcher skips.
    discard: disk.frontEnd === "ublk" ? "unmap" : "ignore",
  };
  const node = { "node-name": name, ...(backend ?? { driver: "null-co", "read-zeroes": true }) };
  const device = `virtio-blk-device,id=${name},drive=${name},write-zeroes=off,werror=enospc`;
  return ["-blockdev", JSON.stringify(node), "-device", device];
}

function machineArguments(shape: VmShape, cpu: HostCpu, memoryBackend: string): string[] {
  const { accelerator, model, without } = cpuArguments(cpu);
  return [
    ["-name", processMarker(shape.directory)],
    ["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"],
    ["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"],
    ["-accel", accelerator, "-cpu", [model, ...without.map((feature) => `${feature}=off`)].join(",")],
    ["-machine", "microvm,memory-backend=ram,suppress-vmdesc=on"],
    ["-global", "migration.send-configuration=off"],
    // A modern device saves the state of 1,024 queues, used or not.
    ["-global", "virtio-mmio.force-legacy=on"],
    ["-smp", `${shape.cpuCount}`, "-m", `${shape.memoryMiB}M`],
    ["-object", `${memoryBackend},id=ram,size=${shape.memoryMiB}M,share=off,dump=off`],
    SOCKETS.flatMap((id, index) => ["-chardev", `socket,id=${id},fd=${FIRST_SOCKET_FD + index},server=on,wait=off`]),
    ["-mon", "chardev=qmp,mode=control", "-serial", "chardev:console"],
    diskArguments("root", shape.disk),
    diskArguments("rack", shape.rack),
    [
      "-netdev",
      `tap,id=net,fd=${TAP_FD}`,
      "-device",
      `virtio-net-device,netdev=net,mac=${GUEST_MAC},guest_announce=off`,
    ],
    ["-device", "virtio-serial-device,max_ports=2", "-device", `virtserialport,chardev=agent,name=${AGENT_PORT_NAME}`],
    ["-device", "virtio-balloon-device,free-page-reporting=on"],
  ].flat();
}

function kernelCommandLine(cpu: HostCpu, extra: readonly string[] = []): string {
  const options = ["console=ttyS0", "quiet", "panic=-1", "reboot=t", "pci=off", "transparent_hugepage=never"];
  // Freezing the disk for a snapshot waits out three grace periods.
  options.push("rcupdate.rcu_expedited=1");
  if (cpu.accelerator === "tcg") {
    // Timing one emulated clock against another fails on a busy host, and the boot then hangs.
    if (cpu.tscKHz) options.push(`tsc_early_khz=${cpu.tscKHz}`);
    // An emulated CPU does not speculate.
    options.push("tsc=reliable", "no_timer_check", "mitigations=off", "nosoftlockup");
    // Code at a new address is translated anew, which makes a login shell four times slower.
    options.push("norandmaps");
  }
  return [...options, ...extra].join(" ");
}

export function bootArguments(request: BootRequest, cpu: HostCpu): string[] {
  return [
    ...machineArguments(request, cpu, "memory-backend-ram"),
    ...[
      "-kernel",
      request.kernelPath,
      "-initrd",
      request.initramfsPath,
      "-append",
      kernelCommandLine(cpu, request.extraArguments),
    ],
  ];
}

export function loadArguments(request: LoadRequest, cpu: HostCpu): string[] {
  return [
    ...machineArguments(request, cpu, `memory-backend-file,mem-path=${escaped(request.memoryPath)}`),
    ...["-incoming", `fd:${STATE_FD}`],
  ];
}
