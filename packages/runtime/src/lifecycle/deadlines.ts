import type { Host } from "../machine/host.ts";
import type { SandboxRecord } from "../store/sandbox-records.ts";
import { LOSS_MEMORY_MS } from "./loss.ts";
import type { Transitions } from "./transitions.ts";

const SWEEP_MS = 200;
const EXPIRIES_AT_ONCE = 16;

/**
 * Kills or pauses each sandbox at its deadline, and ends each pause that has outlasted its retention. A sandbox whose
 * pause fails runs on, and is tried again.
 */
export function enforceDeadlines({ store, background }: Host, transitions: Transitions): void {
  const ending = new Set<string>();
  const isDue = (id: string, sandbox: SandboxRecord | undefined): boolean =>
    (sandbox?.standing.state === "running" || transitions.residents.isShelved(id)) &&
    (sandbox?.endsAt ?? 0) <= Date.now();
  const end = (id: string): Promise<unknown> =>
    transitions.turns.run(id, async () => {
      // Read again in the sandbox's turn, so that an extension that was acknowledged meanwhile wins.
      const sandbox = store.sandboxes.get(id);
      if (!background.signal.aborted && isDue(id, sandbox)) {
        if (sandbox?.settings.onTimeout === "kill" && sandbox.standing.state !== "lost")
          await transitions.kill(sandbox);
        else if (sandbox?.standing.state !== "running") transitions.unshelve(id);
        else await transitions.pause(sandbox, { memory: sandbox.settings.onTimeout === "pause" });
      }
      ending.delete(id);
    });

  const expire = (id: string): Promise<unknown> =>
    transitions.turns.run(id, async () => {
      const sandbox = store.sandboxes.get(id);
      const expiresAt = (sandbox?.endsAt ?? 0) + (sandbox?.settings.retentionMs ?? Number.POSITIVE_INFINITY);
      if (!background.signal.aborted && sandbox?.standing.state === "paused" && expiresAt <= Date.now()) {
        await transitions.kill(sandbox);
      }
      ending.delete(id);
    });

  background.every(SWEEP_MS, "look for sandboxes past their deadline", () => {
    const shelved = transitions.residents.shelved().filter((id) => isDue(id, store.sandboxes.get(id)));
    for (const id of [...store.sandboxes.endedBy("running", Date.now()), ...shelved]) {
      if (ending.has(id)) continue;
      ending.add(id);
      background.retry(`end sandbox ${id} at its deadline`, () => end(id));
    }
    for (const id of store.sandboxes.expiredBy(Date.now(), EXPIRIES_AT_ONCE)) {
      if (ending.has(id)) continue;
      ending.add(id);
      background.retry(`delete sandbox ${id} at the end of its retention`, () => expire(id));
    }
    for (const id of store.sandboxes.endedBy("lost", Date.now() - LOSS_MEMORY_MS)) {
      store.sandboxes.delete(id);
      void store.ownership.announce(id);
    }
  });
}
