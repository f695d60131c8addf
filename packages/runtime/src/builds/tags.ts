// A template, as E2B sees it, is all the names that differ only in their tags.
import { KeyedQueue } from "../async/keyed-queue.ts";
import { blobsOf } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import type { Host } from "../machine/host.ts";
import type { WarmPools } from "../machine/pool.ts";
import { type Catalog, snapshotNotFound } from "../snapshots/catalog.ts";
import type { Draft, Templates } from "../snapshots/templates.ts";
import { canonicalName, DEFAULT_TAG, splitName, taggedName } from "../store/names.ts";
import type { SnapshotRecord } from "../store/snapshots.ts";
import type { BuildInfo, BuildRecords } from "./records.ts";
import { inClusterTurn } from "./shared-builds.ts";

interface Parts {
  readonly host: Host;
  readonly catalog: Catalog;
  readonly templates: Templates;
  readonly pools: WarmPools;
}

/** A template's changes take turns. */
export class Tags {
  readonly #parts: Parts;
  readonly #records: BuildRecords;
  readonly #turns = new KeyedQueue();

  constructor(parts: Parts, records: BuildRecords) {
    this.#parts = parts;
    this.#records = records;
  }

  /** The snapshot's ID for each tag, as this server knows them. */
  of(template: string): Map<string, string> {
    const { snapshots } = this.#parts.host.store;
    const names = snapshots.namesUnder(template);
    return new Map(names.map((name) => [splitName(name).tag, snapshots.bindingsOf(name)[0].snapshotId]));
  }

  /** The stored name, without a tag, that a name or a template's ID stands for. No build of it need be ready. */
  templateOf(reference: string): string | undefined {
    const { template } = splitName(canonicalName(reference) ?? "");
    return this.#parts.catalog.templateOf(template, () => this.#records.templates()) ?? (template || undefined);
  }

  /** Moves the tags to one of the template's builds. */
  assign(template: string, snapshotId: string, tags: readonly string[]): Promise<void> {
    const names = tags.map((tag) => taggedName(template, tag));
    return this.#inTurn(template, async () => {
      const { host, templates, pools } = this.#parts;
      const snapshot = host.store.snapshots.get(snapshotId);
      if (!snapshot) throw snapshotNotFound(snapshotId);
      await templates.name(snapshot, names);
      await pools.trim();
    });
  }

  /** By default all of them. A build goes with its last tag, and a snapshot stays under its ID. */
  remove(template: string, tags?: readonly string[]): Promise<void> {
    const { database, snapshots } = this.#parts.host.store;
    const given = tags?.map((tag) => taggedName(template, tag));
    return this.#inTurn(template, async () => {
      database.transaction(() => {
        for (const binding of (given ?? snapshots.namesUnder(template)).flatMap((name) => snapshots.bindingsOf(name))) {
          snapshots.unbind(binding);
          snapshots.removeIfNameless(binding.snapshotId);
        }
      });
      await this.#parts.pools.trim();
    });
  }

  /** No document is ever rewritten, so each of the template's builds is published again, on the same layers. */
  setPublic(template: string, isPublic: boolean): Promise<void> {
    const { host, templates } = this.#parts;
    const { snapshots, blobs, transfers } = host.store;
    return this.#inTurn(template, async () => {
      for (const old of this.#holders(template)) {
        if (old.kind !== "template" || old.team === undefined) {
          throw new RuntimeError("BAD_REQUEST", "Only a team's own template can be published, and not a snapshot.");
        }
        if ((old.details?.public ?? false) === isPublic) continue;
        using _lease = blobs.lease(blobsOf(old.content));
        if (!(await transfers.holdSnapshot(old, host.background.signal))) continue;
        const { team, recipe, details, content } = old;
        const copy = await templates.publish({ team, recipe, details: { ...details, public: isPublic }, content });
        await templates.name(copy, snapshots.namesOf(old.id));
      }
    });
  }

  /** Gives a finished build its tags, and gives the ID of its snapshot, unless later builds have them all. */
  adopt(build: BuildInfo, draft: Draft): Promise<string | undefined> {
    const { catalog, templates } = this.#parts;
    const give = async (): Promise<string | undefined> => {
      const names = build.tags.map((tag) => taggedName(build.template, tag));
      await this.#parts.host.store.repository.fellows?.catchUp();
      for (const name of names) await catalog.find(name);
      const record = this.#records.get(build.id);
      if (!record) throw new RuntimeError("NOT_FOUND", "The template was deleted.");
      if (record.failure) throw new RuntimeError("CONFLICT", record.failure.message);
      const holders = this.#holders(build.template).filter(({ team }) => team === build.team);
      // Each capture has a device state of its own.
      const same = holders.find((holder) => holder.content.memory?.state === draft.content.memory?.state);
      // A slow build must not undo one that was asked for after it.
      const free = names.filter((name) => !this.#isHeldByLater(name, build));
      if (free.length === 0 && !same) return undefined;
      const details = { ...draft.details, buildId: build.id, public: holders.some((held) => held.details?.public) };
      const snapshot = same ?? (await templates.publish({ ...draft, details }));
      await templates.name(snapshot, free);
      try {
        // Within the turn, since the next one goes by it.
        this.#records.update({ ...build, snapshotId: snapshot.id });
      } catch {
        // The names have moved, so a full disk must not fail the build. The record of its end has the ID too.
      }
      await this.#parts.host.store.repository.fellows
        ?.write({ ...build, snapshotId: snapshot.id }, "building")
        .catch(() => undefined);
      catalog.markUsed(snapshot);
      return snapshot.id;
    };
    return this.#inTurn(build.template, give, { patient: true });
  }

  #inTurn<T>(template: string, work: () => Promise<T>, options?: { readonly patient: boolean }): Promise<T> {
    return this.#turns.run(template, () => inClusterTurn(this.#parts, `tags ${template}`, work, options));
  }

  #holders(template: string): SnapshotRecord[] {
    const tags = this.of(template);
    const ids = new Set([tags.get(DEFAULT_TAG) ?? "", ...tags.values()]);
    return [...ids].flatMap((id) => this.#parts.host.store.snapshots.get(id) ?? []);
  }

  #isHeldByLater(name: string, build: BuildInfo): boolean {
    const holder = this.#parts.catalog.known(name);
    return (
      holder !== undefined && this.#records.hasLater(build.id, splitName(name).tag, holder.id, holder.details?.buildId)
    );
  }
}
