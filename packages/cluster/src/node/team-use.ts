import { setTimeout } from "node:timers/promises";
import type { Quota, Sandboxes } from "@varve/runtime";
import { type Background, KeyedQueue } from "@varve/runtime/internal";
import { noneWrittenSince, put, remove, type Write } from "../etcd/etcd.ts";
import { USES } from "../records.ts";
import type { Seat } from "./seat.ts";

const BACKOFF_MS_MAX = 100;

interface Parts {
  readonly seat: Seat;
  readonly sandboxes: Sandboxes;
  readonly background: Background;
  hasQuota(team: string): boolean;
}

/** Makes quotas cluster-wide. Each node writes what it runs of a team's, and takes more only if no other has meanwhile. */
export class TeamUse {
  readonly #parts: Parts;
  readonly #turns = new KeyedQueue();
  readonly #stale = new Set<string>();

  constructor(parts: Parts) {
    this.#parts = parts;
    parts.background.every(1000, "write teams' use", () =>
      Promise.all([...this.#stale].map((team) => this.settle(team))),
    );
  }

  async admit(team: string, take: (elsewhere?: Quota) => Disposable): Promise<Disposable> {
    const { seat } = this.#parts;
    seat.check();
    if (!this.#parts.hasQuota(team)) return take();
    return await this.#turns.run(team, async () => {
      for (let attempt = 1; ; attempt++) {
        seat.check();
        const { entries, revision } = await seat.etcd.list(USES, `${team}/`);
        const others = entries.filter(({ key }) => key !== this.#keyOf(team));
        const sum = (name: keyof Quota): number => others.reduce((total, { value }) => total + value[name], 0);
        using undo = new DisposableStack();
        undo.use(take({ sandboxes: sum("sandboxes"), cpuCount: sum("cpuCount"), memoryMiB: sum("memoryMiB") }));
        if (await seat.transact([noneWrittenSince(USES, `${team}/`, revision)], [this.#write(team)]))
          return undo.move();
        // Not announced as a release, since that write would spoil the other nodes' attempts in turn.
        const wasStale = this.#stale.has(team);
        undo.dispose();
        if (!wasStale) this.#stale.delete(team);
        await setTimeout(Math.random() * Math.min(BACKOFF_MS_MAX, 2 ** attempt));
      }
    });
  }

  /** Says that the team's use here, or its quota, has changed. */
  changed(team: string, { quota = false } = {}): void {
    if (!quota && !this.#parts.hasQuota(team)) return;
    this.#stale.add(team);
    void this.settle(team);
  }

  /** Never fails: the write is repeated each second. */
  async settle(team: string): Promise<void> {
    if (!this.#parts.hasQuota(team) && !this.#stale.has(team)) return;
    await this.#turns.run(team, async () => {
      if (!this.#stale.delete(team)) return;
      await this.#parts.seat.transact([], [this.#write(team)]).catch(() => this.#stale.add(team));
    });
  }

  #keyOf(team: string): string {
    return `${team}/${this.#parts.seat.nodeId}`;
  }

  #write(team: string): Write {
    const use = this.#parts.hasQuota(team) ? this.#parts.sandboxes.teamUse().get(team) : undefined;
    return use ? put(USES, this.#keyOf(team), use) : remove(USES, this.#keyOf(team));
  }
}
