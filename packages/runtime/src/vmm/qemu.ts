import { spawn } from "node:child_process";
import { once } from "node:events";
import { closeSync, existsSync, openSync, readdirSync, readFileSync, readlinkSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { Duplex, type Readable } from "node:stream";
import { text } from "node:stream/consumers";
import { ProcessHandle } from "@varve/native";
import { z } from "zod";
import { RuntimeError } from "../errors.ts";
import { findProgram } from "../host/programs.ts";
import { type HostCpu, inspectHostCpu } from "./host-cpu.ts";
import { bootArguments, cpuArguments, loadArguments, processMarker, QEMU_HARDWARE, SOCKETS } from "./qemu-arguments.ts";
import { LOG_FILE, QemuVm } from "./qemu-vm.ts";
import { Qmp } from "./qmp.ts";
import type { BootRequest, LoadRequest, Vm, Vmm, VmmIdentity, VmShape } from "./vmm.ts";

export const LAUNCHER = join(import.meta.dirname, "../../build/varve-launch");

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

  private constructor(program: string, cpu: HostCpu, identity: VmmIdentity) {
    this.#program = program;
    this.#cpu = cpu;
    this.identity = identity;
    this.summary =
      cpu.accelerator === "kvm"
        ? `QEMU ${identity.version} on KVM, as ${cpu.reason}.`
        : `QEMU ${identity.version} under software emulation, as ${cpu.reason}. Emulation is slow, and QEMU does not count it as a security boundary.`;
  }

  static async open(): Promise<Qemu> {
    const program = findProgram("qemu-system-x86_64");
    if (!existsSync(LAUNCHER)) throw new RuntimeError("HOST_UNFIT", `${LAUNCHER} is not built. Run 'npm run setup'.`);
    const cpu = inspectHostCpu();
    return new Qemu(program, cpu, await identify(program, cpu));
  }

  whyNot(saved: VmmIdentity): string | undefined {
    const own = this.identity;
    // `microvm` has no versioned machine types, so QEMU promises nothing from one release to the next.
    const describe = ({ name, version, accelerator }: VmmIdentity): string =>
      `${name} ${version.split(".", 2).join(".")} (${accelerator})`;
    if (describe(saved) !== describe(own))
      return `it was saved by ${describe(saved)}, and this host has ${describe(own)}`;
    if (saved.hardware > own.hardware) return "it has devices that only a later release of Varve knows";
    if (saved.cpuVendor !== own.cpuVendor) return `its CPU is ${saved.cpuVendor}, and this host's is ${own.cpuVendor}`;
    const missing = saved.cpuFeatures.filter((feature) => !own.cpuFeatures.includes(feature));
    return missing.length > 0 ? `this host's CPU lacks ${missing.join(", ")}` : undefined;
  }

  boot(request: BootRequest): Promise<Vm> {
    return this.#launch(request, bootArguments(request, this.#cpu));
  }

  load(request: LoadRequest): Promise<Vm> {
    return this.#launch(request, loadArguments(request, this.#cpu), request.statePath);
  }

  async adopt(parent: string): Promise<Map<string, Vm>> {
    const adopted = new Map<string, Vm>();
    for (const pid of readdirSync("/proc").map(Number).filter(Number.isInteger)) {
      const directory = vmDirectoryOf(pid);
      if (directory === undefined || dirname(directory) !== parent) continue;
      const handle = ProcessHandle.open(pid);
      // The number may have gone to another process before the handle held it.
      if (!handle || vmDirectoryOf(pid) !== directory) handle?.[Symbol.dispose]();
      else await QemuVm.attach(handle, directory).then((vm) => adopted.set(basename(directory), vm), ignoreEnded);
    }
    return adopted;
  }

  async #launch(shape: VmShape, args: string[], statePath?: string): Promise<QemuVm> {
    const { directory, networkNamespace = "" } = shape;
    using descriptors = new DisposableStack();
    const log = descriptors.adopt(openSync(join(directory, LOG_FILE), "a"), closeSync);
    const state = statePath === undefined ? [] : [descriptors.adopt(openSync(statePath, "r"), closeSync)];
    const child = spawn(LAUNCHER, [networkNamespace, ...SOCKETS, "--", this.#program, ...args], {
      cwd: directory,
      detached: true,
      env: {},
      stdio: ["ignore", log, log, "pipe", ...state],
    });
    child.unref();
    // Opened before the event loop can reap the child, so the number is still its own.
    const handle = child.pid === undefined ? undefined : ProcessHandle.open(child.pid);
    if (!handle) {
      const [cause] = await once(child, "error");
      throw new RuntimeError("VM_FAILED", `QEMU did not start: ${cause}`, { cause });
    }
    await once((child.stdio[3] as Readable).resume(), "close");
    return QemuVm.attach(handle, directory);
  }
}

/** A VM is known by its working directory and its name, so a crash just after its launch cannot orphan it. */
function vmDirectoryOf(pid: number): string | undefined {
  try {
    const directory = readlinkSync(`/proc/${pid}/cwd`).replace(/ \(deleted\)$/, "");
    const marked = readFileSync(`/proc/${pid}/cmdline`, "utf8").includes(`\0-name\0${processMarker(directory)}\0`);
    return marked ? directory : undefined;
  } catch {
    return undefined;
  }
}

function ignoreEnded(error: unknown): void {
  if (!(error instanceof RuntimeError)) throw error;
}
