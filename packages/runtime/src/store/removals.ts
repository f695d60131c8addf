import pLimit from "p-limit";
import { KeyedQueue } from "../async/keyed-queue.ts";
import { allOrFirstFailure } from "../async/settle.ts";
import { keys } from "../repository/documents.ts";
import type { Repository } from "../repository/repository.ts";
import type { Database } from "./database.ts";

const BATCH = 256;
const CONCURRENT_DELETIONS = 16;

/** Deletions from the repository, recorded with the change that calls for them, so no crash or outage loses one. */
export class Removals {
  /** Whoever reads or writes an object that may be up for removal does so in its key's turn. */
  readonly turns = new KeyedQueue();
  /** Whether another node goes by this pause, which a node that was given up for dead does not know. */
  isAnothers: (sandboxId: string, pauseId: string) => Promise<boolean> = async () => false;
  readonly #database: Database;
  readonly #repository: Repository;

  constructor(database: Database, repository: Repository) {
    this.#database = database;
    this.#repository = repository;
  }

  add(key: string): void {
    this.#database.run("insert or ignore into removals (key) values (?)", key);
  }

  has(key: string): boolean {
    return this.#database.get("select 1 from removals where key = ?", key) !== undefined;
  }

  /** Leaves the pauses that the cluster cannot be asked about for a later call. */
  drain(): Promise<void> {
    return this.turns.run("", async () => {
      const limit = pLimit(CONCURRENT_DELETIONS);
      const postponed = new Set<string>();
      const sql = "select key from removals order by position limit ? offset ?";
      for (let left = 0; ; ) {
        const rows = this.#database.all<{ key: string }>(sql, BATCH, left);
        if (rows.length === 0) return;
        await this.#repository.checkIdentity();
        // A power loss must not bring back a record whose object is gone.
        await this.#database.sync();
        // A claim guards a paused sandbox's document until that is deleted.
        const { first = [], last = [] } = Object.groupBy(rows, ({ key }) =>
          key.startsWith("claims/") ? "last" : "first",
        );
        for (const group of [first, last])
          await allOrFirstFailure(group.map(({ key }) => limit(() => this.#remove(key, postponed))));
        left += rows.filter(({ key }) => postponed.has(key)).length;
      }
    });
  }

  #remove(key: string, postponed: Set<string>): Promise<void> {
    return this.turns.run(key, async () => {
      if (postponed.has(key) || !this.has(key)) return;
      const [folder, sandboxId, pauseId] = key.split("/");
      const isSpared = folder === "paused" && (await this.isAnothers(sandboxId, pauseId).catch(() => undefined));
      if (isSpared === undefined) return void postponed.add(key).add(keys.claim(pauseId));
      if (!isSpared) await this.#repository.objects.delete(key);
      this.#database.run("delete from removals where key in (?, ?)", key, isSpared ? keys.claim(pauseId) : key);
    });
  }
}
