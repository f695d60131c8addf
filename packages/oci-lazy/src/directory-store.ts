import { constants } from "node:fs";
import { mkdir, open, readdir, readFile, rm, stat } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { lock } from "@varve/native";
import { ifExists } from "@varve/native/portable";
import type { Layer, LayerFile, LayerStore } from "./layer-store.ts";
import type { Content } from "./oci/content.ts";
import { renameDurably } from "./oci/files.ts";
import { blobName } from "./oci/layout.ts";

const KEYS = ".varve/keys.v1";
const KEY = /^[0-9a-f]{64}$/;
const IN_USE_MS = 3_600_000;
const BINDING = /^(sha256:[0-9a-f]{64}) (\d+)\n$/;

/**
 * Keeps layers in a directory, which any number of processes may share. Blobs lie where an OCI layout has them, so a
 * layout can be its own store. A blob may be deleted at any time when no conversion runs: it is made again if needed.
 */
export class DirectoryLayerStore implements LayerStore {
  readonly #directory: string;

  constructor(directory: string) {
    this.#directory = resolve(directory);
  }

  async obtain(key: string, produce: (directory: string) => Promise<LayerFile>, signal?: AbortSignal): Promise<Layer> {
    if (!KEY.test(key)) throw new TypeError("A layer's key is 64 hexadecimal digits.");
    const path = join(this.#directory, KEYS, key);
    await mkdir(dirname(path), { recursive: true });
    await using binding = await open(path, constants.O_RDWR | constants.O_CREAT);
    await lock(binding.fd, "exclusive", signal);
    const [, digest, size] = BINDING.exec(await binding.readFile("utf8")) ?? [];
    if (digest && (await ifExists(stat(this.#pathOf(digest))))?.size === Number(size)) {
      await binding.utimes(new Date(), new Date());
      return this.#layer({ digest, size: Number(size) });
    }

    // The name is fixed, so that the next holder of the lock clears what a killed one left.
    const scratch = `${path}.partial`;
    const removeScratch = (): Promise<void> => rm(scratch, { recursive: true, force: true });
    await using cleanup = new AsyncDisposableStack();
    cleanup.defer(removeScratch);
    await removeScratch();
    await mkdir(scratch);
    const file = await produce(scratch);
    await mkdir(dirname(this.#pathOf(file.digest)), { recursive: true });
    await renameDurably(file.path, this.#pathOf(file.digest));
    await binding.truncate();
    await binding.write(`${file.digest} ${file.size}\n`, 0);
    return this.#layer(file);
  }

  /**
   * Deletes the blobs that were obtained longest ago until the rest fit, but none that a running conversion may need.
   * It is for a directory that serves as a cache, and would break the images of a layout.
   */
  async trim(limitBytes: number): Promise<void> {
    const blobs = new Map<string, { size: number; usedAt: number }>();
    for (const key of (await ifExists(readdir(join(this.#directory, KEYS)))) ?? []) {
      const path = join(this.#directory, KEYS, key);
      const [, digest, size] = (KEY.test(key) && BINDING.exec(await readFile(path, "utf8"))) || [];
      if (!digest) continue;
      const usedAt = Math.max((await stat(path)).mtimeMs, blobs.get(digest)?.usedAt ?? 0);
      blobs.set(digest, { size: Number(size), usedAt });
    }
    let total = 0;
    for (const [digest, { size, usedAt }] of [...blobs].sort(([, a], [, b]) => b.usedAt - a.usedAt)) {
      total += size;
      if (total > limitBytes && usedAt < Date.now() - IN_USE_MS) await rm(this.#pathOf(digest), { force: true });
    }
  }

  #layer({ digest, size }: Content): Layer {
    return { digest, size, location: { type: "file", path: this.#pathOf(digest) } };
  }

  #pathOf(digest: string): string {
    return join(this.#directory, blobName(digest));
  }
}
