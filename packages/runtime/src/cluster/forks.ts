// A large fork's capture goes to other nodes as a seed: a paused sandbox's document that no sandbox has.

import { messageOf } from "@varve/native/portable";
import { allOrFirstFailure } from "../async/settle.ts";
import { blobsOf, type Content, mapBlobs } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import { ID_PATTERN, newId } from "../ids.ts";
import type { SandboxInfo } from "../info.ts";
import type { TurnParts } from "../lifecycle/turns.ts";
import type { Host } from "../machine/host.ts";
import type { Settings } from "../model.ts";
import { encodeDocument, keys, pausedDocumentSchema } from "../repository/documents.ts";
import type { Lease } from "../store/blobs.ts";
import type { Store } from "../store/store.ts";
import { needsOf } from "./needs.ts";

/** With an ID, the record of a seed that may be in the repository. */
const SEED = "seed:";

export interface Fork {
  readonly content: Content;
  readonly settings: Settings;
  readonly count: number;
  readonly timeoutMs: number;
}

type Outcome = PromiseSettledResult<SandboxInfo>;

function removeSeed({ database, removals }: Store, seed: string): void {
  database.transaction(() => {
    removals.add(keys.paused(seed, seed));
    database.deleteMeta(SEED + seed);
  });
}

export function removeStaleSeeds(store: Store): void {
  for (const seed of store.database.metaSuffixes(SEED)) removeSeed(store, seed);
}

async function publishSeed({ store, background }: Host, seed: string, { content, settings }: Fork): Promise<void> {
  store.database.setMeta(SEED + seed, "");
  await allOrFirstFailure(blobsOf(content).map((blob) => store.transfers.publish(blob, background.signal)));
  const [published, now] = [mapBlobs(content, (blob) => store.blobs.published(blob)), Date.now()];
  const document = encodeDocument({ createdAt: now, startedAt: now, settings, content: published });
  await store.repository.objects.put(keys.paused(seed, seed), document);
}

/** Starts a fork's children where the cluster says. Those that another node turns down start here. */
export async function spreadFork(
  host: Host,
  fork: Fork,
  startHere: (count: number) => Promise<Outcome[]>,
): Promise<Outcome[]> {
  const { store, logger } = host;
  const shares = await store.ownership.coordinator.spread(needsOf(store, fork.content), fork.count);
  if (shares.length === 0) return startHere(fork.count);
  const seed = newId();
  using _seed = { [Symbol.dispose]: () => removeSeed(store, seed) };
  const here = startHere(shares.reduce((left, share) => left - share.count, fork.count));
  const published = publishSeed(host, seed, fork).then(
    () => true,
    (error) => void logger.warn(`A fork stays on this node, as it cannot be published: ${messageOf(error)}`),
  );
  const elsewhere = shares.map(async (share): Promise<Outcome[]> => {
    try {
      const children = (await published) ? await share.start(seed, fork.timeoutMs) : [];
      const outcomes = children.map((value) => ({ status: "fulfilled", value }) as const);
      return [...outcomes, ...(await startHere(share.count - children.length))];
    } catch (reason) {
      // Not started again: they may be running there, until their deadline.
      return Array.from({ length: share.count }, () => ({ status: "rejected", reason }));
    }
  });
  return (await Promise.all([here, ...elsewhere])).flat();
}

/** `lease` keeps its blobs. */
export async function readSeed(
  { host, catalog }: TurnParts,
  seed: string,
  lease: Lease,
): Promise<Pick<Fork, "content" | "settings">> {
  const { repository, transfers } = host.store;
  const key = keys.paused(seed, seed);
  const document = ID_PATTERN.test(seed) ? await repository.read(key, pausedDocumentSchema) : undefined;
  const content = document && catalog.importContent(document.content, lease);
  if (document && content && (await transfers.hold(blobsOf(content), key, host.background.signal))) {
    return { content, settings: document.settings };
  }
  throw new RuntimeError("SNAPSHOT_NOT_FOUND", "The fork is over.");
}
