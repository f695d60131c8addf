import { EventEmitter, once } from "node:events";
import { setTimeout } from "node:timers/promises";
import type { Fault } from "./excuses.ts";
import type { Random } from "./random.ts";
import type { World } from "./world.ts";

/** A kill comes this soon after a change has begun, where it has most to undo. */
const AIM_MS = 120;
const AIM_WAIT_MS = 5000;

interface Window {
  readonly fault: Fault;
  readonly over: Promise<void>;
  readonly startedAt: number;
  endedAt: number;
}

/** Injects one fault at a time, and remembers when. */
export class Faults {
  readonly windows: Window[] = [];
  readonly #world: World;
  readonly #random: Random;
  readonly #changes = new EventEmitter();

  constructor(world: World, random: Random) {
    this.#world = world;
    this.#random = random;
  }

  /** The faults that were in force at any time from then until now. */
  since(time: number): Fault[] {
    return this.windows.filter(({ endedAt }) => endedAt >= time).map(({ fault }) => fault);
  }

  /** How much of the time from then until now had no fault. */
  quietMsSince(time: number): number {
    const now = performance.now();
    const overlapOf = ({ startedAt, endedAt }: Window): number => Math.min(now, endedAt) - Math.max(time, startedAt);
    return this.windows.reduce((quiet, window) => quiet - Math.max(0, overlapOf(window)), now - time);
  }

  async over(): Promise<void> {
    await this.windows.at(-1)?.over;
  }

  noteChange(): void {
    this.#changes.emit("change");
  }

  /** An outage or a full disk lasts for up to `longestMs`. */
  async inject(fault: Fault, longestMs: number): Promise<void> {
    const world = this.#world;
    const lastingMs = (longestMs + this.#random.below(longestMs)) / 2;
    await once(this.#changes, "change", { signal: AbortSignal.timeout(AIM_WAIT_MS) }).catch(() => {});
    await setTimeout(this.#random.below(AIM_MS));
    const { promise: over, resolve } = Promise.withResolvers<void>();
    const window = { fault, over, startedAt: performance.now(), endedAt: Number.POSITIVE_INFINITY };
    this.windows.push(window);
    try {
      if (fault === "server kill") await world.server.crashAndRestart();
      else if (fault === "daemon kill") await world.killDaemon();
      else if (fault === "registry outage") await world.images.cutOff(lastingMs);
      else await world.disk.fill(lastingMs);
    } finally {
      window.endedAt = performance.now();
      resolve();
    }
  }
}
