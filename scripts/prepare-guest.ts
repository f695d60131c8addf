// Fetches the guest kernel, and on a KVM host Firecracker, and makes the base image, so that a first `varve serve` has neither left to do.
// With --tests it also makes the code interpreter's image.
import { interpreterImage } from "../packages/runtime/src/apps/images.ts";
import { messageOf } from "../packages/runtime/src/errors.ts";
import { ensureBaseImage } from "../packages/runtime/src/host/base-image.ts";
import { defaultCacheDirectory } from "../packages/runtime/src/host/cache.ts";
import { ensureDebianImage } from "../packages/runtime/src/host/debian-image.ts";
import { ensureKernel } from "../packages/runtime/src/host/kernel.ts";
import { ensureFirecracker } from "../packages/runtime/src/vmm/firecracker-release.ts";
import { inspectHostCpu } from "../packages/runtime/src/vmm/host-cpu.ts";

const options = { directory: defaultCacheDirectory(), report: (text: string) => console.error(`setup: ${text}`) };
const making: Promise<unknown>[] = [ensureKernel(options), ensureBaseImage(options)];
if (process.argv.includes("--tests")) making.push(ensureDebianImage(options, await interpreterImage()));
if (inspectHostCpu().accelerator === "kvm") {
  making.push(
    ensureFirecracker(options).catch((error) => options.report(`${messageOf(error)} Guests will run in QEMU.`)),
  );
}
for (const outcome of await Promise.allSettled(making)) {
  if (outcome.status === "fulfilled") continue;
  options.report(messageOf(outcome.reason));
  process.exitCode = 1;
}
