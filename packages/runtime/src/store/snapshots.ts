import { blobsOf, type Content } from "../content.ts";
import type { Durability } from "../model.ts";
import { type Binding, keys } from "../repository/documents.ts";
import type { Details } from "../snapshots/details.ts";
import type { Blobs } from "./blobs.ts";
import type { Database } from "./database.ts";
import type { Removals } from "./removals.ts";

export type SnapshotKind = "template" | "snapshot" | "pause";

export interface SnapshotRecord {
  readonly id: string;
  readonly kind: SnapshotKind;
  readonly sandboxId?: string;
  readonly createdAt: number;
  readonly durability: Durability;
  /** Whether other servers can take this pause, so that resuming it needs a claim. */
  readonly offered: boolean;
  readonly recipe?: string;
  /** A built-in template has none, and nor has a pause, whose sandbox says. */
  readonly team?: string;
  readonly details?: Details;
  readonly content: Content;
}

export interface SnapshotQuery {
  readonly kind: SnapshotKind;
  readonly sandboxId?: string;
  /** Gives that team's, and the built-in templates. */
  readonly team?: string;
  readonly before?: { readonly createdAt: number; readonly id: string };
  readonly limit: number;
}

export type BindingRecord = Binding & { readonly published: number };

interface Row {
  id: string;
  kind: SnapshotKind;
  sandbox_id: string | null;
  created_at: number;
  durability: Durability;
  offered: number;
  recipe: string | null;
  content: string;
  team: string | null;
  details: string | null;
}

const fromRow = (row: Row): SnapshotRecord => ({
  id: row.id,
  kind: row.kind,
  sandboxId: row.sandbox_id ?? undefined,
  createdAt: row.created_at,
  durability: row.durability,
  offered: row.offered === 1,
  recipe: row.recipe ?? undefined,
  team: row.team ?? undefined,
  details: row.details === null ? undefined : JSON.parse(row.details),
  content: JSON.parse(row.content),
});

const NAMING = "naming:";
const BINDING = "select name, bound_at as boundAt, snapshot_id as snapshotId, published from bindings";

/** Where a snapshot's document is, once it is published. */
export function documentKey({ id, kind, sandboxId }: Pick<SnapshotRecord, "id" | "kind" | "sandboxId">): string {
  return kind === "pause" ? keys.paused(sandboxId ?? "", id) : keys.snapshot(id);
}

/** The snapshots that this server made or has seen in the repository, and their names. */
export class Snapshots {
  readonly #database: Database;
  readonly #blobs: Blobs;
  readonly #removals: Removals;

  constructor(database: Database, blobs: Blobs, removals: Removals) {
    this.#database = database;
    this.#blobs = blobs;
    this.#removals = removals;
  }

  get(id: string): SnapshotRecord | undefined {
    return this.#select("where id = ?", id)[0];
  }

  /** Newest first. */
  page({ kind, sandboxId, team, before, limit }: SnapshotQuery): SnapshotRecord[] {
    return this.#select(
      `where kind = ? and (created_at, id) < (?, ?) ${sandboxId === undefined ? "" : "and sandbox_id = ?"}
       ${team === undefined ? "" : "and (team = ? or (team is null and kind = 'template'))"}
       order by created_at desc, id desc limit ?`,
      ...[kind, before?.createdAt ?? Number.MAX_SAFE_INTEGER, before?.id ?? ""],
      ...[sandboxId, team, limit].filter((value) => value !== undefined),
    );
  }

  /** Newest first. */
  pausesOf(sandboxId: string): SnapshotRecord[] {
    return this.#select("where sandbox_id = ? and +kind = 'pause' order by rowid desc", sandboxId);
  }

  /** A team's published templates, newest first. */
  withRecipe(team: string, recipe: string): SnapshotRecord[] {
    const clause =
      "where kind = 'template' and recipe = ? and team = ? and durability = 'published' order by created_at desc";
    return this.#select(clause, recipe, team);
  }

  ofBuild(buildId: string): SnapshotRecord | undefined {
    return this.#select("where kind = 'template' and details ->> 'buildId' = ?", buildId)[0];
  }

  unpublished(): SnapshotRecord[] {
    return this.#select(
      "where durability != 'published' or id in (select snapshot_id from bindings where not published) order by rowid",
    );
  }

  unpublishedWith(blob: string): SnapshotRecord[] {
    return this.#select("where id in (select owner from refs where blob = ?) and durability != 'published'", blob);
  }

  /** The IDs of the published snapshots and pauses, by their documents' keys. */
  publishedKeys(): Map<string, string> {
    const sql = "select id, kind, sandbox_id as sandboxId from snapshots where durability = 'published'";
    return new Map(this.#database.all<SnapshotRecord>(sql).map((snapshot) => [documentKey(snapshot), snapshot.id]));
  }

  insert(snapshot: SnapshotRecord): void {
    const { id, kind, sandboxId = null, createdAt, durability, offered, recipe = null, content } = snapshot;
    this.#database.transaction(() => {
      this.#database.run(
        `insert into snapshots (id, kind, sandbox_id, created_at, durability, offered, recipe, content, team, details)
         values (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)`,
        ...[id, kind, sandboxId, createdAt, durability, Number(offered), recipe, JSON.stringify(content)],
        ...[snapshot.team ?? null, snapshot.details ? JSON.stringify(snapshot.details) : null],
      );
      this.#blobs.refer(id, blobsOf(content));
    });
  }

  /** Marks it as this server's to name or remove. One that is nameless without the mark may be another's work in progress. */
  insertToBeNamed(template: SnapshotRecord): void {
    this.#database.transaction(() => {
      this.insert(template);
      this.#database.setMeta(NAMING + template.id, "");
    });
  }

  /** The IDs that have that mark. */
  toBeNamed(): string[] {
    return this.#database.metaSuffixes(NAMING);
  }

  /** Takes the mark off, and removes a template that has no name. */
  endNaming(id: string): void {
    this.#database.transaction(() => {
      this.removeIfNameless(id);
      this.#database.deleteMeta(NAMING + id);
    });
  }

  setDurability(id: string, durability: Durability): void {
    this.#database.run("update snapshots set durability = ? where id = ?", durability, id);
  }

  setOffered(id: string, offered: boolean): void {
    this.#database.run("update snapshots set offered = ? where id = ?", Number(offered), id);
  }

  setContent(id: string, content: Content): void {
    this.#database.transaction(() => {
      this.#database.run("update snapshots set content = ? where id = ?", JSON.stringify(content), id);
      this.#blobs.refer(id, blobsOf(content));
    });
  }

  /** Takes a pause back from the repository, where it may or may not have arrived. It stays here. */
  withdraw(pause: SnapshotRecord): void {
    if (pause.durability === "captured") return;
    this.#database.transaction(() => {
      this.#removals.add(documentKey(pause));
      this.#removals.add(keys.claim(pause.id));
      this.#database.run("update snapshots set offered = 0, durability = 'synced' where id = ?", pause.id);
    });
  }

  /** Deletes a snapshot everywhere. */
  remove(snapshot: SnapshotRecord): void {
    this.#database.transaction(() => {
      if (snapshot.kind === "pause") this.withdraw(snapshot);
      else this.#removals.add(documentKey(snapshot));
      for (const binding of this.bindingsTo(snapshot.id)) this.unbind(binding);
      this.forget(snapshot.id);
    });
  }

  /** Only a template, which was only ever its name. A snapshot is still known by its ID. */
  removeIfNameless(id: string): void {
    const template = this.get(id);
    if (template?.kind === "template" && this.bindingsTo(id).length === 0) this.remove(template);
  }

  /** Deletes only this server's record. */
  forget(id: string): void {
    this.#database.transaction(() => {
      this.#database.run("delete from snapshots where id = ?", id);
      this.#blobs.release(id);
    });
  }

  /** Latest first, and that one holds. The others stay until it is published. */
  bindingsOf(name: string): BindingRecord[] {
    return this.#database.all(`${BINDING} where name = ? order by bound_at desc, snapshot_id desc`, name);
  }

  bindingsTo(snapshotId: string): BindingRecord[] {
    return this.#database.all(`${BINDING} where snapshot_id = ? order by name`, snapshotId);
  }

  publishedBindings(): BindingRecord[] {
    return this.#database.all(`${BINDING} where published`);
  }

  allNames(): string[] {
    return this.#database.all<Binding>("select distinct name from bindings").map(({ name }) => name);
  }

  /** A name, with each tag that it has. */
  namesUnder(template: string): string[] {
    const sql =
      "select distinct name from bindings where name = ?1 or (name > ?1 || ':' and name < ?1 || ';') order by name";
    return this.#database.all<Binding>(sql, template).map(({ name }) => name);
  }

  namesOf(snapshotId: string): string[] {
    const names = new Set(this.bindingsTo(snapshotId).map((binding) => binding.name));
    return [...names].filter((name) => this.bindingsOf(name)[0].snapshotId === snapshotId);
  }

  bind(name: string, snapshotId: string): void {
    const boundAt = Math.max(Date.now(), (this.bindingsOf(name)[0]?.boundAt ?? 0) + 1);
    this.#database.run("insert into bindings values (?, ?, ?, 0)", name, boundAt, snapshotId);
  }

  markPublished({ name, boundAt, snapshotId }: Binding): void {
    const sql = "insert or replace into bindings select ?, ?, id, 1 from snapshots where id = ?";
    this.#database.run(sql, name, boundAt, snapshotId);
  }

  unbind(binding: Binding): void {
    this.#database.transaction(() => {
      this.#removals.add(keys.binding(binding));
      this.forgetBinding(binding);
    });
  }

  forgetBinding({ name, boundAt, snapshotId }: Binding): void {
    const sql = "delete from bindings where name = ? and bound_at = ? and snapshot_id = ?";
    this.#database.run(sql, name, boundAt, snapshotId);
  }

  #select(clause: string, ...values: (string | number)[]): SnapshotRecord[] {
    return this.#database.all<Row>(`select * from snapshots ${clause}`, ...values).map(fromRow);
  }
}
