import { hash } from "node:crypto";
import type { SQLInputValue } from "node:sqlite";
import type { Settings } from "../model.ts";
import type { Database } from "./database.ts";

/** Only these states are ever stored. A crash during a transition therefore leaves the one before or the one after. */
export type Standing =
  | { readonly state: "running"; readonly machineId: string }
  | { readonly state: "paused"; readonly snapshotId: string }
  | { readonly state: "lost"; readonly reason: string };

export interface SandboxRecord {
  readonly id: string;
  readonly startedAt: number;
  /** A running sandbox's deadline, or when it was paused or lost. */
  readonly endsAt: number;
  readonly settings: Settings;
  readonly standing: Standing;
}

export interface SandboxQuery {
  readonly team?: string;
  readonly state?: "running" | "paused";
  /** Every pair must match. */
  readonly metadata?: Readonly<Record<string, string>>;
  /** An ID or a name. */
  readonly template?: string;
  readonly idPrefix?: string;
  readonly requestKey?: string;
  /** At or after. */
  readonly startedAfter?: number;
  readonly order?: "asc" | "desc";
  /** The last sandbox of the page before. */
  readonly after?: { readonly startedAt: number; readonly id: string };
  readonly limit?: number;
}

interface Row {
  id: string;
  started_at: number;
  ends_at: number;
  body: string;
}

const fromRow = (row: Row): SandboxRecord => ({
  id: row.id,
  startedAt: row.started_at,
  endsAt: row.ends_at,
  ...JSON.parse(row.body),
});

/** Beyond this many, one list of sandboxes is taken to be as long as another. */
const COUNTED_MAX = 500;

/** Something that lists filter by, at a fixed size. `terms` lists the sandboxes of each by their start. */
const term = (...parts: string[]): Uint8Array => hash("sha256", JSON.stringify(parts), "buffer").subarray(0, 16);

function termsOf(metadata: object | undefined, fields: [name: string, value: string | undefined][]): Uint8Array[] {
  return [
    ...Object.entries(metadata ?? {}).map((pair) => term("metadata", ...pair)),
    ...fields.flatMap(([name, value]) => (value ? [term(name, value)] : [])),
  ];
}

export class SandboxRecords {
  readonly #database: Database;

  constructor(database: Database) {
    this.#database = database;
  }

  get(id: string): SandboxRecord | undefined {
    const row = this.#database.get<Row>("select * from sandboxes where id = ?", id);
    return row && fromRow(row);
  }

  /** Never gives a lost sandbox. */
  list(query: SandboxQuery): SandboxRecord[] {
    const { source, values, key } = this.#plan(query);
    const sorted = key.map((column) => `${column} ${query.order === "asc" ? "asc" : "desc"}`).join(", ");
    const sql = `select s.* from ${source} order by ${sorted} limit ?`;
    return this.#database.all<Row>(sql, ...values, query.limit ?? -1).map(fromRow);
  }

  count(query: Omit<SandboxQuery, "limit">): number {
    const { source, values } = this.#plan(query);
    return this.#database.get<{ count: number }>(`select count(*) as count from ${source}`, ...values)?.count ?? 0;
  }

  idsIn(state: Standing["state"]): string[] {
    return this.#database.all<{ id: string }>("select id from sandboxes where state = ?", state).map((row) => row.id);
  }

  endedBy(state: "running" | "lost", time: number): string[] {
    const sql = "select id from sandboxes where state = ? and ends_at <= ?";
    return this.#database.all<{ id: string }>(sql, state, time).map((row) => row.id);
  }

  /** Those that have been paused for longer than their retention. */
  expiredBy(time: number, limit: number): string[] {
    const sql = `select id from sandboxes indexed by sandboxes_by_expiry
      where state = 'paused' and ends_at + (body ->> '$.settings.retentionMs') <= ? limit ?`;
    return this.#database.all<{ id: string }>(sql, time, limit).map((row) => row.id);
  }

  insert({ id, startedAt, endsAt, settings, standing }: SandboxRecord): void {
    this.#database.transaction(() => {
      const body = JSON.stringify({ settings, standing });
      this.#database.run("insert into sandboxes values (?, ?, ?, ?, ?)", id, standing.state, startedAt, endsAt, body);
      const terms = termsOf(settings.metadata, [
        ["request", settings.request?.key],
        ["template", settings.templateId],
        ["template", settings.templateName],
        ["team", settings.team],
      ]);
      for (const term of terms) this.#database.run("insert or ignore into terms values (?, ?, ?)", term, startedAt, id);
    });
  }

  update({ id, endsAt, settings, standing }: SandboxRecord): void {
    const sql = "update sandboxes set state = ?, ends_at = ?, body = ? where id = ?";
    this.#database.run(sql, standing.state, endsAt, JSON.stringify({ settings, standing }), id);
  }

  delete(id: string): void {
    this.#database.run("delete from sandboxes where id = ?", id);
  }

  /** Walks the shortest list that holds every match, so that a page costs the same among any number of records. */
  #plan(query: SandboxQuery): { source: string; values: SQLInputValue[]; key: [string, string] } {
    const { state, idPrefix, startedAfter, after } = query;
    const terms = termsOf(query.metadata, [
      ["request", query.requestKey],
      ["template", query.template],
      ["team", query.team],
    ]);
    // Few sandboxes are running, and few share a prefix.
    const index = idPrefix ? "sqlite_autoindex_sandboxes_1" : state === "running" ? "sandboxes_by_deadline" : undefined;
    const walked = index ? undefined : this.#rarest(terms);
    const key: [string, string] = walked ? ["t.started_at", "t.sandbox_id"] : ["s.started_at", "s.id"];

    const clauses: string[] = [];
    const values: SQLInputValue[] = [];
    const where = (clause: string, ...given: SQLInputValue[]): void => {
      clauses.push(clause);
      values.push(...given);
    };
    if (walked) where("t.term = ? and s.id = t.sandbox_id", walked);
    if (state) where("s.state = ?", state);
    else where("s.state != 'lost'");
    for (const other of terms.filter((term) => term !== walked)) {
      where(`exists (select 1 from terms where (term, started_at, sandbox_id) = (?, ${key}))`, other);
    }
    if (idPrefix) where("s.id >= ? and s.id < ?", idPrefix, `${idPrefix}~`);
    if (startedAfter !== undefined) where(`${key[0]} >= ?`, startedAfter);
    if (after) where(`(${key}) ${query.order === "asc" ? ">" : "<"} (?, ?)`, after.startedAt, after.id);
    const tables = walked ? "terms t cross join sandboxes s" : `sandboxes s indexed by ${index ?? "sandboxes_by_age"}`;
    return { source: `${tables} where ${clauses.join(" and ")}`, values, key };
  }

  #rarest(terms: Uint8Array[]): Uint8Array | undefined {
    if (terms.length < 2) return terms[0];
    const sql = `select count(*) as count from (select 1 from terms where term = ? limit ${COUNTED_MAX})`;
    const counts = terms.map((term) => this.#database.get<{ count: number }>(sql, term)?.count ?? 0);
    return terms[counts.indexOf(Math.min(...counts))];
  }
}
