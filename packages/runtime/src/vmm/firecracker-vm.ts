import { constants, fstatSync } from "node:fs";
import type { Duplex } from "node:stream";
import { setTimeout } from "node:timers/promises";
import { allOrFirstFailure } from "../async/settle.ts";
import { RuntimeError } from "../errors.ts";
import type { Jail } from "../jail/jail.ts";
import { DISKS, MEMORY_BYTES_MAX, STATE_BYTES_MAX, STATE_FILE } from "./confinement.ts";
import { FirecrackerApi } from "./firecracker-api.ts";
import { pagesInFile, touchedInFile } from "./firecracker-memory.ts";
import {
  API_SOCKET,
  type ApiRequest,
  CHANGES_FILE,
  limitRequests,
  resetVsockRequest,
  resumeRequest,
  saveRequest,
  stopRequest,
  VSOCK_SOCKET,
} from "./firecracker-requests.ts";
import { JailedVm } from "./jailed-vm.ts";
import type { Range } from "./page-map.ts";
import type { ChangedPages, DiskLimits, Vm } from "./vmm.ts";
import { VsockStream } from "./vsock-stream.ts";

/** Firecracker's standard output. */
export const CONSOLE_PIPE = "console";

const START_MS = 60_000;
const START_POLL_MS_MAX = 20;

/** One Firecracker process, started by this server or by an earlier one. */
export class FirecrackerVm extends JailedVm implements Vm {
  readonly #api: FirecrackerApi;
  #agent: VsockStream | undefined;
  #state: "running" | "saved" | "unknown" = "unknown";

  constructor(jail: Jail) {
    super(jail, jail.openConsole(CONSOLE_PIPE, "pipe"));
    this.#api = new FirecrackerApi(() => jail.connectInside(API_SOCKET));
  }

  /** Waits for a new process to listen, of which it gives no sign, and makes the requests. */
  async start(requests: readonly ApiRequest[]): Promise<this> {
    const deadline = Date.now() + START_MS;
    for (let waitMs = 1; ; waitMs = Math.min(waitMs * 1.1, START_POLL_MS_MAX)) {
      await setTimeout(waitMs);
      const probe = await this.jail.connectInside(API_SOCKET).catch(() => undefined);
      if (probe?.destroy()) break;
      if (this.jail.ended) throw new RuntimeError("VM_FAILED", "Firecracker has ended.");
      if (Date.now() > deadline) throw new RuntimeError("VM_FAILED", "Firecracker did not open its socket.");
    }
    await this.#api.send(...requests);
    this.#state = "running";
    return this;
  }

  async connectAgent(): Promise<Duplex> {
    this.#agent = new VsockStream(() => this.jail.connectInside(VSOCK_SOCKET));
    return this.#agent.on("error", () => {});
  }

  async stop(): Promise<void> {
    this.#state = "unknown";
    await this.#api.send(stopRequest);
    // It writes through the host's page cache.
    await allOrFirstFailure(DISKS.map((name) => this.jail.flushDevice(name)));
  }

  /** Firecracker cannot stop a guest for that. */
  onDiskFull(): void {}

  /**
   * After every resume Firecracker 1.16.1 delivers nothing on vsock until the guest has acknowledged a reset, though
   * only a snapshot sends one. So a VM that runs is left alone, and any other is sent a reset first.
   */
  async resume(): Promise<void> {
    const state = this.#state;
    if (state === "running") return;
    this.#state = "unknown";
    if (state !== "saved") {
      await this.#api.send(stopRequest, resetVsockRequest);
      this.#agent?.reconnect();
    }
    await this.#api.send(resumeRequest);
    this.#state = "running";
  }

  /** Firecracker forgets which pages were dirty once it has written them. So its file keeps them until `confirmSave`. */
  async save(statePath: string, store: (pages: ChangedPages) => Promise<void>): Promise<Range[]> {
    try {
      await this.#api.send(saveRequest);
      this.#state = "saved";
    } finally {
      this.#agent?.reconnect();
    }
    await using changes = await this.jail.openInside(CHANGES_FILE, MEMORY_BYTES_MAX);
    const pages = await pagesInFile(changes.fd, fstatSync(changes.fd).size);
    const copyState = this.jail.copyOut(STATE_FILE, STATE_BYTES_MAX, statePath);
    const [touched] = await allOrFirstFailure([this.touchedMemory(), store(pages), copyState]);
    return touched.length > 0 ? touched : [...pages.written];
  }

  async confirmSave(): Promise<void> {
    await using changes = await this.jail.openInside(CHANGES_FILE, MEMORY_BYTES_MAX, constants.O_WRONLY);
    await changes.truncate();
  }

  touchedMemory(): Promise<Range[]> {
    return touchedInFile(this.pid);
  }

  limitDisks(limits: DiskLimits): Promise<void> {
    return this.#api.send(...limitRequests(limits));
  }
}
