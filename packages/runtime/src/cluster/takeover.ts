// How a sandbox that another node had comes into this one's records.

import { codeOf, messageOf } from "@varve/native/portable";
import { blobsOf } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import { ID_PATTERN } from "../ids.ts";
import { recordLoss } from "../lifecycle/loss.ts";
import { sandboxMoved, sandboxNotFound } from "../lifecycle/states.ts";
import type { TurnParts } from "../lifecycle/turns.ts";
import type { Settings } from "../model.ts";
import { keys, lastPart, type PausedDocument, pausedDocumentSchema } from "../repository/documents.ts";
import type { Publisher } from "../snapshots/publisher.ts";
import type { Holding } from "./coordinator.ts";
import { goBack } from "./restore.ts";

interface Remains {
  readonly id: string;
  readonly document: PausedDocument;
}

/** Not the sandbox's own turn, in or out of which a look-up may come. */
const inArrivalTurn = <T>({ host }: TurnParts, id: string, work: () => Promise<T>): Promise<T> =>
  host.store.removals.turns.run(keys.pausedFolder(id), work);

async function remainsOf({ host }: TurnParts, sandboxId: string, holding: Holding): Promise<Remains | undefined> {
  const { repository, removals } = host.store;
  const id = holding.pause ?? holding.fallback;
  if (id === undefined || removals.has(keys.paused(sandboxId, id))) return undefined;
  const document = await repository.read(keys.paused(sandboxId, id), pausedDocumentSchema);
  if (!document) await repository.checkIdentity();
  return document && { id, document };
}

function recordPaused(parts: TurnParts, id: string, remains: Remains, shelvedUntil: number | undefined): void {
  const { host, catalog, transitions } = parts;
  host.store.database.transaction(() => {
    catalog.insertPaused(id, remains.id, remains.document, shelvedUntil);
    if (shelvedUntil) transitions.residents.recordShelved(id, true);
  });
  noteArrival(parts, id, shelvedUntil);
}

function noteArrival({ host, transitions }: TurnParts, id: string, shelvedUntil: number | undefined): void {
  if (shelvedUntil) transitions.adoptShelved(id);
  transitions.journal.log(id, "Sandbox taken over from another node");
  // The other node may have died before it deleted earlier pauses, or bound a later one.
  const { repository, removals, snapshots, sandboxes, ownership } = host.store;
  host.background.run("delete a sandbox's stray pauses", async () => {
    const found = await repository.objects.list(keys.pausedFolder(id));
    const isStray = (key: string): boolean => !snapshots.get(lastPart(key));
    // Had another node taken it meanwhile, a stray might be that node's new pause.
    if (!found.some(({ key }) => isStray(key)) || !sandboxes.get(id) || !(await ownership.write(id))) return;
    for (const pause of found
      .map(({ key }) => key)
      .filter(isStray)
      .map(lastPart)) {
      for (const key of [keys.paused(id, pause), keys.claim(pause)]) removals.add(key);
    }
  });
}

/** Takes a sandbox that the records lack, if it is a published pause. Fails if it is another node's, or lost. */
export async function takeIfFree(parts: TurnParts, id: string): Promise<void> {
  const { ownership, sandboxes } = parts.host.store;
  if (!ID_PATTERN.test(id)) return;
  await inArrivalTurn(parts, id, async () => {
    const wasEnding = ownership.isUntold(id);
    const found = sandboxes.get(id) ? undefined : await ownership.coordinator.find(id);
    if (!found || (found.own && wasEnding)) return;
    const { holding, own, take } = found;
    if (holding.state === "lost") throw sandboxNotFound(id, holding.reason);
    if (own && !holding.pause) {
      const message = `The sandbox ${id} is being taken over from a node that was lost. Try again shortly.`;
      throw new RuntimeError("UNAVAILABLE", message);
    }
    const remains = holding.pause && (own || take) ? await remainsOf(parts, id, holding) : undefined;
    const arrive = async (remains: Remains): Promise<boolean> => {
      const isTaken = own || (await take?.().catch((error) => settleLater(parts, id, error))) === true;
      if (isTaken) recordPaused(parts, id, remains, holding.shelvedUntil);
      return isTaken;
    };
    if (!(remains && (await ownership.betweenWrites(id, () => arrive(remains)))) && !own)
      throw sandboxMoved(id, found.node);
  });
}

/** A taking whose answer was lost may have landed, and no node would then list the sandbox or keep its deadline. */
function settleLater(parts: TurnParts, id: string, error: unknown): never {
  const { background, store } = parts.host;
  background.retry(`find out who has sandbox ${id}`, async () => {
    const found = await store.ownership.coordinator.find(id);
    if (found?.own) await takeIfFree(parts, id);
  });
  throw error;
}

/** Resolves when a taking of the sandbox that is under way has reached the records. */
export function afterArrival(parts: TurnParts, id: string): Promise<void> {
  return inArrivalTurn(parts, id, async () => {});
}

/** Makes what it can of a sandbox whose node is gone, and which the cluster has given to this one. */
export function inherit(
  parts: TurnParts & { readonly publisher: Publisher },
  id: string,
  cause: string,
): Promise<void> {
  const { host, catalog, publisher } = parts;
  const { ownership, sandboxes, transfers, database } = host.store;
  return inArrivalTurn(parts, id, async () => {
    // One that was killed while the cluster was out of reach must not come back.
    const found = ownership.holdingOf(id) || ownership.isUntold(id) ? undefined : await ownership.coordinator.find(id);
    if (!found?.own || ownership.holdingOf(id)) return;
    const { holding } = found;
    // One sandbox must not hold up the taking over of all the others.
    const remains = await remainsOf(parts, id, holding).catch((error) => {
      if (!["UNKNOWN_FORMAT", "SNAPSHOT_DAMAGED"].includes(codeOf(error) ?? "")) throw error;
      host.logger.error({ sandboxId: id }, `The pause of sandbox ${id} cannot be read. ${messageOf(error)}`);
      return null;
    });
    // Whoever asks for it is told why, and a later release or a mended document brings it back.
    if (remains === null && holding.pause) return;
    if (remains && holding.pause) {
      recordPaused(parts, id, remains, holding.shelvedUntil);
      return await ownership.announce(id);
    }
    using lease = host.store.blobs.lease();
    if (remains) {
      // The pause's document may go before the one that takes its place comes.
      const blobs = blobsOf(catalog.importContent(remains.document.content, lease));
      await transfers.hold(blobs, keys.paused(id, remains.id), host.background.signal);
    }
    if (remains && holding.restoreUntil !== undefined) {
      const shelvedUntil = holding.restoreUntil || undefined;
      const pauseId = database.transaction(() => {
        catalog.insertPaused(id, remains.id, remains.document);
        return goBack(host.store, id, shelvedUntil);
      });
      publisher.enqueue(pauseId);
      noteArrival(parts, id, shelvedUntil);
      host.logger.warn({ sandboxId: id }, `Sandbox ${id} goes back to its last published state. ${cause}`);
      return await ownership.announce(id);
    }
    const reason = database.transaction(() => {
      if (remains) catalog.insertPaused(id, remains.id, remains.document);
      else sandboxes.insert({ id, startedAt: 0, endsAt: 0, settings: bareSettings(holding), standing: UNKNOWN });
      const sandbox = sandboxes.get(id);
      return sandbox && recordLoss(host.store, publisher, sandbox, holding.reason ?? cause);
    });
    if (holding.state !== "lost") host.logger.error({ sandboxId: id }, `Sandbox ${id} is lost. ${reason}`);
    await ownership.announce(id);
  });
}

const UNKNOWN = { state: "lost", reason: "" } as const;

function bareSettings({ team }: Holding): Settings {
  return { templateId: "", team, metadata: {}, env: {}, onTimeout: "kill", wakeOnTraffic: false };
}
