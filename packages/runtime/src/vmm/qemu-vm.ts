import type { Socket } from "node:net";
import { z } from "zod";
import { allOrFirstFailure } from "../async/settle.ts";
import { RuntimeError } from "../errors.ts";
import type { Jail } from "../jail/jail.ts";
import { DISKS, MEMORY_BYTES_MAX, STATE_BYTES_MAX, STATE_FILE } from "./confinement.ts";
import { JailedVm } from "./jailed-vm.ts";
import { anonymousPages, type MemoryRegion, type Range, readPageMap } from "./page-map.ts";
import { holdWrites, untilSilent } from "./qemu-port.ts";
import { Qmp } from "./qmp.ts";
import type { ChangedPages, DiskLimits, Vm } from "./vmm.ts";

/** Plain RAM at any memory size, above the firmware's windows. */
const PROBE_ADDRESS = 0x100000;

const memorySizeSchema = z.object({ "base-memory": z.int().positive().max(MEMORY_BYTES_MAX) });

/** One QEMU process, started by this server or by an earlier one. */
export class QemuVm extends JailedVm implements Vm {
  readonly #qmp: Qmp;
  #agent: Socket | undefined;
  #heldWrites: Disposable | undefined;
  #memory: MemoryRegion | undefined;

  private constructor(jail: Jail, qmp: Socket) {
    super(jail, jail.openConsole("console", "socket"));
    this.#qmp = new Qmp(qmp);
  }

  static async attach(jail: Jail): Promise<QemuVm> {
    return new QemuVm(jail, await jail.connect("qmp"));
  }

  async connectAgent(): Promise<Socket> {
    this.#agent = await this.jail.connect("agent");
    // Asked after the guest's first answer, so that neither its start nor a capture waits for it.
    return this.#agent.pause().once("data", () => this.#region().catch(() => {}));
  }

  async stop(): Promise<void> {
    this.#heldWrites ??= this.#agent && (await holdWrites(this.#agent));
    await untilSilent(this.#agent, () => this.#qmp.execute("stop"));
  }

  onDiskFull(listener: (retry: () => Promise<unknown>) => void): void {
    // A `cont` just after the error only cancels the stop, and QEMU repeats the failed writes only after a real one.
    const retry = (): Promise<unknown> => Promise.all([this.#qmp.execute("stop"), this.#qmp.execute("cont")]);
    this.#qmp.onEvent = (name, data) => {
      if (name === "BLOCK_IO_ERROR" && data?.action === "stop") listener(retry);
    };
  }

  async resume(): Promise<void> {
    using _release = this.#heldWrites;
    this.#heldWrites = undefined;
    await this.#qmp.execute("cont");
  }

  async save(statePath: string, store: (pages: ChangedPages) => Promise<void>): Promise<Range[]> {
    const region = await this.#region();
    const saveState = async (): Promise<void> => {
      // Despite its name this needs no Xen, and it is the one command that leaves out privately mapped memory.
      await this.#qmp.execute("xen-save-devices-state", { filename: STATE_FILE, live: false });
      await this.jail.copyOut(STATE_FILE, STATE_BYTES_MAX, statePath);
    };
    const savePages = async (): Promise<Range[]> => {
      const map = await readPageMap(region);
      await store(anonymousPages(region, map));
      return map.touched;
    };
    const [, touched] = await allOrFirstFailure([saveState(), savePages()]);
    return touched;
  }

  /** Each capture is compared with those on record. */
  async confirmSave(): Promise<void> {}

  async touchedMemory(): Promise<Range[]> {
    return (await readPageMap(await this.#region())).touched;
  }

  async #region(): Promise<MemoryRegion> {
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

  override release(): void {
    this.#qmp.close();
    super.release();
  }
}
