import type { Remedies } from "../density/pressure.ts";
import { privateBytesOf } from "../density/process-usage.ts";
import type { Host } from "../machine/host.ts";
import type { WarmPools } from "../machine/pool.ts";
import type { Transitions } from "./transitions.ts";

/** What a node that is short of memory can do to its sandboxes. */
export function remediesOf({ store, logger, background }: Host, transitions: Transitions, pools: WarmPools): Remedies {
  const { residents, turns } = transitions;
  return {
    consumers: () =>
      residents.entries().map(([id, { vm }]) => ({
        id,
        activeAt: residents.activity.activeAt(id),
        privateBytes: () => privateBytesOf(vm.pid),
      })),
    emptyPools: () => pools.trim(),
    dropCaches: async (id) => (await residents.machineOf(id).guest()).dropCaches(),
    shelve: (id) =>
      turns.run(id, async () => {
        const sandbox = store.sandboxes.get(id);
        if (sandbox?.standing.state !== "running" || background.signal.aborted) return;
        await transitions.pause(sandbox, { shelved: true });
        logger.warn({ sandboxId: id }, `Sandbox ${id} is paused until its next use, as memory is short.`);
      }),
  };
}
