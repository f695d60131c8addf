import { waitAtMost } from "../async/settle.ts";
import { cpuMsOf } from "../density/process-usage.ts";
import type { Host } from "../machine/host.ts";
import type { Machine } from "../machine/machine.ts";
import type { Journal } from "./journal.ts";
import type { Residents } from "./residents.ts";

const SAMPLE_MS = 5000;
/** Asking wakes the guest, so an idle one is asked less often. */
const IDLE_SAMPLE_MS = 60_000;
const TIDY_MS = 3600_000;
const FRESH_MS = 1000;
const ANSWER_MS = 2000;
/** Of one core. */
const BUSY_SHARE = 0.05;

/** Notes which sandboxes are busy, samples their metrics, and keeps the journal tidy. */
export class Monitor {
  readonly #residents: Residents;
  readonly #journal: Journal;
  readonly #seen = new WeakMap<Machine, { readonly firstAt: number; readonly cpuMs: number }>();
  readonly #asking = new WeakMap<Machine, Promise<void>>();

  constructor({ background, store }: Host, residents: Residents, journal: Journal) {
    this.#residents = residents;
    this.#journal = journal;
    background.every(SAMPLE_MS, "sample the sandboxes' metrics", () => this.#review());
    // Such as those of lost sandboxes whose day is over, and of pauses that another server took.
    background.every(TIDY_MS, "drop the logs of sandboxes that are gone", () => {
      for (const id of store.logs.ids()) if (!store.sandboxes.get(id)) journal.forget(id);
    });
  }

  /** Takes a sample of a running sandbox unless it has a fresh one, or its guest is slow to answer. */
  async refresh(id: string): Promise<void> {
    const machine = this.#residents.find(id);
    if (machine && this.#ageMs(id) > FRESH_MS) await waitAtMost(ANSWER_MS, this.#sample(id, machine));
  }

  #review(): void {
    for (const [id, machine] of this.#residents.entries()) {
      const cpuMs = cpuMsOf(machine.vm.pid);
      const before = this.#seen.get(machine) ?? { firstAt: Date.now(), cpuMs: 0 };
      const busy = cpuMs - before.cpuMs > BUSY_SHARE * SAMPLE_MS;
      this.#seen.set(machine, { ...before, cpuMs });
      if (busy) this.#residents.activity.touch(id);
      // A guest's first sample is its dearest, and would take the cores from the rest of a burst of starts.
      const isDue = Math.min(this.#ageMs(id), Date.now() - before.firstAt) >= IDLE_SAMPLE_MS;
      if (busy || isDue) void this.#sample(id, machine);
    }
  }

  #ageMs(id: string): number {
    return Date.now() - (this.#journal.samples(id).at(-1)?.at ?? 0);
  }

  /** A guest that never answers has only one question outstanding. */
  #sample(id: string, machine: Machine): Promise<void> {
    const ask = async (): Promise<void> => this.#journal.sample(id, await (await machine.guest()).metrics());
    const asking =
      this.#asking.get(machine) ??
      ask()
        .catch(() => {})
        .finally(() => this.#asking.delete(machine));
    this.#asking.set(machine, asking);
    return asking;
  }
}
