// Fetches the guest kernel, and on a KVM host Firecracker, and makes the base image, so that a first `varve serve` has neither left to do.
// With --tests it also makes the code interpreter's image.

import { messageOf } from "@varve/native/portable";
import { interpreterImage } from "../packages/runtime/src/apps/images.ts";
import { defaultCacheDirectory } from "../packages/runtime/src/host/cache.ts";
import { ensureDebianImage } from "../packages/runtime/src/host/debian-image.ts";
import { fillCache } from "../packages/runtime/src/host/fill-cache.ts";

const options = { directory: defaultCacheDirectory(), report: (text: string) => console.error(`setup: ${text}`) };
const making: Promise<unknown>[] = [fillCache(options)];
if (process.argv.includes("--tests")) making.push(ensureDebianImage(options, await interpreterImage()));
for (const outcome of await Promise.allSettled(making)) {
  if (outcome.status === "fulfilled") continue;
  options.report(messageOf(outcome.reason));
  process.exitCode = 1;
}
