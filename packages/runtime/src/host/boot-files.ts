import { createHash } from "node:crypto";
import { readFile, writeFile } from "node:fs/promises";
import { join, resolve } from "node:path";
import { buildInitramfs } from "../guest/initramfs.ts";
import type { CacheOptions } from "./cache.ts";
import { ifExists } from "./files.ts";
import { checkKernelDirectory, ensureKernel } from "./kernel.ts";

export interface BootFiles {
  readonly kernelPath: string;
  readonly initramfsPath: string;
  /** Changes with the kernel and with the agent. */
  readonly fingerprint: string;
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
    const release = (await ifExists(readFile(join(directory, "release")))) ?? "";
    const fingerprint = createHash("sha256").update(release).update(initramfs).digest("hex");
    return { kernelPath: join(directory, "vmlinux"), initramfsPath, fingerprint };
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
