import { setImmediate } from "node:timers/promises";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";

setFlagsFromString("--expose-gc");
const collectGarbage: () => void = runInNewContext("gc");

export function liveHeapBytes(): number {
  collectGarbage();
  return process.memoryUsage().heapUsed;
}

export async function isCollected(reference: WeakRef<object>): Promise<boolean> {
  // Looking at a weak reference keeps its target until the turn ends.
  await setImmediate();
  collectGarbage();
  return reference.deref() === undefined;
}
