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
  readonly state?: "running" | "paused";
  /** Every pair must match. */
  readonly metadata?: Readonly<Record<string, string>>;
  /** An ID or a name. */
  readonly template?: string;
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
    const { state, template, startedAfter, after, order = "desc", limit = -1 } = query;
    const labels = Object.entries(query.metadata ?? {});
    // Few of the records are running, so only that state is worth its index.
    const clauses = [state === "running" ? "state = 'running'" : state ? "+state = 'paused'" : "+state != 'lost'"];
    const values: (string | number)[] = [];
    const where = (clause: string, ...given: (string | number)[]): void => {
      clauses.push(clause);
      values.push(...given);
    };
    for (const label of labels) where("id in (select sandbox_id from labels where key = ? and value = ?)", ...label);
    if (template) where("? in (body ->> '$.settings.templateId', body ->> '$.settings.templateName')", template);
    if (startedAfter !== undefined) where("started_at > ?", startedAfter);
    if (after) where(`(started_at, id) ${order === "asc" ? ">" : "<"} (?, ?)`, after.startedAt, after.id);
    const sorted = order === "asc" ? "started_at, id" : "started_at desc, id desc";
    const sql = `select * from sandboxes where ${clauses.join(" and ")} order by ${sorted} limit ?`;
    return this.#database.all<Row>(sql, ...values, limit).map(fromRow);
  }

  endedBy(state: "running" | "lost", time: number): string[] {
    const sql = "select id from sandboxes where state = ? and ends_at <= ?";
    return this.#database.all<{ id: string }>(sql, state, time).map((row) => row.id);
  }

  insert({ id, startedAt, endsAt, settings, standing }: SandboxRecord): void {
    this.#database.transaction(() => {
      const body = JSON.stringify({ settings, standing });
      this.#database.run("insert into sandboxes values (?, ?, ?, ?, ?)", id, standing.state, startedAt, endsAt, body);
      for (const label of Object.entries(settings.metadata)) {
        this.#database.run("insert into labels values (?, ?, ?)", ...label, id);
      }
    });
  }

  update({ id, endsAt, settings, standing }: SandboxRecord): void {
    const sql = "update sandboxes set state = ?, ends_at = ?, body = ? where id = ?";
    this.#database.run(sql, standing.state, endsAt, JSON.stringify({ settings, standing }), id);
  }

  delete(id: string): void {
    this.#database.run("delete from sandboxes where id = ?", id);
  }
}
