import type { Database } from "../store/database.ts";
import type { Shape } from "./image-content.ts";
import type { BuildLogEntry } from "./log.ts";

const KEPT_MS = 7 * 24 * 3600_000;
const KEPT_BUILDS = 50_000;
const KEPT_LOGS = 1000;
const BEYOND = "coalesce((select created_at from builds order by created_at desc limit 1 offset ?), 0)";
const EXPIRED = `status != 'building' and created_at <= max(?, ${BEYOND})`;

export interface BuildInfo extends Shape {
  /** A UUID. */
  readonly id: string;
  readonly team: string;
  /** The template's stored name, without a tag. */
  readonly template: string;
  readonly tags: readonly string[];
  /** It waits until it is given its steps. */
  readonly status: "waiting" | "building" | "ready" | "error";
  /** In a cluster: the server that registered it, and then the one that runs it. */
  readonly node?: string;
  readonly createdAt: number;
  readonly finishedAt?: number;
  /** What it made, or found to be current. A build that lost all its tags to later ones has none. */
  readonly snapshotId?: string;
  readonly failure?: { readonly message: string; readonly step?: string };
}

/** Recent builds: this server's, and those of its cluster. */
export class BuildRecords {
  readonly #database: Database;

  constructor(database: Database) {
    this.#database = database;
  }

  get(id: string): BuildInfo | undefined {
    return this.#select("where id = ?", id)[0];
  }

  /** Newest first. */
  of(template: string, limit: number): BuildInfo[] {
    return this.#select("where template = ? order by created_at desc, rowid desc limit ?", template, limit);
  }

  /** Whether a build that was asked for after this one gave the tag to that snapshot, or made it with that tag. */
  hasLater(id: string, tag: string, snapshotId: string, madeBy = ""): boolean {
    const sql = `select 1 from builds as own join builds as later on later.template = own.template
      and (later.created_at, later.rowid) > (own.created_at, own.rowid)
      where own.id = ? and (later.body ->> 'snapshotId' = ? or later.id = ?)
      and ? in (select value from json_each(later.body, '$.tags'))`;
    return this.#database.get(sql, id, snapshotId, madeBy, tag) !== undefined;
  }

  templates(): string[] {
    return this.#database.all<BuildInfo>("select distinct template from builds").map((row) => row.template);
  }

  building(): BuildInfo[] {
    return this.#select("where status = 'building'");
  }

  log(id: string): BuildLogEntry[] {
    return JSON.parse(this.#database.get<{ log: string }>("select log from builds where id = ?", id)?.log ?? "[]");
  }

  /** Does nothing if the record was deleted. */
  update(build: BuildInfo, log: readonly BuildLogEntry[] = []): void {
    const sql = "update builds set status = ?, body = ?, log = ? where id = ?";
    this.#database.run(sql, build.status, JSON.stringify(build), JSON.stringify(log), build.id);
  }

  /** Adds or replaces a record, and leaves its log. */
  put(build: BuildInfo): void {
    const { id, template, status, createdAt } = build;
    const sql = `insert into builds (id, template, status, created_at, body) values (?, ?, ?, ?, ?)
      on conflict (id) do update set status = excluded.status, body = excluded.body`;
    this.#database.run(sql, id, template, status, createdAt, JSON.stringify(build));
  }

  /** The IDs of a cluster's builds. */
  shared(): string[] {
    return this.#database.all<BuildInfo>("select id from builds where body ->> 'node' is not null").map(({ id }) => id);
  }

  delete(id: string): void {
    this.#database.run("delete from builds where id = ?", id);
  }

  deleteAll(template: string): void {
    this.#database.run("delete from builds where template = ?", template);
  }

  /** The IDs of those that `prune` would delete. */
  expired(): string[] {
    const sql = `select id from builds where ${EXPIRED}`;
    return this.#database.all<BuildInfo>(sql, Date.now() - KEPT_MS, KEPT_BUILDS).map(({ id }) => id);
  }

  prune(): void {
    const sql = `delete from builds where ${EXPIRED}`;
    this.#database.run(sql, Date.now() - KEPT_MS, KEPT_BUILDS);
    this.#database.run(`update builds set log = null where log is not null and created_at <= ${BEYOND}`, KEPT_LOGS);
  }

  #select(clause: string, ...values: (string | number)[]): BuildInfo[] {
    const rows = this.#database.all<{ body: string }>(`select body from builds ${clause}`, ...values);
    return rows.map((row) => JSON.parse(row.body));
  }
}
