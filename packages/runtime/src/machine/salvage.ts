import { existsSync } from "node:fs";
import { mkdtempDisposable } from "node:fs/promises";
import { join } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { Disk, LayerWriter, snapshotSurvived } from "@varve/overlaybd";
import type { Checkout } from "../store/checkouts.ts";
import type { Store } from "../store/store.ts";

export function driveUpper({ directory }: Store, machineId: string, bay: number): string {
  return join(directory.machines, machineId, `drive-${bay}`);
}

/** Call it before sealing a volume's writable layer as `layer`, so that no crash can lose track of that. */
export async function announceSeal({ checkouts, database }: Store, volumeId: string, layer: string): Promise<void> {
  checkouts.update(volumeId, ({ sealing }) => ({ sealing: [...sealing, layer] }));
  await database.sync();
}

/** Gives the layers that hold what the checkout's own lack. It needs no repository. */
async function sealRest(store: Store, checkout: Checkout, upper: string, owner: string): Promise<string[]> {
  const { blobs, directory } = store;
  const layers: string[] = [];
  for (const layer of checkout.sealing) if (await snapshotSurvived(upper, blobs.path(layer))) layers.push(layer);
  // Sealing reads no lowers, so an empty one stands in for those that may be remote.
  await using scratch = await mkdtempDisposable(join(directory.scratch, "salvage-"));
  const empty = join(scratch.path, "empty");
  await using writer = await LayerWriter.create(empty, { size: checkout.sizeMiB * 2 ** 20, sync: false });
  await writer.finish();
  await using disk = await Disk.open({ lowers: [empty, ...layers.map((id) => blobs.path(id))], upper });
  const last = blobs.create("disk", owner);
  await announceSeal(store, checkout.volumeId, last);
  if (await disk.snapshot(blobs.path(last))) layers.push(last);
  await disk.close();
  return layers;
}

/** Takes a volume back from a drive that is detached, with every write that reached the drive. It may be repeated. */
export function salvage(store: Store, { volumeId, generation, drive }: Checkout): Promise<void> {
  return store.checkouts.salvages.run(volumeId, async () => {
    const current = store.checkouts.get(volumeId);
    if (current?.generation === generation && isDeepStrictEqual(current.drive, drive)) await takeBack(store, current);
  });
}

async function takeBack(store: Store, checkout: Checkout): Promise<void> {
  const { blobs, checkouts, database } = store;
  if (!checkout.drive) return;
  using lease = blobs.lease();
  const upper = driveUpper(store, checkout.drive.machineId, checkout.drive.bay);
  const rest = existsSync(upper) ? await sealRest(store, checkout, upper, lease.id) : [];
  for (const layer of rest) blobs.written(layer);
  await blobs.sync(rest);
  checkouts.update(checkout.volumeId, ({ layers }) => ({
    layers: [...layers, ...rest],
    sealing: [],
    drive: undefined,
  }));
  await database.sync();
}

/** Call it between detaching a machine's devices and deleting its folder. */
export async function salvageVolumes(store: Store, machineId: string): Promise<void> {
  for (const checkout of store.checkouts.inMachine(machineId)) await salvage(store, checkout);
}
