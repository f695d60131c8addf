import { readdir } from "node:fs/promises";
import { messageOf } from "@varve/native/portable";
import { allOrFirstFailure } from "../async/settle.ts";
import { ensureFirecracker } from "../vmm/firecracker-release.ts";
import { inspectHostCpu } from "../vmm/host-cpu.ts";
import type { CacheOptions } from "./cache.ts";

/** Fetches the guest kernel, and on a KVM host Firecracker, and makes the base image. It needs the addons. */
export async function fillCache(cache: CacheOptions): Promise<void> {
  const [{ ensureBaseImage }, { ensureKernel }] = await Promise.all([import("./base-image.ts"), import("./kernel.ts")]);
  const making: Promise<unknown>[] = [ensureKernel(cache), ensureBaseImage(cache)];
  if (inspectHostCpu().accelerator === "kvm") {
    making.push(
      ensureFirecracker(cache).catch((error) => cache.report(`${messageOf(error)} Guests will run in QEMU.`)),
    );
  }
  // Each undoes its own work, so none is left running.
  await allOrFirstFailure(making);
}

/** Whether it has a kernel, unless the operator has one, and some release's base image. */
export async function isCacheFilled(directory: string, kernelDirectory?: string): Promise<boolean> {
  const names = await readdir(directory).catch((): string[] => []);
  return Boolean(kernelDirectory || names.includes("kernel")) && names.some((name) => /^base-image-\w+$/.test(name));
}
