import { addAbortListener } from "node:events";
import { freemem, totalmem } from "node:os";
import type { Background } from "../async/background.ts";
import { RuntimeError } from "../errors.ts";
import { privateBytesOf } from "./process-usage.ts";

const MIB = 2 ** 20;
const DEFAULT_OVERCOMMIT = 10;
/** Less than the minute after which the SDKs give a request up. */
const DEFAULT_WAIT_MS = 45_000;
const WAITERS_MAX = 10_000;
const REVIEW_MS = 100;
/** What is kept free: a share of the memory, up to a limit. */
const MARGIN = { share: 0.08, bytesMax: 4096 * MIB };
/** What a VM is taken to need until it has run for long enough to be measured. */
const NEWCOMER = { bytes: 48 * MIB, ms: 2000 };
/** For the server and the block daemon, inside a container's limit. */
const OWN_BYTES = 512 * MIB;

export interface CapacityOptions {
  /** What all VMs together may take. By default whatever the host, or the server's cgroup, has. */
  readonly memoryLimitBytes?: number;
  /** How many times that the VMs' nominal sizes may add up to. */
  readonly overcommit?: number;
  /** How long a start may wait for room. */
  readonly admissionWaitMs?: number;
}

export interface MemoryReport {
  readonly totalBytes: number;
  readonly availableBytes: number;
  /** The nominal sizes of all VMs, and their limit. */
  readonly committedBytes: number;
  readonly commitLimitBytes: number;
  readonly waiting: number;
}

/** One VM's place on the node. */
export interface Place extends Disposable {
  /** From now on the process is measured. */
  occupy(pid: number): void;
}

interface Tenant {
  readonly nominalBytes: number;
  pid?: number;
}

interface Waiter {
  readonly nominalBytes: number;
  readonly urgent: boolean;
  admit(): void;
}

export interface AdmitOptions {
  readonly signal?: AbortSignal;
  /** For a sandbox that the node itself paused. It goes first, and may use half of the margin. */
  readonly urgent?: boolean;
}

function containerLimit(): number {
  const limit = process.constrainedMemory();
  return limit > 0 && limit < totalmem() ? Math.max(limit - OWN_BYTES, limit / 2) : Number.POSITIVE_INFINITY;
}

/** Decides, by measured memory, whether the node has room for another VM. */
export class Capacity {
  readonly totalBytes: number;
  readonly marginBytes: number;
  readonly waitMs: number;
  readonly #commitLimitBytes: number;
  readonly #background: Background;
  readonly #tenants = new Set<Tenant>();
  readonly #newcomers = new Set<Tenant>();
  readonly #waiters = new Set<Waiter>();
  #committedBytes = 0;
  #measured = { at: 0, availableBytes: 0 };

  constructor(background: Background, options: CapacityOptions) {
    this.#background = background;
    this.totalBytes = Math.min(totalmem(), options.memoryLimitBytes ?? containerLimit());
    this.marginBytes = Math.min(MARGIN.share * this.totalBytes, MARGIN.bytesMax);
    this.waitMs = options.admissionWaitMs ?? DEFAULT_WAIT_MS;
    this.#commitLimitBytes = this.totalBytes * (options.overcommit ?? DEFAULT_OVERCOMMIT);
    background.every(REVIEW_MS, "admit waiting starts", () => this.#review());
  }

  /** Whether VMs that nobody has asked for yet should give way. */
  get isTight(): boolean {
    return this.#waiters.size > 0 || this.availableBytes() < this.marginBytes;
  }

  /** Counts the page cache that the kernel can drop. */
  availableBytes(): number {
    if (performance.now() - this.#measured.at >= REVIEW_MS) {
      let unusedBytes = this.totalBytes;
      if (this.totalBytes < totalmem())
        for (const { pid } of this.#tenants) if (pid) unusedBytes -= privateBytesOf(pid);
      this.#measured = { at: performance.now(), availableBytes: Math.min(freemem(), unusedBytes) };
    }
    return this.#measured.availableBytes;
  }

  report(): MemoryReport {
    return {
      totalBytes: this.totalBytes,
      availableBytes: Math.max(0, this.availableBytes()),
      committedBytes: this.#committedBytes,
      commitLimitBytes: this.#commitLimitBytes,
      waiting: this.#waiters.size,
    };
  }

  hasRoom(memoryMiB: number): boolean {
    return this.#waiters.size === 0 && this.#whyNot({ nominalBytes: memoryMiB * MIB, urgent: false }) === undefined;
  }

  /** Waits for room, in the order of arrival, and then fails with `NODE_FULL`. */
  async admit(memoryMiB: number, { signal, urgent = false }: AdmitOptions = {}): Promise<Place> {
    if (this.hasRoom(memoryMiB)) return this.seat(memoryMiB);
    const nominalBytes = memoryMiB * MIB;
    if (nominalBytes > this.#commitLimitBytes && !urgent) {
      const message = `${memoryMiB} MiB is more than this node may commit to all sandboxes together. Ask for less, or raise the server's --overcommit.`;
      throw new RuntimeError("BAD_REQUEST", message);
    }
    if (this.#waiters.size >= WAITERS_MAX) throw nodeFull(`${WAITERS_MAX} starts are waiting already`);
    const { promise, resolve, reject } = Promise.withResolvers<Place>();
    const waiter = { nominalBytes, urgent, admit: () => resolve(this.seat(memoryMiB)) };
    const leave = (reason: unknown): void => {
      this.#waiters.delete(waiter);
      reject(reason);
    };
    this.#waiters.add(waiter);
    const stop = AbortSignal.any([this.#background.signal, ...(signal ? [signal] : [])]);
    using _abort = addAbortListener(stop, () => leave(stop.reason));
    using _timer = setTimeout(() => leave(nodeFull(this.#whyNot(waiter) ?? "earlier starts are waiting")), this.waitMs);
    this.#review();
    return await promise;
  }

  /** Gives a place whether or not there is room, as to a VM that runs already. */
  seat(memoryMiB: number): Place {
    const tenant: Tenant = { nominalBytes: memoryMiB * MIB };
    this.#tenants.add(tenant);
    this.#newcomers.add(tenant);
    this.#committedBytes += tenant.nominalBytes;
    return {
      occupy: (pid) => {
        tenant.pid = pid;
        setTimeout(() => this.#newcomers.delete(tenant), NEWCOMER.ms).unref();
      },
      [Symbol.dispose]: () => {
        if (!this.#tenants.delete(tenant)) return;
        this.#newcomers.delete(tenant);
        this.#committedBytes -= tenant.nominalBytes;
        this.#review();
      },
    };
  }

  #whyNot({ nominalBytes, urgent }: Omit<Waiter, "admit">): string | undefined {
    const availableBytes = this.availableBytes() - this.#newcomers.size * NEWCOMER.bytes;
    if (availableBytes < (urgent ? this.marginBytes / 2 : this.marginBytes + NEWCOMER.bytes)) {
      return `only ${Math.round(Math.max(0, availableBytes) / MIB)} MiB of its memory is available`;
    }
    if (urgent || this.#committedBytes + nominalBytes <= this.#commitLimitBytes) return undefined;
    return `its sandboxes' sizes add up to ${this.#committedBytes / MIB} MiB, and --overcommit allows ${Math.floor(this.#commitLimitBytes / MIB)}`;
  }

  #review(): void {
    for (const urgent of [true, false]) {
      for (const waiter of this.#waiters) {
        if (waiter.urgent !== urgent) continue;
        if (this.#whyNot(waiter)) return;
        this.#waiters.delete(waiter);
        waiter.admit();
      }
    }
  }
}

export function nodeFull(why: string): RuntimeError {
  return new RuntimeError("NODE_FULL", `The node is full: ${why}. Try again shortly, or pause or kill some sandboxes.`);
}
