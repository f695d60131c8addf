import { readFileSync, statSync } from "node:fs";
import { basename, join } from "node:path";
import { RuntimeError } from "../errors.ts";
import { type JailPlan, Jails, provide } from "../jail/jails.ts";
import { type Step, UID_PLACEHOLDER } from "../jail/launcher.ts";
import { whyIncompatible } from "./compatibility.ts";
import { adoptVms, DRIVER_MARKS, diskSteps, limitsFor, STATE_BYTES_MAX, tapStep } from "./confinement.ts";
import type { Installation } from "./firecracker-release.ts";
import {
  API_SOCKET,
  type ApiRequest,
  bootRequests,
  FIRECRACKER_HARDWARE,
  LOADED_STATE_FILE,
  limitRequests,
  loadRequest,
  MEMORY_FILE,
} from "./firecracker-requests.ts";
import { CONSOLE_PIPE, FirecrackerVm } from "./firecracker-vm.ts";
import { guestFeatures, type HostCpu } from "./host-cpu.ts";
import type { BootRequest, LoadRequest, Vm, Vmm, VmmIdentity, VmShape } from "./vmm.ts";

const CPU_COUNT_MAX = 32;

/** Only builds for musl, as the official ones are, have a filter. */
const isBuiltForGlibc = (program: Buffer): boolean => program.includes("GLIBC_");

/** Stock Firecracker under its jailer. */
export class Firecracker implements Vmm {
  readonly identity: VmmIdentity;
  readonly summary: string;
  readonly #installation: Installation;
  readonly #cpu: HostCpu;
  readonly #jails = new Jails();

  constructor(installation: Installation, cpu: HostCpu) {
    const { firecracker, version } = installation;
    this.#installation = installation;
    this.#cpu = cpu;
    this.identity = {
      name: "firecracker",
      version,
      accelerator: "kvm",
      hardware: FIRECRACKER_HARDWARE,
      cpuVendor: cpu.vendor,
      cpuFeatures: guestFeatures(cpu),
    };
    const warning = isBuiltForGlibc(readFileSync(firecracker))
      ? ` ${firecracker} is built for glibc, and so has no seccomp filter. Use the official release.`
      : "";
    this.summary = `Firecracker ${version} on KVM, as ${cpu.reason}.${warning}`;
  }

  whyNot(saved: VmmIdentity): string | undefined {
    return whyIncompatible(saved, this.identity);
  }

  async boot(request: BootRequest): Promise<Vm> {
    if (request.cpuCount > CPU_COUNT_MAX) {
      throw new RuntimeError("BAD_REQUEST", `Firecracker gives a VM at most ${CPU_COUNT_MAX} CPUs. Ask for fewer.`);
    }
    const files = [provide(request.kernelPath, "kernel"), provide(request.initramfsPath, "initramfs")];
    return this.#launch(request, files, bootRequests(request, this.#cpu));
  }

  async load(request: LoadRequest): Promise<Vm> {
    const files: Step[] = [["show", request.memoryPath, MEMORY_FILE], provide(request.statePath, LOADED_STATE_FILE)];
    // A snapshot holds its disks' limits.
    return this.#launch(request, files, [loadRequest, ...limitRequests({})]);
  }

  adopt(parent: string): Promise<Map<string, Vm>> {
    return adoptVms(this.#jails, parent, "firecracker", async (jail) => new FirecrackerVm(jail));
  }

  /** The launcher makes the namespaces, the cgroup and the files. The jailer adds its devices, and gives up root. */
  #launch(shape: VmShape, files: Step[], requests: ApiRequest[]): Promise<Vm> {
    const { firecracker, jailer } = this.#installation;
    const { directory, networkNamespace } = shape;
    const id = basename(directory);
    // Its dirty pages pass through the jail, and the jailer copies the program there.
    const freeBytes = shape.memoryMiB * 2 ** 20 + STATE_BYTES_MAX + statSync(firecracker).size;
    const plan: JailPlan = {
      directory,
      limits: limitsFor(shape, freeBytes),
      networkNamespace,
      before: [["pipe", CONSOLE_PIPE, 1]],
      root: { path: join(DRIVER_MARKS.firecracker, basename(firecracker), id, "root"), freeBytes },
      // The jailer closes the descriptor, and Firecracker opens the tap again as its owner.
      inside: [tapStep, ...files, ...diskSteps(shape)],
      command: [
        ...[jailer, "--id", id, "--exec-file", firecracker, "--uid", UID_PLACEHOLDER, "--gid", UID_PLACEHOLDER],
        ...["--chroot-base-dir", join(directory, DRIVER_MARKS.firecracker)],
        // Its log shares the console's pipe. What its API refuses is in the answer already.
        ...["--", "--api-sock", API_SOCKET, "--level", "Error", "--module", "vmm"],
      ],
    };
    return this.#jails.start(plan, async (jail) => new FirecrackerVm(jail).start(requests));
  }
}
