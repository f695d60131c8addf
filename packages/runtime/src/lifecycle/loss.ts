import { newId } from "../ids.ts";
import { DEFAULT_TEAM } from "../snapshots/details.ts";
import type { Publisher } from "../snapshots/publisher.ts";
import { MESSAGE_CHARACTERS_MAX } from "../store/logs.ts";
import type { SandboxRecord } from "../store/sandbox-records.ts";
import type { SnapshotRecord } from "../store/snapshots.ts";
import type { Store } from "../store/store.ts";

/** How long calls on a lost sandbox are told why. */
export const LOSS_MEMORY_MS = 24 * 3600_000;
/** As much as an entry of the log holds, up to a space if there is one. */
const ENTRY = new RegExp(`\\S(.{0,${MESSAGE_CHARACTERS_MAX - 1}}(?=\\s|$)|.{0,${MESSAGE_CHARACTERS_MAX - 1}})`, "gs");

/** Gives the snapshot's name. */
export function keepAsSnapshot(
  { snapshots }: Store,
  publisher: Publisher,
  sandbox: SandboxRecord,
  pause: SnapshotRecord,
): string {
  const id = newId();
  const { team } = sandbox.settings;
  const name = `${team === DEFAULT_TEAM ? "" : `${team}/`}lost-${sandbox.id}`;
  snapshots.insert({ ...pause, id, team, kind: "snapshot", durability: "captured", offered: false });
  snapshots.bind(name, id);
  // After the caller's transaction.
  queueMicrotask(() => publisher.enqueue(id));
  return name;
}

/**
 * Records that a sandbox is gone through no wish of its owner. Going back to an earlier pause unasked would repeat the
 * work since, so that pause becomes a snapshot for the owner to start or delete.
 */
export function recordLoss(store: Store, publisher: Publisher, sandbox: SandboxRecord, cause: string): string {
  const { database, snapshots, sandboxes, ownership } = store;
  const reason = database.transaction(() => {
    const pauses = snapshots.pausesOf(sandbox.id);
    const name = pauses[0] && keepAsSnapshot(store, publisher, sandbox, pauses[0]);
    const reason = name ? `${cause} Its last pause is kept as the snapshot ${name}.` : cause;
    for (const pause of pauses) snapshots.remove(pause);
    sandboxes.update({ ...sandbox, endsAt: Date.now(), standing: { state: "lost", reason } });
    return reason;
  });
  // A guest's panic is longer than an entry, and the way back comes after it.
  const pieces = `Sandbox lost. ${reason}`.match(ENTRY) ?? [];
  for (const message of pieces) store.logs.append(sandbox.id, { at: Date.now(), level: "error", message, fields: {} });
  void ownership.announce(sandbox.id);
  return reason;
}
