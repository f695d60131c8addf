import { lastPart } from "../repository/documents.ts";
import { chooseExpired, type ExpiryPolicy } from "../repository/expiry.ts";
import { type Root, type RootKind, Survey } from "../repository/survey.ts";
import { sweepBlobs, sweepLeftovers } from "../repository/sweep.ts";
import type { Store } from "../store/store.ts";
import { BASE_TEMPLATE, isBuiltIn } from "./base.ts";
import type { Catalog } from "./catalog.ts";

export interface CollectOptions {
  readonly dryRun?: boolean;
  readonly expiry?: ExpiryPolicy;
  /** Spares the local copies of published layers. */
  readonly keepCopies?: boolean;
}

export interface Collection {
  /** By name. */
  readonly expiredTemplates: readonly string[];
  readonly expiredImageLayers: number;
  readonly repositoryBlobs: number;
  readonly repositoryBytes: number;
  readonly localBytes: number;
}

export interface RepositoryUsage {
  /** A blob counts once, for the first of these that refers to it. */
  readonly byKind: Readonly<Record<RootKind | "running" | "garbage", { count: number; bytes: number }>>;
  readonly totalBytes: number;
}

const sum = (digests: Iterable<string>, sizes: ReadonlyMap<string, number>): number =>
  [...digests].reduce((bytes, digest) => bytes + (sizes.get(digest) ?? 0), 0);

/** Frees what nothing refers to, here and in the repository. */
export class Collector {
  readonly #store: Store;
  readonly #catalog: Catalog;

  constructor(store: Store, catalog: Catalog) {
    this.#store = store;
    this.#catalog = catalog;
  }

  collect({ dryRun = false, expiry = {}, keepCopies = false }: CollectOptions): Promise<Collection> {
    const { repository, removals, snapshots, sweeper } = this.#store;
    return removals.turns.run("collection", async () => {
      // First what needs no repository, which may be the very thing that is out of reach.
      let localBytes = dryRun ? sweeper.usage().freeableBytes : await this.#freeLocal(keepCopies);
      await this.#catalog.refresh();
      const survey = new Survey(repository);
      const [sizes, roots] = await Promise.all([survey.blobs(), survey.roots()]);
      // A host cannot start without its `base`.
      const isBase = (id: string): boolean =>
        isBuiltIn(snapshots.get(id)) || snapshots.namesOf(id).includes(BASE_TEMPLATE);
      const expired = chooseExpired(roots, sizes, expiry, (root) => isBase(lastPart(root.key)), Date.now());
      const templates = expired.filter((root) => root.kind === "template").map((root) => lastPart(root.key));
      const expiredTemplates = templates.map((id) => snapshots.namesOf(id)[0] ?? id);

      let garbage = [...(await this.#garbage(survey, sizes, new Set(roots).difference(new Set(expired)), templates))];
      if (!dryRun) {
        for (const { key } of expired) {
          const template = snapshots.get(lastPart(key));
          if (template) snapshots.remove(template);
          else await repository.objects.delete(key);
        }
        localBytes += await this.#freeLocal(keepCopies);
        await removals.drain();
        garbage = await sweepBlobs(repository, survey, garbage);
        await sweepLeftovers(repository);
      }
      const expiredImageLayers = expired.length - templates.length;
      const repositoryBytes = sum(garbage, sizes);
      return { expiredTemplates, expiredImageLayers, repositoryBlobs: garbage.length, repositoryBytes, localBytes };
    });
  }

  async usage(): Promise<RepositoryUsage> {
    const survey = new Survey(this.#store.repository);
    const [sizes, roots] = await Promise.all([survey.blobs(), survey.roots()]);
    const garbage = await this.#garbage(survey, sizes, roots, []);
    const left = new Set(sizes.keys()).difference(garbage);
    const share = (kind: RootKind): { count: number; bytes: number } => {
      const own = roots.filter((root) => root.kind === kind && !this.#store.removals.has(root.key));
      const digests = own.flatMap((root) => root.digests).filter((digest) => left.delete(digest));
      return { count: own.length, bytes: sum(digests, sizes) };
    };
    const shares = {
      image: share("image"),
      template: share("template"),
      volume: share("volume"),
      snapshot: share("snapshot"),
      paused: share("paused"),
    };
    return {
      byKind: {
        ...shares,
        running: { count: left.size, bytes: sum(left, sizes) },
        garbage: { count: garbage.size, bytes: sum(garbage, sizes) },
      },
      totalBytes: sum(sizes.keys(), sizes),
    };
  }

  async #freeLocal(keepCopies: boolean): Promise<number> {
    return (await this.#store.sweeper.sweep()) + (await this.#store.sweeper.evict(() => !keepCopies));
  }

  /** What would be garbage once this server's pending deletions, and those of the `going` snapshots, are done. */
  async #garbage(
    survey: Survey,
    sizes: ReadonlyMap<string, number>,
    roots: Iterable<Root>,
    going: readonly string[],
  ): Promise<Set<string>> {
    const { blobs, removals, repository } = this.#store;
    const garbage = new Set(sizes.keys());
    for (const hold of await survey.holds()) if (hold.serverId !== repository.serverId) garbage.delete(hold.digest);
    for (const root of roots) if (!removals.has(root.key)) for (const digest of root.digests) garbage.delete(digest);
    for (const digest of blobs.digestsInUse(going)) garbage.delete(digest);
    return garbage;
  }
}
