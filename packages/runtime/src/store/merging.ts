import { LayerOpener } from "@varve/oci-lazy";
import { Layer, mergeLayers } from "@varve/overlaybd";
import { allOrFirstFailure } from "../async/settle.ts";
import type { Blobs, Lease } from "./blobs.ts";

/** Merges adjacent layers, which the caller keeps, into a new local one that `lease` pins. It is raw and unsynced. */
export async function mergeBlobs(
  blobs: Blobs,
  run: readonly string[],
  lease: Lease,
  signal: AbortSignal,
): Promise<string> {
  const merged = blobs.create(blobs.get(run[0]).kind, lease.id);
  await using opener = new LayerOpener();
  await using sources = new AsyncDisposableStack();
  const open = async (id: string): Promise<Layer> =>
    sources.use(await Layer.open(await opener.open(blobs.locate(id), signal), { signal }));
  const inputs = await allOrFirstFailure(run.map(open));
  await mergeLayers(inputs, blobs.path(merged), { compression: false, digest: false, sync: false, signal });
  blobs.written(merged);
  return merged;
}
