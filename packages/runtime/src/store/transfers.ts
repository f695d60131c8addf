import { createHash } from "node:crypto";
import { createReadStream } from "node:fs";
import { mkdtempDisposable, readFile, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { TABLE_SUFFIX } from "@varve/oci-lazy";
import { type CompressionOptions, mergeLayers } from "@varve/overlaybd";
import { digestChunks, takesChunkDigests } from "@varve/overlaybd/internal";
import { blobsOf } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import { keys } from "../repository/documents.ts";
import type { Repository } from "../repository/repository.ts";
import type { Blob, Blobs } from "./blobs.ts";
import type { Database } from "./database.ts";
import type { Removals } from "./removals.ts";
import { documentKey, type SnapshotRecord } from "./snapshots.ts";

/** Memory is read ahead in long runs, so it can afford the larger blocks that compress better. */
const BLOCK_BYTES = { disk: 4096, memory: 32_768 } as const;

type Algorithm = CompressionOptions["algorithm"];

export interface HashedFile {
  readonly path: string;
  readonly digest: string;
  readonly size: number;
}

export const sha256 = (bytes: Uint8Array): string => `sha256:${createHash("sha256").update(bytes).digest("hex")}`;

interface Parts {
  readonly database: Database;
  readonly blobs: Blobs;
  readonly removals: Removals;
  readonly repository: Repository;
  readonly scratch: string;
}

/** Moves blobs between this server and the repository. The caller leases each blob meanwhile. */
export class Transfers {
  readonly #parts: Parts;

  constructor(parts: Parts) {
    this.#parts = parts;
  }

  /** Compresses, hashes and uploads a captured blob, unless that was done. */
  publish(id: string, signal: AbortSignal, algorithm: Algorithm = "zstd"): Promise<void> {
    return this.#parts.blobs.turns.run(id, async () => {
      const blob = this.#parts.blobs.get(id);
      if (blob.stored) return;
      await using scratch = await mkdtempDisposable(join(this.#parts.scratch, "publish-"));
      await this.upload(id, await this.#pack(blob, algorithm, scratch.path, signal), signal);
    });
  }

  /** Stores `file` as the blob's published form. */
  async upload(id: string, file: HashedFile, signal: AbortSignal): Promise<void> {
    const { database, blobs, removals, repository } = this.#parts;
    // Recorded first, so that the hold is removed with the blob whatever happens next.
    database.transaction(() => {
      const earlier = blobs.get(id).digest;
      if (earlier && earlier !== file.digest) removals.add(keys.hold(repository.serverId, earlier, id));
      database.run("update blobs set digest = ?, size = ? where id = ?", file.digest, file.size, id);
    });
    await repository.hold([{ id, digest: file.digest }], signal);
    const key = keys.blob(file.digest);
    if (!(await repository.objects.has(key))) await repository.objects.putFile(key, file.path, signal);
    const chunks = blobs.get(id).kind === "file" ? null : await this.#recordChunks(key, file, signal);
    database.run("update blobs set stored = 1, held = 1, chunks = ? where id = ?", chunks, id);
  }

  /** Holds the stored blobs of the document at `key`. Gives false if it is gone, since they may be too. */
  async hold(ids: readonly string[], key: string, signal: AbortSignal): Promise<boolean> {
    const { database, blobs, repository } = this.#parts;
    const loose = ids.filter((id) => blobs.get(id).stored && !blobs.get(id).held);
    if (loose.length === 0) return true;
    await repository.hold(
      loose.map((id) => ({ id, digest: blobs.published(id).digest })),
      signal,
    );
    if (!(await repository.objects.has(key))) return false;
    database.transaction(() => {
      for (const id of loose) database.run("update blobs set held = 1 where id = ?", id);
    });
    return true;
  }

  /** `hold` for all of a snapshot's blobs. */
  holdSnapshot(snapshot: SnapshotRecord, signal: AbortSignal): Promise<boolean> {
    return this.hold(blobsOf(snapshot.content), documentKey(snapshot), signal);
  }

  /** Gives the path of a state or a trace, which it fetches if need be. */
  async localFile(id: string): Promise<string> {
    const { blobs, repository } = this.#parts;
    if (blobs.get(id).localBytes !== null) return blobs.path(id);
    return this.#parts.blobs.turns.run(id, async () => {
      if (blobs.get(id).localBytes !== null) return blobs.path(id);
      const { digest } = blobs.published(id);
      const bytes = await repository.objects.get(keys.blob(digest));
      if (!bytes || sha256(bytes) !== digest) {
        const place = `${repository.objects.description}/${keys.blob(digest)}`;
        const message = `${place} is ${bytes ? "damaged" : "missing"}. Restore it from a backup, or delete its snapshot.`;
        throw new RuntimeError("SNAPSHOT_DAMAGED", message);
      }
      await writeFile(blobs.path(id), bytes, { mode: 0o600 });
      blobs.written(id);
      return blobs.path(id);
    });
  }

  /** Stores the digests of a layer's chunks, and gives their seal. A layer in a directory is not read from peers. */
  async #recordChunks(key: string, file: HashedFile, signal: AbortSignal): Promise<string | null> {
    const { objects } = this.#parts.repository;
    if (!takesChunkDigests(file.size) || objects.locate(key, file).type === "file") return null;
    const { table, seal } = await digestChunks(createReadStream(file.path, { highWaterMark: 2 ** 19, signal }));
    await objects.put(key + TABLE_SUFFIX, table);
    return seal;
  }

  async #pack({ id, kind }: Blob, algorithm: Algorithm, scratch: string, signal: AbortSignal): Promise<HashedFile> {
    const source = this.#parts.blobs.path(id);
    const path = join(scratch, "blob");
    if (kind === "file") {
      // A copy, because the local file can be written again after it is evicted.
      const bytes = await readFile(source);
      await writeFile(path, bytes, { mode: 0o600 });
      return { path, digest: sha256(bytes), size: bytes.length };
    }
    const compression = { algorithm, blockSize: BLOCK_BYTES[kind] };
    return { path, ...(await mergeLayers([source], path, { compression, sync: false, signal })) };
  }
}
