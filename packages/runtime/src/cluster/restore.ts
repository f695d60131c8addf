// How a sandbox that asked to be restored goes back to its last pause or snapshot.
import type { Drive } from "../content.ts";
import { newId } from "../ids.ts";
import { shelvedKey } from "../lifecycle/residents.ts";
import { sandboxNotFound } from "../lifecycle/states.ts";
import type { SandboxRecord } from "../store/sandbox-records.ts";
import type { Store } from "../store/store.ts";

/** No volume has it, so a resume mounts the volume as it is by then. */
const NO_GENERATION = -1;

/**
 * Makes the sandbox's latest pause its present, and gives the pause's ID. It is shelved until `shelvedUntil`, if that
 * is given. The caller holds the pause's blobs, and sees to its publishing.
 */
export function goBack(store: Store, id: string, shelvedUntil: number | undefined): string {
  const { database, snapshots, sandboxes } = store;
  const [sandbox, [latest]] = [sandboxes.get(id), snapshots.pausesOf(id)];
  if (!sandbox) throw sandboxNotFound(id);
  const isWritten = ({ volume }: Drive): boolean => volume?.holder === id && volume.writes;
  // Its volumes must not go back with it. A new pause says so to whichever node resumes it, and nobody gets the old.
  const drives = latest.content.drives?.map((drive) =>
    drive.volume && isWritten(drive) ? { ...drive, volume: { ...drive.volume, generation: NO_GENERATION } } : drive,
  );
  const snapshotId = drives?.some(isWritten) ? newId() : latest.id;
  database.transaction(() => {
    const content = { ...latest.content, drives };
    if (snapshotId !== latest.id)
      snapshots.insert({ ...latest, id: snapshotId, content, durability: "captured", offered: false });
    sandboxes.update({ ...sandbox, endsAt: shelvedUntil ?? Date.now(), standing: { state: "paused", snapshotId } });
    if (shelvedUntil) database.setMeta(shelvedKey(id), "");
  });
  return snapshotId;
}

/** For a node that has restarted without the sandbox's VM or last pause. Gives false if the sandbox is lost. */
export function restoreAtStart(store: Store, sandbox: SandboxRecord): boolean {
  const { restoreUntil } = store.ownership.holdingFor(sandbox);
  if (restoreUntil === undefined || store.snapshots.pausesOf(sandbox.id).length === 0) return false;
  goBack(store, sandbox.id, restoreUntil || undefined);
  return true;
}
