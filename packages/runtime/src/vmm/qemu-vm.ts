import { once } from "node:events";
import { closeSync, openSync, readFileSync } from "node:fs";
import { connect, type Socket } from "node:net";
import { join } from "node:path";
import { stripVTControlCharacters } from "node:util";
import type { ProcessHandle } from "@varve/native";
import { z } from "zod";
import { RuntimeError } from "../errors.ts";
import { OutputTail } from "./output-tail.ts";
import { DISKS, type SOCKETS } from "./qemu-arguments.ts";
import { holdWrites, untilSilent } from "./qemu-port.ts";
import { Qmp } from "./qmp.ts";
import type { DiskLimits, MemoryRegion, MemoryUse, Vm, VmConsole } from "./vmm.ts";

export const LOG_FILE = "vmm.log";
const LAST_LINES = 4;
/** Plain RAM at any memory size, above the firmware's windows. */
const PROBE_ADDRESS = 0x100000;

const memorySizeSchema = z.object({ "base-memory": z.number() });

/** Goes through the directory's descriptor, because a socket's address holds only 108 bytes. */
async function connectSocket(directory: string, name: (typeof SOCKETS)[number]): Promise<Socket> {
  using cleanup = new DisposableStack();
  const fd = cleanup.adopt(openSync(directory, "r"), closeSync);
  const socket = connect(`/proc/self/fd/${fd}/${name}`).on("error", () => {});
  try {
    await once(socket, "connect");
  } catch (cause) {
    throw new RuntimeError("VM_FAILED", "QEMU has ended.", { cause });
  }
  return socket;
}

function lastLines(text: string): string[] {
  const lines = stripVTControlCharacters(text).split(/[\r\n]+/);
  return lines.filter((line) => line.trim() !== "").map((line) => line.replace(/\p{Cc}/gu, " ").slice(0, 300));
}

/** One QEMU process, started by this server or by an earlier one. */
export class QemuVm implements Vm {
  readonly pid: number;
  readonly exited: Promise<string>;
  readonly #process: ProcessHandle;
  readonly #directory: string;
  readonly #qmp: Qmp;
  readonly #console: OutputTail;
  #agent: Socket | undefined;
  #heldWrites: Disposable | undefined;
  #memory: MemoryRegion | undefined;

  private constructor(process: ProcessHandle, directory: string, qmp: Socket, console: Socket) {
    this.pid = process.pid;
    this.#process = process;
    this.#directory = directory;
    this.#qmp = new Qmp(qmp);
    this.#console = new OutputTail(console);
    this.exited = Promise.all([process.exited, this.#console.closed]).then(() => this.#lastWords());
  }

  /** Takes over `process`, and ends it if it cannot be reached. */
  static async attach(process: ProcessHandle, directory: string): Promise<QemuVm> {
    try {
      const [qmp, console] = await Promise.all([connectSocket(directory, "qmp"), connectSocket(directory, "console")]);
      return new QemuVm(process, directory, qmp, console);
    } catch (cause) {
      process.kill("SIGKILL");
      await process.exited;
      throw new RuntimeError("VM_FAILED", `QEMU did not start: ${logLines(directory).join(" | ")}`, { cause });
    }
  }

  async connectAgent(): Promise<Socket> {
    this.#agent = await connectSocket(this.#directory, "agent");
    return this.#agent;
  }

  async stop(): Promise<void> {
    this.#heldWrites ??= this.#agent && (await holdWrites(this.#agent));
    await untilSilent(this.#agent, () => this.#qmp.execute("stop"));
  }

  onDiskFull(listener: () => void): void {
    this.#qmp.onEvent = (name, data) => {
      if (name === "BLOCK_IO_ERROR" && data?.action === "stop") listener();
    };
  }

  async resume(): Promise<void> {
    using _release = this.#heldWrites;
    this.#heldWrites = undefined;
    await this.#qmp.execute("cont");
  }

  async saveState(path: string): Promise<void> {
    // Despite its name this needs no Xen, and it is the one command that leaves out privately mapped memory.
    await this.#qmp.execute("xen-save-devices-state", { filename: path, live: false });
  }

  async memory(): Promise<MemoryRegion> {
    if (this.#memory) return this.#memory;
    const [mapping, size] = await Promise.all([
      this.#qmp.execute("human-monitor-command", { "command-line": `gpa2hva 0x${PROBE_ADDRESS.toString(16)}` }),
      this.#qmp.execute("query-memory-size-summary"),
    ]);
    const address = Number(/ is (0x[0-9a-f]+)/.exec(String(mapping))?.[1]) - PROBE_ADDRESS;
    if (!(address > 0)) throw new RuntimeError("VM_FAILED", `QEMU did not say where its memory is: ${mapping}`);
    this.#memory = { pid: this.pid, address, size: memorySizeSchema.parse(size)["base-memory"] };
    return this.#memory;
  }

  async limitDisks({ bytesPerSecond: bps = 0, operationsPerSecond: iops = 0 }: DiskLimits): Promise<void> {
    const limits = { group: "disks", bps, iops, bps_rd: 0, bps_wr: 0, iops_rd: 0, iops_wr: 0 };
    await Promise.all(DISKS.map((id) => this.#qmp.execute("block_set_io_throttle", { id, ...limits })));
  }

  console(): VmConsole {
    return this.#console;
  }

  memoryUse(): MemoryUse {
    try {
      const status = readFileSync(`/proc/${this.pid}/status`, "utf8");
      const privateBytes = Number(/^RssAnon:\s*(\d+)/m.exec(status)?.[1] ?? 0) * 1024;
      return { privateBytes, chargedBytes: privateBytes };
    } catch {
      return { privateBytes: 0, chargedBytes: 0 };
    }
  }

  async kill(): Promise<void> {
    this.#process.kill("SIGKILL");
    await this.exited;
  }

  release(): void {
    this.#qmp.close();
    this.#console.close();
    this.#process[Symbol.dispose]();
  }

  #lastWords(): string {
    const console = lastLines(this.#console.tail());
    // A panic's cause lies within a page of registers and stack.
    const causes = console.filter((line) => /BUG|Oops|RIP:|Kernel panic|varve-agent:/.test(line));
    const said = (causes.length > 0 ? causes : console).slice(-LAST_LINES);
    return [...logLines(this.#directory), ...said].join(" | ");
  }
}

function logLines(directory: string): string[] {
  try {
    return lastLines(readFileSync(join(directory, LOG_FILE), "utf8")).slice(-LAST_LINES);
  } catch {
    return [];
  }
}
