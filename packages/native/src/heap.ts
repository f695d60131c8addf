import { addon } from "./addon.ts";

const native = addon as { heapTrim(): Promise<number> };

/** Gives the pages of freed buffers back to the kernel. By itself glibc keeps all that lie below one that is in use. */
export async function trimHeap(): Promise<void> {
  await native.heapTrim();
}
