import { messageOf } from "@varve/native/portable";
import pLimit from "p-limit";
import type { Background } from "../async/background.ts";
import { allOrFirstFailure } from "../async/settle.ts";
import { blobsOf, mapBlobs } from "../content.ts";
import { storageFull } from "../errors.ts";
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

  /** What has yet to reach the repository. */
  backlog(): { count: number; bytes: number; ageMs: number; failing: number } {
    const { snapshots, blobs } = this.#store;
    const waiting = snapshots
      .unpublished()
      .filter(({ id, durability }) => durability !== "published" && this.#wanted(id));
    const lacking = [...new Set(waiting.flatMap(({ content }) => blobsOf(content)))].map((id) => blobs.get(id));
    return {
      count: waiting.length,
      bytes: lacking.reduce((sum, { stored, localBytes }) => sum + (stored ? 0 : (localBytes ?? 0)), 0),
      ageMs: waiting.reduce((age, { createdAt }) => Math.max(age, Date.now() - createdAt), 0),
      failing: waiting.filter(({ id }) => this.#problems.has(id)).length,
    };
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
        if (snapshot.kind === "pause") this.#removeEarlierPauses(snapshot, { published: false });
      });
    });
  }

  /** Puts a synced capture in the repository: its blobs, then its document, and then its names. */
  async publish(id: string): Promise<void> {
    const { snapshots } = this.#store;
    const wanted = this.#wanted(id);
    if (!wanted) return;
    // Once a snapshot is safe, a restore must not go back beyond it.
    if (wanted.kind === "snapshot" && wanted.durability !== "published")
      await this.#publishCheckpoint(wanted.sandboxId ?? "");
    await this.#compactor.compact(() => snapshots.get(id)?.content);
    await this.#publishes(async () => {
      this.#background.signal.throwIfAborted();
      const snapshot = this.#wanted(id);
      if (snapshot && snapshot.durability !== "published") await this.#publishContent(snapshot);
      // Side by side, so that other servers find them all even if this one cannot record that.
      const unpublished = snapshots.bindingsTo(id).filter(({ published }) => !published);
      await allOrFirstFailure(unpublished.map((binding) => this.#publishBinding(binding)));
    });
  }

  async #publishCheckpoint(sandboxId: string): Promise<void> {
    const { sandboxes, snapshots, ownership } = this.#store;
    const [sandbox, [latest]] = [sandboxes.get(sandboxId), snapshots.pausesOf(sandboxId)];
    if (!sandbox || !latest || !ownership.restores(sandbox)) return;
    await this.sync(latest.id);
    await this.publish(latest.id);
    if (latest.id !== snapshots.pausesOf(sandboxId)[0]?.id) await this.#publishCheckpoint(sandboxId);
  }

  /** A pause is wanted only while it lasts, or is the one to restore. */
  #wanted(id: string): SnapshotRecord | undefined {
    const snapshot = this.#store.snapshots.get(id);
    if (snapshot?.kind !== "pause") return snapshot;
    const { sandboxes, snapshots, ownership } = this.#store;
    const sandbox = sandboxes.get(snapshot.sandboxId ?? "");
    if (sandbox?.standing.state === "paused") return sandbox.standing.snapshotId === id ? snapshot : undefined;
    return sandbox && ownership.restores(sandbox) && snapshots.pausesOf(sandbox.id)[0].id === id ? snapshot : undefined;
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
   * asking the repository, and no other can. A cluster keeps the claim, against servers that are not its own.
   */
  async #offer(pause: SnapshotRecord, content: object): Promise<void> {
    const { database, repository, snapshots, sandboxes, ownership } = this.#store;
    const sandbox = sandboxes.get(pause.sandboxId ?? "");
    if (!pause.offered && sandbox) {
      const { startedAt, settings } = sandbox;
      await repository.objects.put(keys.claim(pause.id), Buffer.from(repository.serverId));
      await repository.objects.put(
        documentKey(pause),
        encodeDocument({
          createdAt: pause.createdAt,
          startedAt,
          settings,
          content,
          log: this.#store.logs.tail(sandbox.id),
        }),
      );
    }
    await this.#store.removals.turns.run(pause.id, async () => {
      if (!this.#wanted(pause.id)) return;
      snapshots.setOffered(pause.id, true);
      await database.sync();
      if (!ownership.enabled) await repository.unclaim(pause.id);
      else if (!(await ownership.write(pause.sandboxId ?? ""))) return;
      database.transaction(() => {
        if (!snapshots.get(pause.id)) return;
        snapshots.setDurability(pause.id, "published");
        this.#removeEarlierPauses(pause, { published: true });
      });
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
          snapshots.removeIfNameless(earlier.snapshotId);
        }
      });
    });
  }

  /** One that is on offer in a cluster stays until a later one is published. */
  #removeEarlierPauses({ id, sandboxId = "" }: SnapshotRecord, { published }: { readonly published: boolean }): void {
    const pauses = this.#store.snapshots.pausesOf(sandboxId);
    for (const pause of pauses.slice(pauses.findIndex((other) => other.id === id) + 1))
      if (published || !pause.offered) this.#store.snapshots.remove(pause);
  }
}
