import pLimit from "p-limit";
import type { Background } from "../async/background.ts";
import { allOrFirstFailure } from "../async/settle.ts";
import { blobsOf, mapBlobs } from "../content.ts";
import { messageOf, storageFull } from "../errors.ts";
import { type Binding, encodeDocument, keys } from "../repository/documents.ts";
import { documentKey, type SnapshotRecord } from "../store/snapshots.ts";
import type { Store } from "../store/store.ts";
import type { Compactor } from "./compactor.ts";

const CONCURRENT_SYNCS = 2;
const CONCURRENT_PUBLISHES = 2;
/** Many pauses last only a moment, and are not worth compressing. */
const PAUSE_GRACE_MS = 1000;

/** Takes each capture from the page cache to the disk, and then to the repository. It retries until it has. */
export class Publisher {
  readonly #store: Store;
  readonly #compactor: Compactor;
  readonly #background: Background;
  readonly #syncs = pLimit(CONCURRENT_SYNCS);
  readonly #publishes = pLimit(CONCURRENT_PUBLISHES);
  readonly #problems = new Map<string, string>();

  constructor(store: Store, compactor: Compactor, background: Background) {
    this.#store = store;
    this.#compactor = compactor;
    this.#background = background;
  }

  /** Why the last attempt at a snapshot failed, while it is not published. */
  problemOf(id: string): string | undefined {
    return this.#problems.get(id);
  }

  enqueue(id: string): void {
    this.#background.retry(
      `publish snapshot ${id}`,
      async () => {
        await this.sync(id);
        await this.#compactor.compact(() => this.#store.snapshots.get(id)?.content);
        if (this.#store.snapshots.get(id)?.kind === "pause") await this.#background.sleep(PAUSE_GRACE_MS);
        await this.publish(id);
        this.#problems.delete(id);
      },
      (error) => this.#problems.set(id, messageOf(storageFull(error, this.#store.directory.root) ?? error)),
    );
  }

  async syncAll(): Promise<void> {
    await allOrFirstFailure(this.#store.snapshots.unpublished().map(({ id }) => this.sync(id)));
    await this.#store.database.sync();
  }

  async publishAll(): Promise<void> {
    await this.syncAll();
    await allOrFirstFailure(this.#store.snapshots.unpublished().map(({ id }) => this.publish(id)));
  }

  /** Makes a capture safe from power loss. */
  sync(id: string): Promise<void> {
    const { database, blobs, snapshots } = this.#store;
    return this.#syncs(async () => {
      const snapshot = snapshots.get(id);
      if (snapshot?.durability !== "captured") return;
      using _lease = blobs.lease(blobsOf(snapshot.content));
      await blobs.sync(blobsOf(snapshot.content));
      // After a power loss a snapshot is judged by its blobs' marks, so those are what must be on the disk.
      await database.sync();
      database.transaction(() => {
        if (snapshots.get(id)?.durability !== "captured") return;
        snapshots.setDurability(id, "synced");
        if (snapshot.kind === "pause") this.#removeEarlierPauses(snapshot);
      });
    });
  }

  /** Puts a synced capture in the repository: its blobs, then its document, and then its names. */
  async publish(id: string): Promise<void> {
    const { snapshots } = this.#store;
    if (!this.#wanted(id)) return;
    await this.#compactor.compact(() => snapshots.get(id)?.content);
    await this.#publishes(async () => {
      this.#background.signal.throwIfAborted();
      const snapshot = this.#wanted(id);
      if (snapshot && snapshot.durability !== "published") await this.#publishContent(snapshot);
      for (const binding of snapshots.bindingsTo(id)) if (!binding.published) await this.#publishBinding(binding);
    });
  }

  /** A pause is wanted only while it lasts. */
  #wanted(id: string): SnapshotRecord | undefined {
    const snapshot = this.#store.snapshots.get(id);
    if (snapshot?.kind !== "pause") return snapshot;
    const standing = this.#store.sandboxes.get(snapshot.sandboxId ?? "")?.standing;
    return standing?.state === "paused" && standing.snapshotId === id ? snapshot : undefined;
  }

  async #publishContent(snapshot: SnapshotRecord): Promise<void> {
    const { blobs, transfers, removals, repository, snapshots } = this.#store;
    const { id, kind, createdAt, sandboxId, recipe, team, details } = snapshot;
    const key = documentKey(snapshot);
    using _lease = blobs.lease(blobsOf(snapshot.content));
    await repository.checkIdentity();
    await allOrFirstFailure(blobsOf(snapshot.content).map((blob) => transfers.publish(blob, this.#background.signal)));
    const content = mapBlobs(snapshot.content, (blob) => blobs.published(blob));
    await removals.turns.run(key, async () => {
      if (!this.#wanted(id)) return;
      if (kind === "pause") return this.#offer(snapshot, content);
      await repository.objects.put(key, encodeDocument({ kind, createdAt, sandboxId, recipe, team, details, content }));
      snapshots.setDurability(id, "published");
    });
  }

  /**
   * Holds the pause's claim until the records say that it is on offer. Before that this server may resume it without
   * asking the repository, and no other can.
   */
  async #offer(pause: SnapshotRecord, content: object): Promise<void> {
    const { database, repository, snapshots, sandboxes } = this.#store;
    const sandbox = sandboxes.get(pause.sandboxId ?? "");
    if (!pause.offered && sandbox) {
      const { startedAt, settings } = sandbox;
      await repository.objects.put(keys.claim(pause.id), Buffer.from(repository.serverId));
      await repository.objects.put(
        documentKey(pause),
        encodeDocument({ createdAt: pause.createdAt, startedAt, settings, content }),
      );
    }
    await this.#store.removals.turns.run(pause.id, async () => {
      if (!this.#wanted(pause.id)) return;
      snapshots.setOffered(pause.id, true);
      await database.sync();
      await repository.unclaim(pause.id);
      snapshots.setDurability(pause.id, "published");
    });
  }

  #publishBinding(binding: Binding): Promise<void> {
    const { database, removals, repository, snapshots } = this.#store;
    const key = keys.binding(binding);
    const isThis = (other: Binding): boolean => keys.binding(other) === key;
    return removals.turns.run(key, async () => {
      if (!snapshots.bindingsOf(binding.name).some(isThis)) return;
      await repository.objects.put(key, new Uint8Array());
      database.transaction(() => {
        const bindings = snapshots.bindingsOf(binding.name);
        if (!bindings.some(isThis)) return;
        snapshots.markPublished(binding);
        for (const earlier of bindings.slice(bindings.findIndex(isThis) + 1)) {
          snapshots.unbind(earlier);
          // A snapshot is still known by its ID. A template was only ever its name.
          const replaced = snapshots.get(earlier.snapshotId);
          if (replaced?.kind === "template" && snapshots.bindingsTo(replaced.id).length === 0)
            snapshots.remove(replaced);
        }
      });
    });
  }

  #removeEarlierPauses({ id, sandboxId = "" }: SnapshotRecord): void {
    const pauses = this.#store.snapshots.pausesOf(sandboxId);
    for (const pause of pauses.slice(pauses.findIndex((other) => other.id === id) + 1))
      this.#store.snapshots.remove(pause);
  }
}
