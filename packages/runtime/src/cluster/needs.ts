import { type Content, mapBlobs } from "../content.ts";
import type { Store } from "../store/store.ts";
import type { Needs } from "./coordinator.ts";

type Layer = { readonly digest: string | null; readonly size: number | null };

export function needsOfLayers({ memoryMiB, memory, disk }: Content<Layer>): Needs {
  const all = [...disk, ...(memory?.layers ?? [])];
  const layers = all.flatMap(({ digest, size }) => (digest === null || size === null ? [] : [{ digest, size }]));
  return { memoryMiB, vmm: memory?.vmm, layers };
}

/** Leaves out the layers that are not published yet, which no other node can have. */
export function needsOf({ blobs }: Store, content: Content): Needs {
  return needsOfLayers(mapBlobs(content, (id) => blobs.get(id)));
}
