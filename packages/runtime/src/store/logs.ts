import { closeSync, openSync, rmSync } from "node:fs";
import { DatabaseSync } from "node:sqlite";
import { messageOf } from "@varve/native/portable";
import type { Logger } from "pino";
import { z } from "zod";

const FORMAT = 1;
export const MESSAGE_CHARACTERS_MAX = 500;
/** For each sandbox. They are counted apart, so that a flood on its console cannot push its history out. */
const ENTRIES_MAX = { events: 200, output: 800 };
/** Of all sandboxes together. The log that was written longest ago goes first. */
const BYTES_MAX = 256 * 2 ** 20;
/** Of each of the two kinds, in what goes with a pause to another server. */
const TAIL_ENTRIES = 20;
const WRITE_DELAY_MS = 50;
/** While the disk takes nothing, this many entries wait in memory. */
const UNWRITTEN_MAX = 20_000;
const RETRY_MS = 5000;
const SQLITE_DAMAGED = [11, 26];

const SCHEMA = `
  pragma locking_mode = exclusive; pragma journal_mode = wal; pragma synchronous = normal;
  pragma temp_store = memory; pragma journal_size_limit = ${4 * 2 ** 20};
  create table if not exists entries (
    sandbox text, output integer, at integer, entry text not null, primary key (sandbox, output, at)
  ) without rowid;
  create table if not exists logs (sandbox text primary key, at integer not null) without rowid;
  create index if not exists logs_by_time on logs (at);`;

export const logEntrySchema = z.object({
  at: z.int(),
  level: z.enum(["debug", "info", "warn", "error"]),
  message: z.string(),
  /** With a `source` it is output from the guest. Without, it is an event in the sandbox's life. */
  fields: z.record(z.string(), z.string()),
});

export type LogEntry = Readonly<z.infer<typeof logEntrySchema>>;

export const isOutput = ({ fields }: Pick<LogEntry, "fields">): boolean => fields.source !== undefined;

/** Readers page by time, so no two entries of a log share one. */
function stampedAfter(latest: number, entries: readonly LogEntry[]): LogEntry[] {
  let at = latest;
  return entries.map((entry) => {
    at = Math.max(entry.at, at + 1);
    return { ...entry, at };
  });
}

function connect(path: string): DatabaseSync {
  using undo = new DisposableStack();
  if (path !== ":memory:") closeSync(openSync(path, "a", 0o600));
  const sqlite = undo.use(new DatabaseSync(path));
  sqlite.exec("pragma locking_mode = exclusive");
  const format = Number(sqlite.prepare("pragma user_version").get()?.user_version);
  if (format > FORMAT) throw new Error(`it has format ${format}, from a later release`);
  sqlite.exec(SCHEMA);
  if (format < FORMAT) sqlite.exec(`pragma user_version = ${FORMAT}`);
  undo.move();
  return sqlite;
}

const isDamage = (error: unknown): boolean =>
  error instanceof Error && "errcode" in error && SQLITE_DAMAGED.includes(Number(error.errcode) & 0xff);

/**
 * Each sandbox's latest log entries. They have a file of their own, so that a talkative guest never slows a sync of the
 * records. No trouble with that file fails a caller.
 */
export class SandboxLogs implements Disposable {
  readonly #path: string;
  readonly #logger: Logger;
  readonly #bytesMax: number;
  readonly #unwritten = new Map<string, LogEntry[]>();
  readonly #forgotten = new Set<string>();
  #unwrittenCount = 0;
  #sqlite: DatabaseSync;
  #timer: NodeJS.Timeout | undefined;
  #isFailing = false;

  constructor(path: string, logger: Logger, bytesMax = BYTES_MAX) {
    this.#path = path;
    this.#logger = logger;
    this.#bytesMax = bytesMax;
    this.#sqlite = this.#open();
  }

  append(id: string, entry: LogEntry): void {
    if (!this.#sqlite.isOpen || this.#unwrittenCount >= UNWRITTEN_MAX * (isOutput(entry) ? 1 : 2)) return;
    const entries = this.#unwritten.get(id) ?? [];
    entries.push({ ...entry, message: entry.message.slice(0, MESSAGE_CHARACTERS_MAX) });
    this.#unwritten.set(id, entries);
    this.#unwrittenCount++;
    this.#writeIn(WRITE_DELAY_MS);
  }

  /** Oldest first. */
  entries(id: string): LogEntry[] {
    if (!this.#isFailing) this.#write();
    const sql = "select entry from entries where sandbox = ? order by at";
    const rows = this.#forgotten.has(id) ? [] : this.#attempt(() => this.#sqlite.prepare(sql).all(id));
    const stored = (rows ?? []).map(({ entry }): LogEntry => JSON.parse(String(entry)));
    return [...stored, ...stampedAfter(stored.at(-1)?.at ?? 0, this.#unwritten.get(id) ?? [])];
  }

  tail(id: string): LogEntry[] {
    const { output = [], events = [] } = Object.groupBy(this.entries(id), (it) => (isOutput(it) ? "output" : "events"));
    return [...events.slice(-TAIL_ENTRIES), ...output.slice(-TAIL_ENTRIES)].sort((a, b) => a.at - b.at);
  }

  /** Goes on from another server's `tail`. */
  inherit(id: string, tail: readonly LogEntry[]): void {
    if (tail.length === 0) return;
    const latest = this.entries(id).at(-1)?.at ?? 0;
    for (const entry of tail) if (entry.at > latest) this.append(id, entry);
  }

  /** The sandboxes that have a log on disk. */
  ids(): string[] {
    const rows = this.#attempt(() => this.#sqlite.prepare("select sandbox from logs").all());
    return (rows ?? []).map(({ sandbox }) => String(sandbox));
  }

  forget(id: string): void {
    this.#unwrittenCount -= this.#unwritten.get(id)?.length ?? 0;
    this.#unwritten.delete(id);
    this.#forgotten.add(id);
    this.#writeIn(WRITE_DELAY_MS);
  }

  [Symbol.dispose](): void {
    this.#write();
    clearTimeout(this.#timer);
    this.#sqlite.close();
  }

  #open(damaged = false): DatabaseSync {
    try {
      if (damaged) {
        this.#logger.warn(`${this.#path} was damaged, so sandboxes' logs begin anew.`);
        for (const suffix of ["", "-wal"]) rmSync(this.#path + suffix, { force: true });
      }
      return connect(this.#path);
    } catch (error) {
      if (isDamage(error) && !damaged) return this.#open(true);
      this.#logger.warn(`Cannot open ${this.#path}: ${messageOf(error)}. This server keeps logs in memory.`);
      return connect(":memory:");
    }
  }

  #attempt<T>(work: () => T): T | undefined {
    if (!this.#sqlite.isOpen) return undefined;
    try {
      return work();
    } catch (error) {
      if (isDamage(error)) {
        this.#sqlite.close();
        this.#sqlite = this.#open(true);
        return undefined;
      }
      if (this.#sqlite.isTransaction) this.#sqlite.exec("rollback");
      if (!this.#isFailing) this.#logger.warn(`Could not use ${this.#path}: ${messageOf(error)}`);
      return undefined;
    }
  }

  #writeIn(ms: number): void {
    if (this.#sqlite.isOpen) this.#timer ??= setTimeout(() => this.#write(), ms).unref();
  }

  #write(): void {
    clearTimeout(this.#timer);
    this.#timer = undefined;
    if (this.#unwritten.size === 0 && this.#forgotten.size === 0) return;
    this.#isFailing = !this.#attempt(() => {
      this.#sqlite.exec("begin");
      this.#delete(this.#forgotten);
      this.#insert();
      this.#evict();
      this.#sqlite.exec("commit");
      return true;
    });
    if (this.#isFailing) {
      this.#writeIn(RETRY_MS);
      return;
    }
    this.#forgotten.clear();
    this.#unwritten.clear();
    this.#unwrittenCount = 0;
  }

  #insert(): void {
    const sqlite = this.#sqlite;
    const latest = sqlite.prepare("select at from logs where sandbox = ?");
    const insert = sqlite.prepare("insert into entries values (?, ?, ?, ?)");
    const touch = sqlite.prepare("insert or replace into logs values (?, ?)");
    const part = "from entries where sandbox = :id and output = :output";
    const trim = sqlite.prepare(`delete ${part} and at <= (select at ${part} order by at desc limit 1 offset :kept)`);
    for (const [id, unwritten] of this.#unwritten) {
      const entries = stampedAfter(Number(latest.get(id)?.at ?? 0), unwritten);
      for (const entry of entries) insert.run(id, Number(isOutput(entry)), entry.at, JSON.stringify(entry));
      touch.run(id, entries[entries.length - 1].at);
      trim.run({ id, output: 0, kept: ENTRIES_MAX.events });
      trim.run({ id, output: 1, kept: ENTRIES_MAX.output });
    }
  }

  #evict(): void {
    const used = this.#sqlite.prepare(
      "select (page_count - freelist_count) * page_size as bytes from pragma_page_count, pragma_freelist_count, pragma_page_size",
    );
    while (Number(used.get()?.bytes) > this.#bytesMax) {
      const oldest = this.#sqlite.prepare("select sandbox from logs order by at limit 1").get();
      if (!oldest) return;
      this.#delete([String(oldest.sandbox)]);
    }
  }

  #delete(ids: Iterable<string>): void {
    const statements = ["entries", "logs"].map((table) =>
      this.#sqlite.prepare(`delete from ${table} where sandbox = ?`),
    );
    for (const id of ids) for (const statement of statements) statement.run(id);
  }
}
