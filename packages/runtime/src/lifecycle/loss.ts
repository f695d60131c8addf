import { newId } from "../ids.ts";
import { DEFAULT_TEAM } from "../snapshots/details.ts";
import type { Publisher } from "../snapshots/publisher.ts";
import type { SandboxRecord } from "../store/sandbox-records.ts";
import type { Store } from "../store/store.ts";

/** How long calls on a lost sandbox are told why. */
export const LOSS_MEMORY_MS = 24 * 3600_000;

/**
 * Records that a sandbox is gone through no wish of its owner. Going back to an earlier pause unasked would repeat the
 * work since, so that pause becomes a snapshot for the owner to start or delete.
 */
export function recordLoss(store: Store, publisher: Publisher, sandbox: SandboxRecord, cause: string): string {
  const { database, snapshots, sandboxes } = store;
  const pauses = snapshots.pausesOf(sandbox.id);
  const salvageId = newId();
  const { team } = sandbox.settings;
  const name = `${team === DEFAULT_TEAM ? "" : `${team}/`}lost-${sandbox.id}`;
  const reason = pauses.length > 0 ? `${cause} Its last pause is kept as the snapshot ${name}.` : cause;
  database.transaction(() => {
    if (pauses.length > 0) {
      snapshots.insert({ ...pauses[0], id: salvageId, team, kind: "snapshot", durability: "captured", offered: false });
      snapshots.bind(name, salvageId);
    }
    for (const pause of pauses) snapshots.remove(pause);
    sandboxes.update({ ...sandbox, endsAt: Date.now(), standing: { state: "lost", reason } });
  });
  if (pauses.length > 0) publisher.enqueue(salvageId);
  return reason;
}
