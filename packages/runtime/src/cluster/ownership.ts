import { isDeepStrictEqual } from "node:util";
import pLimit from "p-limit";
import { KeyedQueue } from "../async/keyed-queue.ts";
import { shelvedKey } from "../lifecycle/residents.ts";
import type { Database } from "../store/database.ts";
import type { SandboxRecord, SandboxRecords } from "../store/sandbox-records.ts";
import type { Snapshots } from "../store/snapshots.ts";
import { type Coordinator, DETACHED, type Holding } from "./coordinator.ts";

const CONCURRENT_WRITES = 16;
/** In the records of a data directory that has joined a cluster. */
export const CLUSTER_ID = "clusterId";

interface Parts {
  readonly database: Database;
  readonly sandboxes: SandboxRecords;
  readonly snapshots: Snapshots;
}

/**
 * Keeps the cluster's word on each sandbox in step with this server's records. Most changes are announced afterwards.
 * Those that race with other nodes are intended beforehand. Outside a cluster it does nothing.
 */
export class Ownership {
  readonly enabled: boolean;
  coordinator: Coordinator = DETACHED;
  readonly #parts: Parts;
  readonly #turns = new KeyedQueue();
  readonly #intents = new Map<string, Holding | undefined>();
  readonly #unannounced = new Set<string>();

  constructor(parts: Parts, clustered: boolean) {
    this.#parts = parts;
    this.enabled = clustered || parts.database.meta(CLUSTER_ID) !== undefined;
  }

  /** Whether the sandbox's pauses are worth publishing while it runs. */
  restores({ settings }: SandboxRecord): boolean {
    return this.enabled && settings.onNodeLoss === "restore";
  }

  holdingOf(id: string): Holding | undefined {
    if (this.#intents.has(id)) return this.#intents.get(id);
    const sandbox = this.#parts.sandboxes.get(id);
    return sandbox && this.holdingFor(sandbox);
  }

  holdingFor(sandbox: SandboxRecord): Holding {
    const { id, endsAt, settings, standing } = sandbox;
    const { team } = settings;
    if (standing.state === "lost") return { team, state: "lost", reason: standing.reason };
    const offered = this.#parts.snapshots.pausesOf(id).find((pause) => pause.offered)?.id;
    const isCurrent = standing.state === "paused" && standing.snapshotId === offered;
    const shelved = standing.state === "paused" && this.#parts.database.meta(shelvedKey(id)) !== undefined;
    return {
      team,
      state: standing.state,
      ...(offered && (isCurrent ? { pause: offered } : { fallback: offered })),
      ...(shelved && { shelvedUntil: endsAt }),
      // A pause that its owner asked for is not undone by a restore.
      ...(this.restores(sandbox) && { restoreUntil: shelved || standing.state === "running" ? endsAt : 0 }),
    };
  }

  /** Whether the cluster has yet to hear of a change to the sandbox, such as its end. */
  isUntold(id: string): boolean {
    return this.#intents.has(id) || this.#unannounced.has(id);
  }

  /** Whether another node has the sandbox, and resumes or would restore it from this pause. */
  async isAnothers(id: string, pauseId: string): Promise<boolean> {
    const found = this.enabled ? await this.coordinator.find(id) : undefined;
    return found?.own === false && [found.holding.pause, found.holding.fallback].includes(pauseId);
  }

  /** Tells the cluster what the records say. Gives false if the sandbox is not this server's. */
  async write(id: string): Promise<boolean> {
    return !this.enabled || this.#send(id, () => this.coordinator.record(id, this.holdingOf(id)));
  }

  /** As `write`, but never fails: `retry` makes up for that. Nobody need wait for it. */
  async announce(id: string): Promise<void> {
    await this.write(id).catch(() => {});
  }

  async retry(): Promise<void> {
    const [first, ...rest] = this.#unannounced;
    if (first === undefined || this.coordinator === DETACHED) return;
    // One alone finds out whether the cluster is back.
    await this.announce(first);
    if (!this.#unannounced.has(first)) await pLimit(CONCURRENT_WRITES).map(rest, (id) => this.announce(id));
  }

  /**
   * Tells the cluster what the records are about to say, or with `undefined` that the sandbox ends. Gives nothing if it
   * is not this server's. At disposal the records count again.
   */
  async intend(id: string, next: SandboxRecord | undefined, { isNew = false } = {}): Promise<Disposable | undefined> {
    using intent = new DisposableStack();
    if (!this.enabled) return intent.move();
    const holding = next && this.holdingFor(next);
    this.#intents.set(id, holding);
    intent.defer(() => {
      this.#intents.delete(id);
      if (!isDeepStrictEqual(this.holdingOf(id), holding)) void this.announce(id);
    });
    const written = isNew && holding ? this.#send(id, () => this.coordinator.add(id, holding)) : this.write(id);
    return (await written) ? intent.move() : undefined;
  }

  /** A write that set out while the records lacked the sandbox would delete a holding that `work` takes. */
  betweenWrites<T>(id: string, work: () => Promise<T>): Promise<T> {
    return this.#turns.run(id, work);
  }

  /** For a sandbox that is given up, whose holding a repeated write would delete. */
  forget(id: string): void {
    this.#unannounced.delete(id);
  }

  /** Resolves when the cluster has heard of every change so far. */
  async flush(): Promise<void> {
    await pLimit(CONCURRENT_WRITES).map([...this.#unannounced], (id) => this.write(id));
  }

  #send(id: string, call: () => Promise<boolean>): Promise<boolean> {
    return this.#turns.run(id, async () => {
      this.#unannounced.add(id);
      const own = await call();
      this.#unannounced.delete(id);
      return own;
    });
  }
}
