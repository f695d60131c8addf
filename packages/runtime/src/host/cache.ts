import { existsSync } from "node:fs";
import { mkdir, open, readdir, rename, rm } from "node:fs/promises";
import { join, resolve } from "node:path";
import { syncPath } from "@varve/native/portable";

/** The cache holds what all of a machine's servers share and can make again: the guest kernel and the base image. */
export interface CacheOptions {
  readonly directory: string;
  /** Says what is about to take long. */
  readonly report: (text: string) => void;
  readonly signal?: AbortSignal;
}

export function defaultCacheDirectory(): string {
  return resolve(process.env.VARVE_CACHE_DIR || "/var/cache/varve");
}

/** Gives the path of the cache's entry. If it is missing, one process has `make` fill `output`, and others wait. */
export async function ensureCached(
  cache: CacheOptions,
  name: string,
  make: (output: string, scratch: string) => Promise<void>,
): Promise<string> {
  const entry = join(cache.directory, name);
  if (existsSync(entry)) return entry;
  // Not before, so that `varve doctor` can look into the cache of a host that has no addon.
  const { lock } = await import("@varve/native");
  await mkdir(cache.directory, { recursive: true });
  await using guard = await open(`${entry}.lock`, "w");
  await lock(guard.fd, "exclusive", cache.signal);
  if (existsSync(entry)) return entry;

  const scratch = `${entry}.partial`;
  const output = join(scratch, "output");
  await using cleanup = new AsyncDisposableStack();
  const removeScratch = (): Promise<void> => rm(scratch, { recursive: true, force: true });
  await removeScratch();
  cleanup.defer(removeScratch);
  await mkdir(output, { recursive: true });
  await make(output, scratch);
  const made = await readdir(output, { recursive: true, withFileTypes: true });
  for (const file of made) if (file.isFile()) await syncPath(join(file.parentPath, file.name));
  await rename(output, entry);
  return entry;
}
