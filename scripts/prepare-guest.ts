// Fetches the guest kernel and makes the base image, so that a first `varve serve` has neither left to do.
import { messageOf } from "../packages/runtime/src/errors.ts";
import { ensureBaseImage } from "../packages/runtime/src/host/base-image.ts";
import { defaultCacheDirectory } from "../packages/runtime/src/host/cache.ts";
import { ensureKernel } from "../packages/runtime/src/host/kernel.ts";

const options = { directory: defaultCacheDirectory(), report: (text: string) => console.error(`setup: ${text}`) };
for (const outcome of await Promise.allSettled([ensureKernel(options), ensureBaseImage(options)])) {
  if (outcome.status === "fulfilled") continue;
  options.report(messageOf(outcome.reason));
  process.exitCode = 1;
}
