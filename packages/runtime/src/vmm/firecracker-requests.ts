// All that the driver asks of Firecracker's API. Paths are in the jail, and so the same for every VM.
import { DISKS, STATE_FILE } from "./confinement.ts";
import type { HostCpu } from "./host-cpu.ts";
import { kernelCommandLine } from "./kernel-arguments.ts";
import { type BootRequest, type DiskLimits, GUEST_MAC, TAP_NAME } from "./vmm.ts";

/** The version of the devices below. Snapshots hold it, so a changed device needs a new one beside this. */
export const FIRECRACKER_HARDWARE = 1;

export const API_SOCKET = "firecracker.sock";
export const VSOCK_SOCKET = "vsock.sock";
export const MEMORY_FILE = "memory";
export const LOADED_STATE_FILE = "loaded-state";
export const CHANGES_FILE = "changes";

const GUEST_CID = 3;
const REFILL_MS = 1000;

export interface ApiRequest {
  readonly method: "PUT" | "PATCH";
  readonly path: string;
  readonly body: object;
  /** A refusal that counts as success. */
  readonly expectedFault?: RegExp;
}

const put = (path: string, body: object): ApiRequest => ({ method: "PUT", path, body });
const patch = (path: string, body: object): ApiRequest => ({ method: "PATCH", path, body });

export function bootRequests(
  shape: Pick<BootRequest, "cpuCount" | "memoryMiB" | "extraArguments">,
  cpu: HostCpu,
): ApiRequest[] {
  const commandLine = kernelCommandLine(cpu, ["VARVE_PORT=vsock", ...(shape.extraArguments ?? [])]);
  // With any other cache type a guest's flush is dropped.
  const drive = { is_root_device: false, is_read_only: false, cache_type: "Writeback" };
  return [
    put("/machine-config", { vcpu_count: shape.cpuCount, mem_size_mib: shape.memoryMiB, track_dirty_pages: true }),
    put("/boot-source", { kernel_image_path: "kernel", initrd_path: "initramfs", boot_args: commandLine }),
    ...DISKS.map((name) => put(`/drives/${name}`, { drive_id: name, path_on_host: name, ...drive })),
    put("/network-interfaces/net", { iface_id: "net", host_dev_name: TAP_NAME, guest_mac: GUEST_MAC }),
    put("/vsock", { guest_cid: GUEST_CID, uds_path: VSOCK_SOCKET }),
    put("/balloon", { amount_mib: 0, deflate_on_oom: false, free_page_reporting: true }),
    put("/actions", { action_type: "InstanceStart" }),
  ];
}

export const loadRequest: ApiRequest = put("/snapshot/load", {
  snapshot_path: LOADED_STATE_FILE,
  mem_backend: { backend_type: "File", backend_path: MEMORY_FILE },
  track_dirty_pages: true,
  resume_vm: true,
});

export const saveRequest: ApiRequest = put("/snapshot/create", {
  snapshot_type: "Diff",
  snapshot_path: STATE_FILE,
  mem_file_path: CHANGES_FILE,
});

/** Resets vsock as every snapshot does, and is then refused, before it has copied or forgotten any dirty page. */
export const resetVsockRequest: ApiRequest = {
  ...put("/snapshot/create", { snapshot_type: "Diff", snapshot_path: STATE_FILE, mem_file_path: "/" }),
  expectedFault: /memory backing file/i,
};

export const stopRequest: ApiRequest = patch("/vm", { state: "Paused" });
export const resumeRequest: ApiRequest = patch("/vm", { state: "Resumed" });

/** A bucket of size 0 is no limit. Firecracker has none that disks share, so each gets the whole. */
export function limitRequests({ bytesPerSecond = 0, operationsPerSecond = 0 }: DiskLimits): ApiRequest[] {
  const bucket = (size: number): object => ({ size, refill_time: REFILL_MS });
  const limiter = { bandwidth: bucket(bytesPerSecond), ops: bucket(operationsPerSecond) };
  return DISKS.map((name) => patch(`/drives/${name}`, { drive_id: name, rate_limiter: limiter }));
}
