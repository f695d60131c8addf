import type { Duplex } from "node:stream";
import type { FrontEnd } from "@varve/ublk";
import { z } from "zod";
import type { Range } from "./page-map.ts";

/** What saved a machine's state, and so what it takes to load it. */
export const vmmIdentitySchema = z.object({
  name: z.string(),
  version: z.string(),
  accelerator: z.string(),
  /** The version of the driver's set of devices. A driver loads every set that it ever made. */
  hardware: z.int(),
  cpuVendor: z.string(),
  cpuFeatures: z.array(z.string()),
});

export type VmmIdentity = z.infer<typeof vmmIdentitySchema>;

/** The tap in a VM's network namespace. It must be persistent, with one queue. The jail becomes its owner. */
export const TAP_NAME = "tap0";
/** Every guest has this one, so that clones need no change. */
export const GUEST_MAC = "06:00:00:00:00:02";

export interface VmDisk {
  readonly path: string;
  readonly frontEnd: FrontEnd;
}

export interface VmShape {
  /** The VM's own empty directory, by which it is found again after a restart. */
  readonly directory: string;
  readonly cpuCount: number;
  readonly memoryMiB: number;
  /** The guest's /dev/vda. */
  readonly disk: VmDisk;
  /** The guest's /dev/vdb. */
  readonly rack: VmDisk;
  /** The path of a namespace that holds the tap. */
  readonly networkNamespace: string;
}

export interface BootRequest extends VmShape {
  readonly kernelPath: string;
  readonly initramfsPath: string;
  /** Added to the kernel's command line. */
  readonly extraArguments?: readonly string[];
}

export interface LoadRequest extends VmShape {
  /** Mapped copy-on-write. */
  readonly memoryPath: string;
  readonly statePath: string;
}

/** The pages of a stopped VM that its next layer must hold. */
export interface ChangedPages {
  /** Of its whole memory. */
  readonly size: number;
  readonly written: readonly Range[];
  /** Whether `written` goes back to its launch, and so has much that earlier captures hold. */
  readonly cumulative: boolean;
  /** Copies ranges, end to end. */
  read(ranges: readonly Range[], into: Buffer): Promise<void>;
}

/** For reads and writes together. What is left out has no limit. */
export interface DiskLimits {
  readonly bytesPerSecond?: number;
  readonly operationsPerSecond?: number;
}

/** What the guest has written to its serial port since this server reached it. The text is the guest's, and hostile. */
export interface VmConsole {
  /** The last few thousand characters. */
  tail(): string;
  listen(listener: (text: string) => void): Disposable;
}

export interface Vm {
  /** The VMM's own process, as the host numbers it. */
  readonly pid: number;
  /** Resolves when the process has ended, with its last words. */
  readonly exited: Promise<string>;
  /** Opens the agent's channel. An earlier one must be closed. */
  connectAgent(): Promise<Duplex>;
  /** Halts the guest, drains its I/O and flushes its disk. Nothing changes its memory or state until `resume`. */
  stop(): Promise<void>;
  /** Calls `listener` whenever the VMM stops the guest because the host's disk is full. `retry` lets it try again. */
  onDiskFull(listener: (retry: () => Promise<unknown>) => void): void;
  /** Does nothing to a VM that runs. */
  resume(): Promise<void>;
  /** Writes a stopped VM's state to `statePath`, and has `store` copy its pages. Gives what `touchedMemory` would. */
  save(statePath: string, store: (pages: ChangedPages) => Promise<void>): Promise<Range[]>;
  /** Says that the last `save` is on record. Until then, the next one has its pages too. */
  confirmSave(): Promise<void>;
  /** What a restored VM has read or written since its launch. */
  touchedMemory(): Promise<Range[]>;
  /** Replaces the limits. A VM starts with none, whatever its snapshot's had. */
  limitDisks(limits: DiskLimits): Promise<void>;
  console(): VmConsole;
  /** Resolves when the process has ended. */
  kill(): Promise<void>;
  /** Lets go of the VM, which runs on. */
  release(): void;
}

export interface Vmm {
  readonly identity: VmmIdentity;
  /** What runs the guests and why, for the operator. */
  readonly summary: string;
  /** Says why this host cannot load what `saved` saved, if it cannot. */
  whyNot(saved: VmmIdentity): string | undefined;
  boot(request: BootRequest): Promise<Vm>;
  load(request: LoadRequest): Promise<Vm>;
  /** Takes back the VMs whose directories lie in `parent`, by the name of each directory. */
  adopt(parent: string): Promise<Map<string, Vm>>;
}
