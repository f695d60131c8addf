import { basename } from "node:path";
import { AGENT_PORT_NAME } from "../guest/protocol.ts";
import type { Step } from "../jail/launcher.ts";
import { type DISKS, TAP_FD } from "./confinement.ts";
import type { HostCpu } from "./host-cpu.ts";
import { kernelCommandLine } from "./kernel-arguments.ts";
import { type BootRequest, GUEST_MAC, type LoadRequest, type VmDisk, type VmShape } from "./vmm.ts";

/** The version of the devices below. Snapshots hold it, so a changed device needs a new one beside this. */
export const QEMU_HARDWARE = 1;

/** They lie in the VM's directory. QEMU is handed these and all else that its jail does not show as descriptors. */
const SOCKETS = ["qmp", "agent", "console"] as const;
const [MEMORY_FD, STATE_FD, FIRST_SOCKET_FD] = [0, 4, 10];

/** A smaller cache of translated code saves memory, but at 32 MiB Python runs three times slower. */
const translationCacheMiB = (memoryMiB: number): number =>
  memoryMiB <= 1024 ? 44 : Math.min(Math.floor(memoryMiB / 16), 512);

export function cpuArguments(cpu: HostCpu): { model: string; without: readonly string[] } {
  if (cpu.accelerator === "kvm") return { model: "host", without: ["vmx", "svm"] };
  // Emulated, `rep movsb` moves one byte at a time, and a fifth level of page tables slows every miss.
  const without = ["erms", "fsrm", "la57", "svm"];
  return { model: "max", without };
}

function diskArguments(name: (typeof DISKS)[number], disk: VmDisk): string[] {
  const node = {
    "node-name": name,
    driver: disk.frontEnd === "ublk" ? "host_device" : "file",
    filename: name,
    locking: "off",
    cache: { direct: true },
    discard: "unmap",
  };
  const device = `virtio-blk-device,id=${name},drive=${name},write-zeroes=off,werror=enospc`;
  return ["-blockdev", JSON.stringify(node), "-device", device];
}

function machineArguments(shape: VmShape, cpu: HostCpu, memoryBackend: string): string[] {
  const { model, without } = cpuArguments(cpu);
  const accelerator = cpu.accelerator === "kvm" ? "kvm" : `tcg,tb-size=${translationCacheMiB(shape.memoryMiB)}`;
  return [
    ["-name", `varve-${basename(shape.directory)}`],
    ["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"],
    ["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"],
    ["-accel", accelerator, "-cpu", [model, ...without.map((feature) => `${feature}=off`)].join(",")],
    // The guest has no use for the emulated PIT, which would wake QEMU 36 times a second.
    ["-machine", `microvm,memory-backend=ram,suppress-vmdesc=on${cpu.accelerator === "tcg" ? ",pit=off" : ""}`],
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

export function bootArguments(request: BootRequest, cpu: HostCpu): string[] {
  return [
    ...machineArguments(request, cpu, "memory-backend-ram"),
    ...["-kernel", "kernel", "-initrd", "initramfs", "-append", kernelCommandLine(cpu, request.extraArguments)],
  ];
}

export function loadArguments(shape: VmShape, cpu: HostCpu): string[] {
  // There is no such file. The launcher's filter answers with `MEMORY_FD`.
  return [...machineArguments(shape, cpu, "memory-backend-file,mem-path=memory"), "-incoming", `fd:${STATE_FD}`];
}

export const listenSteps: readonly Step[] = SOCKETS.map((name, index) => ["listen", name, FIRST_SOCKET_FD + index]);

export function snapshotSteps({ memoryPath, statePath }: Pick<LoadRequest, "memoryPath" | "statePath">): Step[] {
  return [
    ["open", memoryPath, MEMORY_FD],
    ["open", statePath, STATE_FD],
  ];
}
