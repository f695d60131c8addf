import { LRUCache } from "lru-cache";
import pLimit from "p-limit";
import type { Background } from "../async/background.ts";
import { allOrFirstFailure } from "../async/settle.ts";
import { BuildRecords } from "../builds/records.ts";
import { blobsOf, type Content, mapBlobs } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import { ID_PATTERN } from "../ids.ts";
import {
  keys,
  lastPart,
  type PausedDocument,
  type PublishedBlob,
  parseBindingKey,
  pausedDocumentSchema,
  snapshotDocumentSchema,
} from "../repository/documents.ts";
import type { Lease } from "../store/blobs.ts";
import { canonicalName, splitName, TEMPLATE_ID_PATTERN, templateIdOf } from "../store/names.ts";
import type { SnapshotRecord } from "../store/snapshots.ts";
import type { Store } from "../store/store.ts";
import { isBuiltIn } from "./base.ts";

const CONCURRENT_READS = 16;
const USE_MARK_MS = 60_000;
const REMEMBERED_TEMPLATE_IDS = 10_000;
const UUID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/;

/** Finds snapshots and paused sandboxes, and keeps the records in step with what other servers publish and delete. */
export class Catalog {
  readonly #store: Store;
  readonly #background: Background;
  readonly #hostTag: string;
  readonly #marked = new LRUCache<string, true>({ max: REMEMBERED_TEMPLATE_IDS, ttl: USE_MARK_MS });
  readonly #templates = new LRUCache<string, string>({ max: REMEMBERED_TEMPLATE_IDS });
  #refreshing: Promise<void> | undefined;

  constructor(store: Store, background: Background, hostTag: string) {
    this.#hostTag = hostTag;
    this.#store = store;
    this.#background = background;
  }

  /** Looks up an ID or a name in the records alone. */
  known(reference: string): SnapshotRecord | undefined {
    const { snapshots } = this.#store;
    const given = canonicalName(reference) ?? "";
    const { template, tag } = splitName(given);
    // An ID comes first, so that nobody can take one over by a name.
    const name = given.replace(template, () => this.templateOf(template) ?? template);
    const snapshot =
      snapshots.get(given) ??
      snapshots.get(snapshots.bindingsOf(name)[0]?.snapshotId ?? "") ??
      this.#ofBuild(splitName(name).template, tag);
    if (isBuiltIn(snapshot) && !name.includes(":")) return this.known(`${name}:${this.#hostTag}`) ?? snapshot;
    return snapshot?.kind === "pause" ? undefined : snapshot;
  }

  /** The name that has this template ID, among the bound names and then `others`. */
  templateOf(id: string, others: () => string[] = () => []): string | undefined {
    if (!TEMPLATE_ID_PATTERN.test(id)) return undefined;
    for (const names of [() => this.#store.snapshots.allNames(), others]) {
      if (this.#templates.has(id)) break;
      const name = names().find((name) => templateIdOf(name) === id);
      if (name) this.#templates.set(id, splitName(name).template);
    }
    return this.#templates.get(id);
  }

  /** Asks the repository for what the records lack. */
  async find(reference: string): Promise<SnapshotRecord | undefined> {
    const name = canonicalName(reference);
    if (name === undefined) return undefined;
    if (!this.known(name) && ID_PATTERN.test(name)) await this.#importSnapshot(keys.snapshot(name));
    if (!this.known(name)) {
      for (const { key } of await this.#store.repository.objects.list(keys.nameFolder(name)))
        await this.#importBinding(key);
    }
    const { template } = splitName(name);
    if (!this.known(name) && this.#store.shared && TEMPLATE_ID_PATTERN.test(template)) await this.refresh();
    return this.known(name);
  }

  async get(reference: string): Promise<SnapshotRecord> {
    const snapshot = this.known(reference) ?? (await this.find(reference));
    if (snapshot) return snapshot;
    throw snapshotNotFound(reference);
  }

  /** Records a sandbox that another server paused, if there is one. */
  async findPaused(sandboxId: string): Promise<void> {
    if (!this.#store.shared || !ID_PATTERN.test(sandboxId)) return;
    for (const { key } of await this.#store.repository.objects.list(keys.pausedFolder(sandboxId))) {
      await this.#importPause(key);
    }
  }

  /** Records a published pause and its sandbox. Call it in a transaction. */
  insertPaused(sandboxId: string, id: string, document: PausedDocument, endsAt = document.createdAt): void {
    const { snapshots, sandboxes } = this.#store;
    const { createdAt, startedAt, settings } = document;
    const content = this.importContent(document.content);
    snapshots.insert({ id, kind: "pause", sandboxId, createdAt, durability: "published", offered: true, content });
    sandboxes.insert({ id: sandboxId, startedAt, endsAt, settings, standing: { state: "paused", snapshotId: id } });
    this.#store.logs.inherit(sandboxId, document.log ?? []);
  }

  /** Without a lease, refer to its blobs in the same transaction. */
  importContent(published: Content<PublishedBlob>, lease?: Lease): Content {
    const { database, blobs } = this.#store;
    return database.transaction(() => {
      const content = mapBlobs(published, (blob, kind) => blobs.import(blob, kind));
      if (lease) blobs.pin(lease.id, blobsOf(content));
      return content;
    });
  }

  /** Forgets a pause that another server has taken. */
  forgetPause(pause: SnapshotRecord): void {
    const { database, snapshots, sandboxes } = this.#store;
    database.transaction(() => {
      for (const { id } of snapshots.pausesOf(pause.sandboxId ?? "")) snapshots.forget(id);
      sandboxes.delete(pause.sandboxId ?? "");
    });
  }

  /** Tells collectors that a template is in use, at most once a minute. */
  markUsed({ id, kind }: SnapshotRecord): void {
    if (kind !== "template" || this.#marked.has(id)) return;
    this.#marked.set(id, true);
    this.#background.run("record the use of a template", () =>
      this.#store.repository.objects.put(keys.used(id), new Uint8Array()),
    );
  }

  /** Joins a refresh that is under way. */
  refresh(): Promise<void> {
    this.#refreshing ??= this.#refresh().finally(() => {
      this.#refreshing = undefined;
    });
    return this.#refreshing;
  }

  /** Sees all that the repository had before this call. */
  async refreshAnew(): Promise<void> {
    await this.#refreshing?.catch(() => {});
    await this.refresh();
  }

  /** A build's ID serves as a tag, for as long as the build has another. */
  #ofBuild(template: string, buildId: string): SnapshotRecord | undefined {
    if (!UUID.test(buildId)) return undefined;
    const { snapshots, database } = this.#store;
    // A build that found nothing changed stands for the one that it found.
    const found =
      snapshots.get(new BuildRecords(database).get(buildId)?.snapshotId ?? "") ?? snapshots.ofBuild(buildId);
    return found && snapshots.namesOf(found.id).some((name) => splitName(name).template === template)
      ? found
      : undefined;
  }

  async #refresh(): Promise<void> {
    const { repository, snapshots, removals } = this.#store;
    // Read first: what is published during the listing may be missing from it.
    const documents = snapshots.publishedKeys();
    const bindings = new Map(snapshots.publishedBindings().map((binding) => [keys.binding(binding), binding]));
    // In a cluster a paused sandbox has one owner, and etcd says which.
    const listed = ["snapshots/", "names/", ...(this.#store.ownership.enabled ? [] : ["paused/"])];
    const folders = await Promise.all(listed.map((name) => repository.objects.list(name)));
    await repository.checkIdentity();
    const present = new Set(folders.flat().map(({ key }) => key));

    for (const [key, binding] of bindings) if (!present.has(key)) snapshots.forgetBinding(binding);
    for (const [key, id] of documents) {
      if (present.has(key) || !listed.some((name) => key.startsWith(name))) continue;
      await removals.turns.run(id, () => {
        const snapshot = snapshots.get(id);
        if (snapshot?.durability !== "published") return;
        if (snapshot.kind === "pause") this.forgetPause(snapshot);
        else snapshots.forget(id);
      });
    }
    const limit = pLimit(CONCURRENT_READS);
    const fresh = [...present].filter((key) => !documents.has(key) && !bindings.has(key));
    await allOrFirstFailure(fresh.map((key) => limit(() => this.#import(key))));
  }

  async #import(key: string): Promise<void> {
    this.#background.signal.throwIfAborted();
    try {
      if (key.startsWith("names/")) await this.#importBinding(key);
      else await (key.startsWith("paused/") ? this.#importPause(key) : this.#importSnapshot(key));
    } catch (error) {
      // Whoever asks for that one is told why. It must not hide the others.
      const unreadable = error instanceof RuntimeError && ["UNKNOWN_FORMAT", "SNAPSHOT_DAMAGED"].includes(error.code);
      if (!unreadable) throw error;
    }
  }

  #importSnapshot(key: string): Promise<void> {
    const { database, repository, snapshots, removals } = this.#store;
    const id = lastPart(key);
    return removals.turns.run(key, async () => {
      if (snapshots.get(id) || removals.has(key)) return;
      const document = await repository.read(key, snapshotDocumentSchema);
      if (!document) return;
      database.transaction(() => {
        const content = this.importContent(document.content);
        snapshots.insert({ ...document, id, durability: "published", offered: false, content });
      });
    });
  }

  async #importBinding(key: string): Promise<void> {
    const binding = parseBindingKey(key);
    if (!binding) return;
    await this.#importSnapshot(keys.snapshot(binding.snapshotId));
    if (!this.#store.removals.has(key)) this.#store.snapshots.markPublished(binding);
  }

  #importPause(key: string): Promise<void> {
    const { database, repository, sandboxes, removals } = this.#store;
    const [, sandboxId, id] = key.split("/");
    const isKnown = (): boolean => sandboxes.get(sandboxId) !== undefined || removals.has(key);
    return removals.turns.run(key, async () => {
      const document = isKnown() ? undefined : await repository.read(key, pausedDocumentSchema);
      if (!document || isKnown()) return;
      database.transaction(() => this.insertPaused(sandboxId, id, document));
    });
  }
}

export function snapshotNotFound(reference: string): RuntimeError {
  return new RuntimeError(
    "SNAPSHOT_NOT_FOUND",
    `The template or snapshot ${JSON.stringify(reference.slice(0, 200))} was not found. See 'varve template ls' and 'varve snapshot ls', or make one with 'varve pull'.`,
  );
}
