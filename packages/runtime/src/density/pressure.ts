import { availableParallelism } from "node:os";
import { messageOf } from "@varve/native/portable";
import type { Logger } from "pino";
import type { Background } from "../async/background.ts";
import { waitAtMost } from "../async/settle.ts";
import type { Capacity } from "./capacity.ts";

const WATCH_MS = 100;
/** A guest reports freed pages two seconds later, and in several rounds. */
const RECLAIM_GRACE_MS = 5000;
const RECLAIM_AGAIN_MS = 30_000;
/** A pause that takes longer goes on, while others begin. */
const PAUSE_MS = 5000;
const FAILURE_DELAY_MS = 10_000;
const GROWTH_BYTES_MIN = 2 ** 20;

/** A running sandbox, as far as the node's memory is concerned. */
export interface Consumer {
  readonly id: string;
  /** When it last had a request or was busy. With a request open, that is now. */
  readonly activeAt: number;
  privateBytes(): number;
}

export interface Remedies {
  consumers(): Consumer[];
  emptyPools(): Promise<void>;
  dropCaches(id: string): Promise<void>;
  /** Pauses it until its next use. */
  shelve(id: string): Promise<void>;
}

interface Parts {
  readonly capacity: Pick<Capacity, "availableBytes" | "marginBytes">;
  readonly background: Background;
  readonly logger: Logger;
}

/**
 * Keeps the node from running out of memory. Below the margin, pools are emptied and guests give up their caches. Below
 * half of it the idlest sandboxes are paused, and below a quarter the fastest growing one too, without waiting for the
 * caches.
 */
export class Pressure {
  readonly #parts: Parts;
  readonly #remedies: Remedies;
  /** Those whose pause is under way, or has just failed. */
  readonly #spared = new Set<string>();
  #reclaimedAt = Number.NEGATIVE_INFINITY;
  #sizes = new Map<string, number>();

  constructor(parts: Parts, remedies: Remedies) {
    this.#parts = parts;
    this.#remedies = remedies;
  }

  watch(): void {
    this.#parts.background.every(WATCH_MS, "relieve the node's memory", () => this.relieve());
  }

  async relieve(now = performance.now()): Promise<void> {
    const { marginBytes } = this.#parts.capacity;
    const availableBytes = this.#parts.capacity.availableBytes();
    if (availableBytes >= marginBytes) return this.#sizes.clear();
    if (now - this.#reclaimedAt > RECLAIM_AGAIN_MS) this.#reclaim(now);
    const consumers = this.#remedies.consumers().filter(({ id }) => !this.#spared.has(id));
    const [before, sizes] = [this.#sizes, new Map(consumers.map((one) => [one.id, one.privateBytes()]))];
    this.#sizes = sizes;
    const critical = availableBytes < marginBytes / 4;
    if (!critical && (availableBytes >= marginBytes / 2 || now - this.#reclaimedAt < RECLAIM_GRACE_MS)) return;

    const chosen = new Set<string>();
    let wantedBytes = marginBytes - availableBytes;
    for (const { id } of consumers.toSorted((a, b) => a.activeAt - b.activeAt)) {
      if (wantedBytes <= 0 || chosen.size >= availableParallelism()) break;
      chosen.add(id);
      wantedBytes -= sizes.get(id) ?? 0;
    }
    // Pausing others cannot keep up with it.
    if (critical && wantedBytes > 0) {
      const growth = (id: string): number => (sizes.get(id) ?? 0) - (before.get(id) ?? Number.POSITIVE_INFINITY);
      const [fastest] = [...sizes.keys()]
        .filter((id) => growth(id) > GROWTH_BYTES_MIN)
        .sort((a, b) => growth(b) - growth(a));
      if (fastest) chosen.add(fastest);
    }
    await waitAtMost(PAUSE_MS, Promise.all([...chosen].map((id) => this.#shelve(id))));
  }

  #reclaim(now: number): void {
    const { background, logger } = this.#parts;
    this.#reclaimedAt = now;
    logger.warn("Memory is short. Warm pools are emptied, and guests give up their caches.");
    background.run("empty the warm pools", () => this.#remedies.emptyPools());
    // A guest that does not answer is paused like any other.
    for (const { id } of this.#remedies.consumers()) this.#remedies.dropCaches(id).catch(() => {});
  }

  async #shelve(id: string): Promise<void> {
    const { logger } = this.#parts;
    this.#spared.add(id);
    try {
      await this.#remedies.shelve(id);
      this.#spared.delete(id);
    } catch (error) {
      logger.warn({ sandboxId: id }, `Could not pause sandbox ${id} to free its memory: ${messageOf(error)}`);
      setTimeout(() => this.#spared.delete(id), FAILURE_DELAY_MS).unref();
    }
  }
}
