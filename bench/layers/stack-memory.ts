// Prints the bytes that stay allocated while the stack of the given layers is open. Run it with --expose-gc.
import { setTimeout } from "node:timers/promises";
import { Stack } from "@varve/overlaybd";

async function allocatedBytes(): Promise<number> {
  // Array buffers are freed by a background sweep.
  for (let round = 0; round < 3; round++) {
    globalThis.gc?.();
    await setTimeout(30);
  }
  const { heapUsed, arrayBuffers } = process.memoryUsage();
  return heapUsed + arrayBuffers;
}

const before = await allocatedBytes();
await using stack = await Stack.open(process.argv.slice(2));
const added = (await allocatedBytes()) - before;
const { extents, buckets } = stack.index;
if (added < extents.byteLength + buckets.byteLength) throw new Error("Node's count leaves out the index itself.");
console.log(added);
