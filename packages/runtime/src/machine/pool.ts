import { within } from "../async/settle.ts";
import { blobsOf } from "../content.ts";
import { privateBytesOf } from "../density/process-usage.ts";
import { RuntimeError } from "../errors.ts";
import { snapshotNotFound } from "../snapshots/catalog.ts";
import type { SnapshotRecord } from "../store/snapshots.ts";
import type { Host } from "./host.ts";
import { launch } from "./launch.ts";
import type { Machine } from "./machine.ts";

/** Creates this close together count as one burst. */
const BURST_MS = 2000;
/** How long a burst keeps a pool at its size, and any use at all keeps one VM in it. */
const BURST_MEMORY_MS = 60_000;
const USE_MEMORY_MS = 600_000;
const MACHINES_PER_POOL_MAX = 64;
/** Lets the create that emptied a place answer first. */
const REFILL_DELAY_MS = 25;
const FAILURE_DELAY_MS = 30_000;
const WARM_UP_MS = 30_000;
const REVIEW_MS = 1000;
/** Assumed until a machine has been measured. */
const MACHINE_BYTES = 40 * 2 ** 20;

/** What the SDKs run every command with. An image need not have it. */
export const LOGIN_SHELL = ["/bin/bash", "-l", "-c", "true"];

export interface PoolOptions {
  /** The least number of VMs for each template in use. 0 turns pools off. */
  readonly size: number;
  /** For all pools together. */
  readonly memoryBytes: number;
  /** The template whose pool is kept even while nobody uses it. */
  readonly standing: () => string | undefined;
  /** Whether starts that someone waits for need every core. */
  readonly isBusy: () => boolean;
}

interface Pool {
  readonly ready: Map<Machine, number>;
  recentTakes: number[];
  burst: { size: number; at: number };
  usedAt: number;
  failedAt: number;
  /** False for a snapshot that was started only once, as most are. */
  popular: boolean;
}

/**
 * Does ahead of time what is slow the first time: page faults, and under emulation the translation of code. The machine's
 * ID becomes its sandbox's, so even the host name is right already.
 */
async function warmUp(machine: Machine, { kind, content }: SnapshotRecord): Promise<void> {
  const guest = await machine.start({ hostname: machine.id, defaults: content.defaults });
  // A snapshot has its user's processes and profile, which should run as little as possible before it is asked for.
  if (kind === "template") await guest.run(LOGIN_SHELL).catch(() => {});
  await guest.setClock();
  await machine.park();
}

/** VMs that are restored from a snapshot and parked, so a create only has to wake one. */
export class WarmPools implements AsyncDisposable {
  readonly #host: Host;
  readonly #options: PoolOptions;
  readonly #pools = new Map<string, Pool>();
  readonly #takes = { hits: 0, misses: 0 };
  #adjusting: Promise<void> | undefined;

  constructor(host: Host, options: PoolOptions) {
    this.#host = host;
    this.#options = options;
  }

  open(): void {
    this.#host.background.every(REVIEW_MS, "fill the warm pools", () => this.adjust());
    this.#host.background.run("fill the warm pools", () => this.adjust());
  }

  /** Counts as demand, whether or not a machine is ready. */
  take(snapshotId: string): Machine | undefined {
    if (this.#options.size === 0) return undefined;
    const now = Date.now();
    const pool = this.#poolOf(snapshotId);
    pool.popular ||= pool.usedAt > 0;
    pool.usedAt = now;
    pool.recentTakes = [...pool.recentTakes.filter((at) => now - at < BURST_MS).slice(1 - MACHINES_PER_POOL_MAX), now];
    if (pool.recentTakes.length >= pool.burst.size || now - pool.burst.at > BURST_MEMORY_MS) {
      pool.burst = { size: pool.recentTakes.length, at: now };
    }
    const [machine] = pool.ready.keys();
    this.#takes[pool.ready.delete(machine) ? "hits" : "misses"]++;
    this.#host.background.run("fill the warm pools", () => this.adjust());
    return machine;
  }

  report(): { ready: number; wanted: number; bytes: number; hits: number; misses: number } {
    const sizes = [...this.#pools.values()].flatMap((pool) => [...pool.ready.values()]);
    const wanted = [...this.#pools].reduce((sum, [id, pool]) => sum + this.#target(id, pool), 0);
    return { ...this.#takes, ready: sizes.length, wanted, bytes: sizes.reduce((sum, bytes) => sum + bytes, 0) };
  }

  /** Brings every pool to its size, one machine at a time. */
  adjust(): Promise<void> {
    this.#adjusting ??= this.#adjust().finally(() => {
      this.#adjusting = undefined;
    });
    return this.#adjusting;
  }

  /** Frees the machines of snapshots that are gone, and those beyond demand. */
  async trim(): Promise<void> {
    for (const [id, pool] of this.#pools) {
      const target = this.#target(id, pool);
      while (pool.ready.size > target) await this.#discard(pool);
      if (target === 0 && Date.now() - pool.usedAt > USE_MEMORY_MS) this.#pools.delete(id);
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    for (const pool of this.#pools.values()) while (pool.ready.size > 0) await this.#discard(pool);
  }

  async #adjust(): Promise<void> {
    const standing = this.#options.standing();
    if (standing && this.#options.size > 0) this.#poolOf(standing);
    for (;;) {
      await this.#host.background.sleep(REFILL_DELAY_MS);
      await this.trim();
      if (this.#options.isBusy()) return;
      const wanting = [...this.#pools]
        .filter(
          ([id, pool]) => pool.ready.size < this.#target(id, pool) && Date.now() - pool.failedAt > FAILURE_DELAY_MS,
        )
        .sort(([, a], [, b]) => a.ready.size - b.ready.size || b.usedAt - a.usedAt);
      const memoryMiB = this.#host.store.snapshots.get(wanting[0]?.[0] ?? "")?.content.memoryMiB;
      if (!memoryMiB || !this.#host.capacity.hasRoom(memoryMiB) || !(await this.#makeRoom(wanting[0][1]))) return;
      await this.#fill(...wanting[0]);
    }
  }

  /** At the memory limit, a pool may take a place from a larger one, or from one that has been idle for longer. */
  async #makeRoom(wanting: Pool): Promise<boolean> {
    const pools = [...this.#pools.values()];
    const sizes = pools.flatMap((pool) => [...pool.ready.values()]);
    const usedBytes = sizes.reduce((sum, bytes) => sum + bytes, 0);
    if (usedBytes + (sizes.length > 0 ? Math.max(...sizes) : MACHINE_BYTES) <= this.#options.memoryBytes) return true;
    const idler = (pool: Pool): boolean => pool.ready.size > 0 && wanting.usedAt - pool.usedAt > BURST_MEMORY_MS;
    const donor =
      pools.find(idler) ??
      pools.find(
        (pool) => pool.ready.size > wanting.ready.size + 1 && !(pool.usedAt - wanting.usedAt > BURST_MEMORY_MS),
      );
    if (donor) await this.#discard(donor);
    return donor !== undefined;
  }

  async #fill(id: string, pool: Pool): Promise<void> {
    const snapshot = this.#host.store.snapshots.get(id);
    if (!snapshot) return;
    try {
      const { store, background } = this.#host;
      using _lease = store.blobs.lease(blobsOf(snapshot.content));
      if (!(await store.transfers.holdSnapshot(snapshot, background.signal))) throw snapshotNotFound(id);
      await using undo = new AsyncDisposableStack();
      const machine = undo.use(await launch(this.#host, snapshot.content));
      const late = (): Error => new RuntimeError("VM_FAILED", `A VM of ${id} did not settle in time.`);
      await within(WARM_UP_MS, warmUp(machine, snapshot), late, background.signal);
      if (this.#pools.get(id) !== pool) return;
      pool.ready.set(machine, privateBytesOf(machine.vm.pid));
      undo.move();
      machine.onDeath(() => {
        if (pool.ready.delete(machine))
          this.#host.background.run("free a dead VM", () => machine[Symbol.asyncDispose]());
      });
    } catch (error) {
      pool.failedAt = Date.now();
      throw error;
    }
  }

  async #discard(pool: Pool): Promise<void> {
    const [machine] = pool.ready.keys();
    pool.ready.delete(machine);
    await machine[Symbol.asyncDispose]();
  }

  #target(id: string, pool: Pool): number {
    const snapshot = this.#host.store.snapshots.get(id);
    const now = Date.now();
    const idleMs = id === this.#options.standing() ? 0 : now - pool.usedAt;
    if (this.#host.capacity.isTight) return 0;
    if (!snapshot?.content.memory || idleMs >= USE_MEMORY_MS || !(pool.popular || snapshot.kind === "template"))
      return 0;
    if (idleMs >= BURST_MEMORY_MS) return 1;
    return Math.max(this.#options.size, now - pool.burst.at < BURST_MEMORY_MS ? pool.burst.size : 0);
  }

  #poolOf(id: string): Pool {
    const burst = { size: 0, at: 0 };
    const pool = this.#pools.get(id) ?? {
      ready: new Map(),
      recentTakes: [],
      burst,
      usedAt: 0,
      failedAt: 0,
      popular: false,
    };
    this.#pools.set(id, pool);
    return pool;
  }
}
