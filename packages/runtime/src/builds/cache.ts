// Steps' layers and uploaded archives. Each is an entry under `images/` that keeps one blob, as a converted layer's is,
// so the collector needs to know nothing of builds.
import { createHash } from "node:crypto";
import { createWriteStream } from "node:fs";
import { mkdtempDisposable } from "node:fs/promises";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import { z } from "zod";
import { RuntimeError } from "../errors.ts";
import { encodeDocument, imageDocumentSchema, keys } from "../repository/documents.ts";
import { heldLayer } from "../snapshots/image-layers.ts";
import type { Lease } from "../store/blobs.ts";
import type { Store } from "../store/store.ts";

export const ARCHIVE_BYTES_MAX = 10 * 2 ** 30;
const UNUSED_MS_MAX = 14 * 24 * 3600_000;
const FOLDER = keys.image("builds/");

const entrySchema = imageDocumentSchema.extend({
  /** How many of the top layers below it stands in for, because it is their merge with the step's own. */
  replaces: z.int().min(0).default(0),
  warnings: z.array(z.string()).default([]),
});

export interface CacheEntry {
  readonly blob: string;
  readonly replaces: number;
  readonly warnings: readonly string[];
}

/** One team's. */
export class BuildCache {
  readonly #store: Store;
  readonly #team: string;

  constructor(store: Store, team: string) {
    this.#store = store;
    this.#team = team;
  }

  /** Deletes every team's entries that no build has used for two weeks. Their blobs go with the next collection. */
  static async expire({ repository: { objects } }: Store): Promise<void> {
    for (const { key, modifiedAt } of await objects.list(FOLDER)) {
      if (Date.now() - modifiedAt > UNUSED_MS_MAX) await objects.delete(key);
    }
  }

  async find(name: string, lease: Lease, signal: AbortSignal): Promise<CacheEntry | undefined> {
    const document = await this.#store.repository.read(this.#key(name), entrySchema);
    const blob = document && (await heldLayer(this.#store, document.layer, lease, signal));
    if (!blob) return undefined;
    const entry = { blob, replaces: document.replaces, warnings: document.warnings };
    // Its age is how long it has gone unused.
    await this.keep(name, entry);
    return entry;
  }

  /** The blob must be published. */
  async keep(name: string, { blob, ...rest }: CacheEntry): Promise<void> {
    const { repository, blobs } = this.#store;
    await repository.objects.put(this.#key(name), encodeDocument({ ...rest, layer: blobs.published(blob) }));
  }

  async findArchive(key: string, lease: Lease, signal: AbortSignal): Promise<string | undefined> {
    return (await this.find(`archive ${key}`, lease, signal))?.blob;
  }

  async keepArchive(key: string, bytes: AsyncIterable<Uint8Array>, signal: AbortSignal): Promise<void> {
    const { blobs, transfers, directory } = this.#store;
    await using scratch = await mkdtempDisposable(join(directory.scratch, "upload-"));
    const path = join(scratch.path, "archive");
    const hash = createHash("sha256");
    let size = 0;
    async function* measured(): AsyncGenerator<Uint8Array> {
      for await (const chunk of bytes) {
        size += chunk.length;
        if (size > ARCHIVE_BYTES_MAX) throw archiveTooLarge();
        hash.update(chunk);
        yield chunk;
      }
    }
    await pipeline(measured, createWriteStream(path, { mode: 0o600 }), { signal });
    using lease = blobs.lease();
    const blob = blobs.create("file", lease.id, { local: false });
    await transfers.upload(blob, { path, size, digest: `sha256:${hash.digest("hex")}` }, signal);
    await this.keep(`archive ${key}`, { blob, replaces: 0, warnings: [] });
  }

  #key(name: string): string {
    return `${FOLDER}${this.#team}-${createHash("sha256").update(name).digest("hex")}`;
  }
}

export function archiveTooLarge(): RuntimeError {
  const limit = `${ARCHIVE_BYTES_MAX / 2 ** 30} GiB`;
  return new RuntimeError("BAD_REQUEST", `One COPY may upload ${limit}. Split it, or list more in .dockerignore.`);
}
