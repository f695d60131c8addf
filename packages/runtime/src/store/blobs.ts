import { statSync } from "node:fs";
import { join } from "node:path";
import { syncPath } from "@varve/native/portable";
import { type LayerLocation, resolveAccess } from "@varve/oci-lazy";
import { KeyedQueue } from "../async/keyed-queue.ts";
import type { BlobKind } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import { newId } from "../ids.ts";
import { keys, type PublishedBlob } from "../repository/documents.ts";
import type { ObjectStore } from "../repository/objects.ts";
import type { Database } from "./database.ts";

/**
 * An immutable file: a layer, a VM's state or a trace. It has its ID from the moment of capture, and gets a digest only
 * when it is published.
 */
export interface Blob {
  readonly id: string;
  readonly kind: BlobKind;
  readonly localBytes: number | null;
  readonly synced: number;
  readonly digest: string | null;
  readonly size: number | null;
  readonly origin: string | null;
  readonly chunks: string | null;
  /** Whether the repository, or its registry, has it. */
  readonly stored: number;
  /** Whether this server keeps collectors away from it. */
  readonly held: number;
}

/** Keeps blobs, and keeps them where they are, until it is disposed of or the server restarts. */
export interface Lease extends Disposable {
  readonly id: string;
}

/** This server's blobs, and what refers to each. */
export class Blobs {
  /** A blob is published, fetched or unlinked in its own turn. */
  readonly turns = new KeyedQueue();
  readonly #database: Database;
  readonly #objects: ObjectStore;
  readonly #endedLeases = new Set<string>();
  readonly directory: string;

  constructor(database: Database, objects: ObjectStore, directory: string) {
    this.#database = database;
    this.#objects = objects;
    this.directory = directory;
  }

  get(id: string): Blob {
    const blob = this.#database.get<Blob>("select *, local_bytes as localBytes from blobs where id = ?", id);
    if (!blob) throw new RuntimeError("SNAPSHOT_DAMAGED", `The records have lost the layer ${id}.`);
    return blob;
  }

  /** Where the local file is, or would be. */
  path(id: string): string {
    return join(this.directory, id);
  }

  bytes(id: string): number {
    const { localBytes, size } = this.get(id);
    return localBytes ?? size ?? 0;
  }

  /** Prefers the local file, which is uncompressed. The answer stays the same while the blob is pinned. */
  locate(id: string): LayerLocation {
    if (this.get(id).localBytes !== null) return { type: "file", path: this.path(id) };
    return this.locatePublished(this.published(id));
  }

  locatePublished({ digest, size, origin, chunks }: PublishedBlob): LayerLocation {
    if (!origin) {
      const location = this.#objects.locate(keys.blob(digest), { digest, size });
      return location.type === "file" ? location : { ...location, chunks };
    }
    const { registry, repository, plainHttp } = origin;
    return {
      type: "registry",
      registry,
      repository,
      digest,
      size,
      chunks,
      access: resolveAccess(registry, { plainHttp }),
    };
  }

  published(id: string): PublishedBlob {
    const { digest, size, origin, chunks } = this.get(id);
    if (digest === null || size === null) throw new Error(`The blob ${id} is not published.`);
    return { digest, size, ...(chunks && { chunks }), ...(origin && { origin: JSON.parse(origin) }) };
  }

  /** The layer as the records have it, if they have it in that registry. */
  inRegistry(registry: string, { digest, size, chunks = "" }: PublishedBlob): PublishedBlob | undefined {
    const sql = "select id from blobs where digest = ? and size = ? and chunks = ? and origin ->> 'registry' = ?";
    const row = this.#database.get<{ id: string }>(sql, digest, size, chunks, registry);
    return row && this.published(row.id);
  }

  /** The published layers that are in use, and then those that were used last. */
  recentLayers(limit: number): string[] {
    const sql = "select id from blobs where stored and kind != 'file' order by pins > 0 desc, used_at desc limit ?";
    return this.#database.all<{ id: string }>(sql, limit).map(({ id }) => id);
  }

  /** Records a blob, pinned by `owner`, that is about to be written to its `path`, or else only uploaded. */
  create(kind: BlobKind, owner: string, { local = true } = {}): string {
    const id = newId();
    this.#database.transaction(() => {
      const sql = "insert into blobs (id, kind, local_bytes, used_at) values (?, ?, ?, ?)";
      this.#database.run(sql, id, kind, local ? 0 : null, Date.now());
      this.pin(owner, [id]);
    });
    return id;
  }

  written(id: string): void {
    this.#database.run("update blobs set local_bytes = ? where id = ?", statSync(this.path(id)).size, id);
  }

  /** Gives the ID of a blob that is stored already. Refer to it in the same transaction. */
  import({ digest, size, origin, chunks }: PublishedBlob, kind: BlobKind): string {
    const originText = origin ? JSON.stringify(origin) : null;
    const sql = "select id from blobs where digest = ? and stored and origin is ? and chunks is ? order by held desc";
    const known = this.#database.get<{ id: string }>(sql, digest, originText, chunks ?? null);
    if (known) return known.id;
    const id = newId();
    this.#database.run(
      "insert into blobs (id, kind, digest, size, origin, chunks, stored, held, used_at) values (?, ?, ?, ?, ?, ?, 1, ?, ?)",
      ...[id, kind, digest, size, originText, chunks ?? null, Number(origin !== undefined), Date.now()],
    );
    return id;
  }

  pin(owner: string, ids: Iterable<string>): void {
    this.#add(owner, ids, true);
  }

  /** Makes `ids` all that `owner` refers to. */
  refer(owner: string, ids: Iterable<string>, { pins = false } = {}): void {
    const wanted = new Set(ids);
    this.#database.transaction(() => {
      const had = new Set(this.referredBy(owner));
      for (const id of had.difference(wanted))
        this.#database.run("delete from refs where owner = ? and blob = ?", owner, id);
      this.#add(owner, wanted.difference(had), pins);
    });
  }

  referredBy(owner: string): string[] {
    return this.#database.all<{ blob: string }>("select blob from refs where owner = ?", owner).map((row) => row.blob);
  }

  /** The digests of what any owner but these refers to. */
  digestsInUse(except: readonly string[]): string[] {
    const sql = `select distinct digest from blobs join refs on blob = id
      where digest is not null and owner not in (select value from json_each(?))`;
    return this.#database.all<{ digest: string }>(sql, JSON.stringify(except)).map((row) => row.digest);
  }

  release(owner: string): void {
    this.#database.run("delete from refs where owner = ?", owner);
  }

  /** Drops the pins of every lease and machine but these. */
  releasePinsExcept(owners: readonly string[]): void {
    const sql = "delete from refs where pins and owner not in (select value from json_each(?))";
    this.#database.run(sql, JSON.stringify(owners));
  }

  lease(ids: Iterable<string> = []): Lease {
    const id = newId();
    this.pin(id, ids);
    const end = (): void => {
      this.#endedLeases.add(id);
      this.releaseEndedLeases();
    };
    return { id, [Symbol.dispose]: end };
  }

  /** On a full disk this may have to wait, and must not fail the work that a lease was for. */
  releaseEndedLeases(): void {
    try {
      for (const id of this.#endedLeases) {
        this.release(id);
        this.#endedLeases.delete(id);
      }
    } catch {}
  }

  /** Makes the files of these leased blobs durable, unless the repository has them. */
  async sync(ids: readonly string[]): Promise<void> {
    const unsynced = ids.map((id) => this.get(id)).filter((blob) => !blob.synced && !blob.stored);
    if (unsynced.length === 0) return;
    for (const { id } of unsynced) await syncPath(this.path(id));
    await syncPath(this.directory);
    this.#database.transaction(() => {
      for (const { id } of unsynced) this.#database.run("update blobs set synced = 1 where id = ?", id);
    });
  }

  /** After a power loss, a copy of a stored blob may hold anything. */
  forgetUnsyncedCopies(): void {
    this.#database.run("update blobs set local_bytes = null where stored and not synced");
  }

  #add(owner: string, ids: Iterable<string>, pins: boolean): void {
    const list = [...ids];
    this.#database.transaction(() => {
      for (const id of list) this.#database.run("insert or ignore into refs values (?, ?, ?)", owner, id, Number(pins));
    });
  }
}
