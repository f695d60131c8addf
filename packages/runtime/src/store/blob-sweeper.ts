import { readdir, rm } from "node:fs/promises";
import { keys } from "../repository/documents.ts";
import type { Repository } from "../repository/repository.ts";
import type { Blobs } from "./blobs.ts";
import type { Database } from "./database.ts";
import type { Removals } from "./removals.ts";

const SPARE = "stored and local_bytes is not null and pins = 0";
/** Uncompressed copies of published blobs make a resume quick, so the newest are kept up to this. */
const SPARE_BYTES_MAX = 10 * 2 ** 30;
/** Beside a repository on the same machine they save too little to keep for long. */
const SPARE_MS_MAX = 10 * 60_000;

interface FileRow {
  readonly id: string;
  readonly bytes: number;
}

interface Parts {
  readonly database: Database;
  readonly blobs: Blobs;
  readonly removals: Removals;
  readonly repository: Repository;
}

/** Frees this server's own files. Each method gives the bytes that it freed. */
export class BlobSweeper {
  readonly #parts: Parts;

  constructor(parts: Parts) {
    this.#parts = parts;
  }

  usage(): { unpublishedBytes: number; copyBytes: number; freeableBytes: number } {
    const sum = (where: string): number =>
      this.#parts.database.get<{ bytes: number }>(`select total(local_bytes) as bytes from blobs where ${where}`)
        ?.bytes ?? 0;
    return {
      unpublishedBytes: sum("not stored"),
      copyBytes: sum("stored"),
      freeableBytes: sum(`refs = 0 or (${SPARE})`),
    };
  }

  /** Forgets the blobs that nothing refers to, and lets go of them in the repository. */
  sweep(): Promise<number> {
    const { database, blobs, removals, repository } = this.#parts;
    blobs.releaseEndedLeases();
    const sql = "select id, digest, origin, coalesce(local_bytes, 0) as bytes from blobs where refs = 0";
    const unused = database.all<FileRow & { digest: string | null; origin: string | null }>(sql);
    database.transaction(() => {
      for (const { id, digest, origin } of unused) {
        database.run("delete from blobs where id = ?", id);
        if (digest && !origin) removals.add(keys.hold(repository.serverId, digest, id));
      }
    });
    return this.#unlink(unused);
  }

  /** Drops local copies of published blobs that nothing has open: those beyond the limits, and the `unwanted`. */
  evict(unwanted: (id: string) => boolean = () => false): Promise<number> {
    const { database, repository } = this.#parts;
    const sql = `select id, local_bytes as bytes, used_at as usedAt from blobs where ${SPARE} order by used_at desc`;
    const staleAt = repository.objects.offNode ? 0 : Date.now() - SPARE_MS_MAX;
    let keptBytes = 0;
    const evicted = database.all<FileRow & { usedAt: number }>(sql).filter(({ id, bytes, usedAt }) => {
      keptBytes += bytes;
      return unwanted(id) || keptBytes > SPARE_BYTES_MAX || usedAt < staleAt;
    });
    database.transaction(() => {
      for (const { id } of evicted) database.run("update blobs set local_bytes = null, synced = 0 where id = ?", id);
    });
    return this.#unlink(evicted);
  }

  /** Removes the files whose records were deleted just before a crash. */
  async removeStrays(): Promise<void> {
    for (const id of await readdir(this.#parts.blobs.directory)) await this.#unlinkUnlessRecorded(id);
  }

  async #unlink(files: readonly FileRow[]): Promise<number> {
    if (files.length === 0) return 0;
    // A power loss must not bring back a record whose file is gone.
    await this.#parts.database.sync();
    for (const { id } of files) await this.#unlinkUnlessRecorded(id);
    return files.reduce((sum, file) => sum + file.bytes, 0);
  }

  /** An evicted file may have been fetched again since. */
  #unlinkUnlessRecorded(id: string): Promise<void> {
    const { database, blobs } = this.#parts;
    return blobs.turns.run(id, async () => {
      if (database.get("select 1 from blobs where id = ? and local_bytes is not null", id)) return;
      await rm(blobs.path(id), { force: true });
    });
  }
}
