// What becomes of volumes when a cluster gives a node up for dead.
import pLimit from "p-limit";
import type { Host } from "../machine/host.ts";
import type { VolumeDocument } from "../repository/volumes.ts";
import type { Ledger } from "./ledger.ts";
import { volumeDrivesOf } from "./tenancies.ts";

const CONCURRENT_CHANGES = 8;

/** A sandbox is `kept` if it goes on, on whichever node. */
export type Fate = "kept" | "gone";
export type FateOf = (sandboxId: string) => Promise<Fate> | Fate;

async function without(document: VolumeDocument, dead: string, heir: string, fateOf: FateOf): Promise<VolumeDocument> {
  const holders: VolumeDocument["holders"] = [];
  for (const holder of document.holders) {
    if (holder.server !== dead) {
      holders.push(holder);
      continue;
    }
    if ((await fateOf(holder.sandboxId)) === "kept") holders.push({ ...holder, server: heir });
  }
  return { ...document, holders, openOn: document.openOn === dead ? undefined : document.openOn };
}

/** A pause may reach the repository before its volumes do. It has all their layers, so whoever adopts it publishes them. */
async function publishFromPauses({ store }: Host, ledger: Ledger, { id, holders }: VolumeDocument): Promise<void> {
  for (const { sandboxId } of holders.filter(({ readOnly }) => !readOnly)) {
    const standing = store.sandboxes.get(sandboxId)?.standing;
    const content = standing?.state === "paused" ? store.snapshots.get(standing.snapshotId)?.content : undefined;
    const drive = volumeDrivesOf(sandboxId, content).find(({ volume }) => volume.id === id);
    if (drive) await ledger.retake(drive);
  }
}

export async function releaseServer(host: Host, ledger: Ledger, dead: string, fateOf: FateOf): Promise<void> {
  const heir = host.store.repository.serverId;
  const isHeld = ({ openOn, holders }: VolumeDocument): boolean =>
    openOn === dead || holders.some(({ server }) => server === dead);
  const release = async (found: VolumeDocument): Promise<void> => {
    let unpublished: VolumeDocument | undefined;
    await ledger.change(found.id, async (document) => {
      const freed = await without(document, dead, heir, fateOf);
      if (document.openOn === dead) unpublished = freed;
      // Without a tenancy, a crash while the sandbox is being killed would leave it on the volume.
      for (const { sandboxId } of freed.holders.filter((holder) => !document.holders.includes(holder))) {
        if (host.store.sandboxes.get(sandboxId)?.standing.state === "paused")
          ledger.tenancies.add({ volumeId: found.id, sandboxId, machineId: "" });
      }
      return freed;
    });
    if (unpublished && dead !== heir) await publishFromPauses(host, ledger, unpublished);
  };
  await pLimit(CONCURRENT_CHANGES).map((await ledger.documents.all()).filter(isHeld), (document) =>
    ledger.turns.run(document.id, () => release(document)),
  );
}

export async function abandon({ store }: Host, ledger: Ledger): Promise<void> {
  const { checkouts, database, repository } = store;
  await pLimit(CONCURRENT_CHANGES).map(checkouts.all(), ({ volumeId }) =>
    ledger.turns.run(volumeId, async () => {
      // The document first: a volume that is open here with no checkout would stay so.
      await ledger.change(volumeId, (document) =>
        document.openOn === repository.serverId ? { ...document, openOn: undefined } : document,
      );
      checkouts.delete(volumeId);
    }),
  );
  await database.sync();
}
