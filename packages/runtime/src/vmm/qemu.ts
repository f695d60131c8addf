import { spawn } from "node:child_process";
import { existsSync, realpathSync } from "node:fs";
import { dirname, join } from "node:path";
import { Duplex } from "node:stream";
import { text } from "node:stream/consumers";
import { z } from "zod";
import { RuntimeError } from "../errors.ts";
import { findProgram } from "../host/programs.ts";
import { type JailPlan, Jails, provide } from "../jail/jails.ts";
import type { Step } from "../jail/launcher.ts";
import { whyIncompatible } from "./compatibility.ts";
import { adoptVms, diskSteps, limitsFor, STATE_BYTES_MAX, STATE_FILE, tapStep } from "./confinement.ts";
import type { HostCpu } from "./host-cpu.ts";
import {
  bootArguments,
  cpuArguments,
  listenSteps,
  loadArguments,
  QEMU_HARDWARE,
  snapshotSteps,
} from "./qemu-arguments.ts";
import { QemuVm } from "./qemu-vm.ts";
import { Qmp } from "./qmp.ts";
import type { BootRequest, LoadRequest, Vm, Vmm, VmmIdentity, VmShape } from "./vmm.ts";

const versionSchema = z.object({ qemu: z.object({ major: z.number(), minor: z.number(), micro: z.number() }) });
const modelSchema = z.object({ model: z.object({ props: z.record(z.string(), z.unknown()) }) });

async function identify(program: string, cpu: HostCpu): Promise<VmmIdentity> {
  const { model, without } = cpuArguments(cpu);
  const child = spawn(program, ["-accel", cpu.accelerator, "-M", "none", "-nodefaults", "-nographic", "-qmp", "stdio"]);
  const complaint = text(child.stderr);
  const qmp = new Qmp(Duplex.from({ readable: child.stdout, writable: child.stdin }));
  child.once("close", () => qmp.close());
  try {
    const [{ qemu }, expansion] = await Promise.all([
      qmp.execute("query-version").then(versionSchema.parse),
      qmp.execute("query-cpu-model-expansion", { type: "static", model: { name: model } }).then(modelSchema.parse),
    ]);
    const { props } = expansion.model;
    return {
      name: "qemu",
      version: `${qemu.major}.${qemu.minor}.${qemu.micro}`,
      accelerator: cpu.accelerator,
      hardware: QEMU_HARDWARE,
      cpuVendor: String(props.vendor),
      cpuFeatures: Object.keys(props)
        .filter((name) => props[name] === true && !without.includes(name))
        .sort(),
    };
  } catch (cause) {
    child.kill("SIGKILL");
    const mend = cpu.accelerator === "kvm" ? " To do without KVM, set VARVE_EMULATE=1." : "";
    throw new RuntimeError("HOST_UNFIT", `${program} does not run: ${(await complaint).trim()}${mend}`, { cause });
  } finally {
    child.kill("SIGKILL");
  }
}

/** Stock QEMU's `microvm`, on KVM or under software emulation. */
export class Qemu implements Vmm {
  readonly identity: VmmIdentity;
  readonly summary: string;
  readonly #program: string;
  readonly #cpu: HostCpu;
  readonly #installation: readonly Step[];
  readonly #jails = new Jails();

  private constructor(program: string, cpu: HostCpu, identity: VmmIdentity) {
    this.#program = program;
    this.#cpu = cpu;
    this.#installation = showInstallation(program);
    this.identity = identity;
    this.summary =
      cpu.accelerator === "kvm"
        ? `QEMU ${identity.version} on KVM, as ${cpu.reason}.`
        : `QEMU ${identity.version} under software emulation, as ${cpu.reason}. Emulation is slow, and QEMU does not count it as a security boundary.`;
  }

  static async open(cpu: HostCpu): Promise<Qemu> {
    const program = realpathSync(findProgram("qemu-system-x86_64"));
    return new Qemu(program, cpu, await identify(program, cpu));
  }

  whyNot(saved: VmmIdentity): string | undefined {
    return whyIncompatible(saved, this.identity);
  }

  async boot(request: BootRequest): Promise<Vm> {
    const files = [provide(request.kernelPath, "kernel"), provide(request.initramfsPath, "initramfs")];
    return this.#launch(request, bootArguments(request, this.#cpu), [], files);
  }

  async load(request: LoadRequest): Promise<Vm> {
    return this.#launch(request, loadArguments(request, this.#cpu), snapshotSteps(request), []);
  }

  adopt(parent: string): Promise<Map<string, Vm>> {
    return adoptVms(this.#jails, parent, "qemu", (jail) => QemuVm.attach(jail));
  }

  #launch(shape: VmShape, args: string[], descriptors: Step[], files: Step[]): Promise<Vm> {
    const inside: Step[] = [tapStep, ...this.#installation, ...files, ...diskSteps(shape)];
    if (this.#cpu.accelerator === "kvm") inside.push(["device", "/dev/kvm", "dev/kvm"]);
    inside.push(["create", STATE_FILE], ["enter"], ["filter"]);
    const plan: JailPlan = {
      directory: shape.directory,
      limits: limitsFor(shape),
      networkNamespace: shape.networkNamespace,
      before: [...listenSteps, ...descriptors],
      root: { path: "jail", freeBytes: STATE_BYTES_MAX },
      inside,
      command: [this.#program, ...args],
    };
    return this.#jails.start(plan, (jail) => QemuVm.attach(jail));
  }
}

/** The program, its libraries and its firmware. */
function showInstallation(program: string): Step[] {
  const prefix = dirname(dirname(program));
  const own = ["lib", "share/qemu", "share/seabios"].map((name) => join(prefix, name));
  const paths = new Set(["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", ...own, program]);
  return [...paths].filter(existsSync).map((path) => ["show", path, `.${path}`]);
}
