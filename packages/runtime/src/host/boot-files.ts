import { createHash, hash } from "node:crypto";
import { readFile, writeFile } from "node:fs/promises";
import { join, resolve } from "node:path";
import { ifExists } from "@varve/native/portable";
import { buildInitramfs } from "../guest/initramfs.ts";
import type { CacheOptions } from "./cache.ts";
import { ensureKernel } from "./kernel.ts";
import { checkKernelDirectory } from "./kernel-directory.ts";
import { ensureSystemImage, systemDriveVersion } from "./system-drive.ts";

export interface BootFiles {
  readonly kernelPath: string;
  readonly initramfsPath: string;
  /** The OCI layout of the system drive. */
  readonly systemImage: string;
  /** Changes with the kernel, the agent and the system drive. */
  readonly fingerprint: string;
}

async function digestOf(path: string): Promise<string> {
  return hash("sha256", await readFile(path));
}

/** Gives a function that prepares the files on its first call, and again only after a failure. */
export function lazyBootFiles(
  cache: CacheOptions,
  scratch: string,
  kernelDirectory?: string,
): () => Promise<BootFiles> {
  const prepare = async (): Promise<BootFiles> => {
    const directory = checkKernelDirectory(kernelDirectory ? resolve(kernelDirectory) : await ensureKernel(cache));
    const initramfs = await buildInitramfs(directory);
    const initramfsPath = join(scratch, "initramfs");
    await writeFile(initramfsPath, initramfs);
    const kernelPath = join(directory, "vmlinux");
    // A kernel of the operator's own may name no release.
    const release = (await ifExists(readFile(join(directory, "release"), "utf8"))) ?? (await digestOf(kernelPath));
    const version = await systemDriveVersion(directory, release);
    const systemImage = await ensureSystemImage(cache, directory, version);
    const fingerprint = createHash("sha256").update(version).update(initramfs).digest("hex");
    return { kernelPath, initramfsPath, systemImage, fingerprint };
  };
  let prepared: Promise<BootFiles> | undefined;
  return () => {
    prepared ??= prepare().catch((error) => {
      prepared = undefined;
      throw error;
    });
    return prepared;
  };
}
