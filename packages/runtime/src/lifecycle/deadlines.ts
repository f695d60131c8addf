import type { Host } from "../machine/host.ts";
import { LOSS_MEMORY_MS } from "./loss.ts";
import type { Transitions } from "./transitions.ts";

const SWEEP_MS = 200;

/** Kills or pauses each sandbox at its deadline. One whose pause fails runs on, and is tried again. */
export function enforceDeadlines({ store, background }: Host, transitions: Transitions): void {
  const ending = new Set<string>();
  const end = (id: string): Promise<unknown> =>
    transitions.turns.run(id, async () => {
      // Read again in the sandbox's turn, so that an extension that was acknowledged meanwhile wins.
      const sandbox = store.sandboxes.get(id);
      if (sandbox?.standing.state === "running" && sandbox.endsAt <= Date.now() && !background.signal.aborted) {
        const { onTimeout } = sandbox.settings;
        await (onTimeout === "kill" ? transitions.kill(sandbox) : transitions.pause(sandbox, onTimeout === "pause"));
      }
      ending.delete(id);
    });

  background.every(SWEEP_MS, "look for sandboxes past their deadline", () => {
    for (const id of store.sandboxes.endedBy("running", Date.now())) {
      if (ending.has(id)) continue;
      ending.add(id);
      background.retry(`end sandbox ${id} at its deadline`, () => end(id));
    }
    for (const id of store.sandboxes.endedBy("lost", Date.now() - LOSS_MEMORY_MS)) store.sandboxes.delete(id);
  });
}
