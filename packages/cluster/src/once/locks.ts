import { hash } from "node:crypto";
import { setTimeout } from "node:timers/promises";
import { z } from "zod";
import { absent, type Etcd, put } from "../etcd/etcd.ts";
import { folder } from "../records.ts";

/** How long the others wait for a holder that has died. */
const LEASE_SECONDS = 15;
const POLL_MS = 250;
/** One who is waiting already bears with etcd for this long. */
const OUTAGE_MS = 60_000;

/** By the SHA-256 of its name, under a lease of its own. */
export const LOCKS = folder("locks", z.object({ name: z.string(), node: z.string() }));

interface LockOptions {
  readonly signal: AbortSignal;
  readonly onWait?: () => void;
  readonly patient?: boolean;
}

/** Locks that keep nodes from doing the same work. One that is cut off loses its lock and is not told. */
export class Locks {
  readonly #etcd: Etcd;
  readonly #node: string;
  readonly #leaseSeconds: number;

  constructor(etcd: Etcd, node: string, leaseSeconds = LEASE_SECONDS) {
    this.#etcd = etcd;
    this.#node = node;
    this.#leaseSeconds = leaseSeconds;
  }

  async take(name: string, { signal, onWait, patient }: LockOptions): Promise<AsyncDisposable> {
    let answeredAt = patient ? performance.now() : undefined;
    for (let waits = false; ; await setTimeout(POLL_MS, undefined, { signal })) {
      signal.throwIfAborted();
      try {
        const lock = await this.#try(name);
        if (lock) return lock;
        if (!waits) onWait?.();
        [waits, answeredAt] = [true, performance.now()];
      } catch (error) {
        if (answeredAt === undefined || performance.now() - answeredAt > OUTAGE_MS) throw error;
      }
    }
  }

  async #try(name: string): Promise<AsyncDisposable | undefined> {
    const etcd = this.#etcd;
    const key = hash("sha256", name);
    if (await etcd.get(LOCKS, key)) return undefined;
    const lease = await etcd.grant(this.#leaseSeconds);
    await using held = new AsyncDisposableStack();
    // A lease that cannot be revoked runs out.
    held.defer(() => etcd.revoke(lease).catch(() => undefined));
    if (!(await etcd.transact([absent(LOCKS, key)], [put(LOCKS, key, { name, node: this.#node }, lease)])))
      return undefined;
    held.use(setInterval(() => etcd.renew(lease).catch(() => undefined), (1000 * this.#leaseSeconds) / 4).unref());
    return held.move();
  }
}
