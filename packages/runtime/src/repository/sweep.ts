import { TABLE_SUFFIX } from "@varve/oci-lazy";
import pLimit from "p-limit";
import { allOrFirstFailure } from "../async/settle.ts";
import { newId } from "../ids.ts";
import { encodeDocument, keys, lastPart, parseBindingKey, sweepDocumentSchema } from "./documents.ts";
import { CLOCK_SKEW_MS, type Repository } from "./repository.ts";
import type { Survey } from "./survey.ts";
import { VolumeDocuments } from "./volumes.ts";

const CONCURRENT_DELETIONS = 16;
/** How long a collector that dies can delay a publish of one of the blobs that it announced. */
const SWEEP_MS = 5 * 60_000;
/** No deletion starts this close to the end, so that none lands after it. */
const DELETION_MS_MAX = 2 * 60_000;
const ABANDONED_AFTER_MS = 24 * 3600_000;

/** Deletes those of `candidates` that nothing holds or refers to, and gives them. See `Repository.hold`. */
export async function sweepBlobs(
  repository: Repository,
  survey: Survey,
  candidates: readonly string[],
): Promise<string[]> {
  if (candidates.length === 0) return [];
  const { objects } = repository;
  const announcement = keys.sweep(newId());
  const endsAt = Date.now() + SWEEP_MS;
  await using cleanup = new AsyncDisposableStack();
  cleanup.defer(() => objects.delete(announcement));
  await objects.put(announcement, encodeDocument({ endsAt, digests: candidates }));

  // A publisher writes its document before it lets go of its holds, so they are read in the other order.
  const alive = new Set((await survey.holds()).map((hold) => hold.digest));
  for (const root of await survey.roots()) for (const digest of root.digests) alive.add(digest);
  await repository.checkIdentity();

  const deleted: string[] = [];
  const limit = pLimit(CONCURRENT_DELETIONS);
  const remove = async (digest: string): Promise<void> => {
    if (alive.has(digest) || Date.now() > endsAt - DELETION_MS_MAX) return;
    // First, since nothing would find a table whose layer is gone.
    await objects.delete(keys.blob(digest) + TABLE_SUFFIX);
    await objects.delete(keys.blob(digest));
    deleted.push(digest);
  };
  await allOrFirstFailure(candidates.map((digest) => limit(remove, digest)));
  return deleted;
}

/** Deletes the small objects whose snapshots are gone, and what crashed writers and collectors left. */
export async function sweepLeftovers(repository: Repository): Promise<void> {
  const { objects } = repository;
  // A snapshot is written before what points to it, so it is listed after.
  const pointers = [...(await objects.list("names/")), ...(await objects.list("used/"))];
  const snapshots = new Set((await objects.list("snapshots/")).map(({ key }) => lastPart(key)));
  await repository.checkIdentity();
  for (const { key } of pointers) {
    if (!snapshots.has(parseBindingKey(key)?.snapshotId ?? lastPart(key))) await objects.delete(key);
  }
  for (const { key } of await objects.list("sweeps/")) {
    const sweep = await repository.read(key, sweepDocumentSchema);
    if (sweep && Date.now() > sweep.endsAt + CLOCK_SKEW_MS) await objects.delete(key);
  }
  await new VolumeDocuments(repository).sweep(Date.now() - ABANDONED_AFTER_MS);
  await objects.removeAbandoned(Date.now() - ABANDONED_AFTER_MS);
}
