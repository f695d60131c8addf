// For what a guest's image or kernel may lack.
import { Batch, buffer } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { isSystemError } from "./errors.ts";
import { O_SAFE, SYS } from "./linux.ts";

/** Gives the start of a file, if it can be read. */
export async function readText(channel: Channel, path: string, bytesMax: number): Promise<string | undefined> {
  const batch = new Batch();
  const fd = batch.call(SYS.open, [path, O_SAFE], { opens: "for-batch", tolerate: "any" });
  const read = batch.call(SYS.read, [fd, ...buffer(bytesMax)], { tolerate: "any" });
  const results = await channel.run(batch);
  return results.succeeded(read) ? results.output(read).toString() : undefined;
}

/** Ignores a system call's failure. An image may have anything at a path, and still has to run commands. */
export async function whereItCanBeDone(work: Promise<unknown>): Promise<void> {
  try {
    await work;
  } catch (error) {
    if (!isSystemError(error)) throw error;
  }
}
