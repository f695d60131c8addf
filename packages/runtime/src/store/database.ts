import { closeSync, existsSync, openSync, rmSync } from "node:fs";
import { dirname } from "node:path";
import { DatabaseSync, type SQLInputValue, type StatementSync } from "node:sqlite";
import { allocateSync } from "@varve/native";
import { ifExists, messageOf, syncPath } from "@varve/native/portable";
import { RuntimeError, storageFull } from "../errors.ts";
import { MIGRATIONS } from "./schema.ts";

const RESERVE_BYTES = 16 * 2 ** 20;

/** The server's records. A commit survives a crash of the server at once, and a power loss after `sync`. */
export class Database implements Disposable {
  readonly #path: string;
  readonly #sqlite: DatabaseSync;
  readonly #statements = new Map<string, StatementSync>();

  constructor(path: string) {
    this.#path = path;
    using undo = new DisposableStack();
    try {
      // It holds tokens and environments.
      closeSync(openSync(path, "a", 0o600));
      this.#sqlite = undo.use(new DatabaseSync(path));
      this.#sqlite.exec("pragma locking_mode = exclusive; pragma journal_mode = wal; pragma synchronous = normal");
      this.#sqlite.exec("pragma temp_store = memory");
      this.#migrate();
    } catch (cause) {
      if (cause instanceof RuntimeError) throw cause;
      const message = `Cannot open ${path}: ${messageOf(cause)}. Restore it from a backup, or use a new data directory.`;
      throw storageFull(cause, dirname(path)) ?? new RuntimeError("UNKNOWN_FORMAT", message, { cause });
    }
    this.keepReserve();
    undo.move();
  }

  get<Row>(sql: string, ...values: SQLInputValue[]): Row | undefined {
    return this.#prepare(sql).get(...values) as Row | undefined;
  }

  all<Row>(sql: string, ...values: SQLInputValue[]): Row[] {
    return this.#prepare(sql).all(...values) as Row[];
  }

  run(sql: string, ...values: SQLInputValue[]): void {
    this.transaction(() => this.#prepare(sql).run(...values));
  }

  /** All of `work` or none. It may nest, and may run twice, so it changes nothing but records. */
  transaction<T>(work: () => T): T {
    if (this.#sqlite.isTransaction) return work();
    for (;;) {
      try {
        this.#prepare("begin").run();
        const result = work();
        this.#prepare("commit").run();
        return result;
      } catch (error) {
        if (this.#sqlite.isTransaction) this.#prepare("rollback").run();
        const full = storageFull(error, dirname(this.#path));
        if (!full || !existsSync(this.#reservePath)) throw full ?? error;
        rmSync(this.#reservePath);
      }
    }
  }

  meta(key: string): string | undefined {
    return this.get<{ value: string }>("select value from meta where key = ?", key)?.value;
  }

  setMeta(key: string, value: string): void {
    if (this.meta(key) !== value) this.run("insert or replace into meta values (?, ?)", key, value);
  }

  deleteMeta(key: string): void {
    this.run("delete from meta where key = ?", key);
  }

  /** The rest of each key that starts with `prefix`. */
  metaSuffixes(prefix: string): string[] {
    return this.all<{ key: string }>("select key from meta where instr(key, ?) = 1", prefix).map(({ key }) =>
      key.slice(prefix.length),
    );
  }

  /** Syncs off the event loop, which SQLite's own `synchronous = full` would not. */
  async sync(): Promise<void> {
    await ifExists(syncPath(`${this.#path}-wal`));
  }

  /** Sets space aside for a full disk, on which freeing anything takes a commit first. */
  keepReserve(): void {
    if (existsSync(this.#reservePath)) return;
    using cleanup = new DisposableStack();
    try {
      allocateSync(cleanup.adopt(openSync(this.#reservePath, "w", 0o600), closeSync), 0, RESERVE_BYTES);
    } catch {
      rmSync(this.#reservePath, { force: true });
    }
  }

  [Symbol.dispose](): void {
    this.#sqlite.close();
  }

  get #reservePath(): string {
    return `${this.#path}-reserve`;
  }

  #migrate(): void {
    const version = this.get<{ user_version: number }>("pragma user_version")?.user_version ?? 0;
    if (version > MIGRATIONS.length) {
      const message = `${this.#path} has format ${version}, from a later release. Upgrade Varve.`;
      throw new RuntimeError("UNKNOWN_FORMAT", message);
    }
    if (version === MIGRATIONS.length) return;
    this.transaction(() => {
      for (const migration of MIGRATIONS.slice(version)) this.#sqlite.exec(migration);
      this.#sqlite.exec(`pragma user_version = ${MIGRATIONS.length}`);
    });
  }

  #prepare(sql: string): StatementSync {
    const statement = this.#statements.get(sql) ?? this.#sqlite.prepare(sql);
    this.#statements.set(sql, statement);
    return statement;
  }
}
