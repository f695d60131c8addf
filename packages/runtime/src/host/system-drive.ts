// The read-only drive with the guest kernel's modules. A snapshot lists it, and so keeps those of its own kernel.
import { createHash } from "node:crypto";
import { readdir, readFile } from "node:fs/promises";
import { join, relative } from "node:path";
import { writeOciLayout } from "@varve/oci-lazy";
import { type CacheOptions, ensureCached } from "./cache.ts";
import { type ImageFile, layerOf } from "./debian-image.ts";

const LOADER_PATH = join(import.meta.dirname, "../../build/varve-modprobe");

export const SYSTEM_DRIVE = { name: "system", bay: 1, path: "/run/varve/system" } as const;

async function filesOf(kernelDirectory: string): Promise<ImageFile[]> {
  const modules = join(kernelDirectory, "modules");
  const files: ImageFile[] = [{ name: "modprobe", mode: 0o755, content: await readFile(LOADER_PATH) }];
  const entries = await readdir(modules, { recursive: true, withFileTypes: true });
  const paths = entries.filter((entry) => entry.isFile()).map((entry) => join(entry.parentPath, entry.name));
  for (const path of paths.toSorted()) {
    files.push({ name: relative(kernelDirectory, path), mode: 0o644, content: await readFile(path) });
  }
  return files;
}

/** Changes with the drive's content. The index of modules stands for them, since a kernel loads only its own. */
export async function systemDriveVersion(kernelDirectory: string, release: string): Promise<string> {
  const hash = createHash("sha256").update(release);
  for (const path of [LOADER_PATH, join(kernelDirectory, "modules/modules.dep")]) hash.update(await readFile(path));
  return hash.digest("hex").slice(0, 12);
}

/** Gives the drive as an OCI layout, which is converted like any image. */
export function ensureSystemImage(cache: CacheOptions, kernelDirectory: string, version: string): Promise<string> {
  return ensureCached(cache, `system-image-${version}`, async (output) => {
    await writeOciLayout(output, { layers: [layerOf(await filesOf(kernelDirectory))] });
  });
}
