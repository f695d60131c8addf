import { randomUUID } from "node:crypto";
import { LayerWriter } from "@varve/overlaybd";
import { GROUP_SIZE, ROOT_INODE, TYPE_MODES } from "./ext4/geometry.ts";
import { ScratchDevice } from "./ext4/scratch-device.ts";
import { WritableVolume } from "./ext4/writable-volume.ts";

const BUFFER_SIZE = 2 ** 20;

export interface FormatOptions {
  /** In bytes. It is rounded up to a multiple of 128 MiB. */
  readonly size: number;
  readonly root: { readonly mode: number; readonly uid: number; readonly gid: number };
}

/** Writes an empty ext4 file system to `path` as an unsynced layer, and gives its size in bytes. */
export async function formatLayer(path: string, { size, root }: FormatOptions): Promise<number> {
  using device = new ScratchDevice(`${path}.blocks`, undefined);
  const groups = Math.ceil(size / GROUP_SIZE);
  const volume = WritableVolume.format(device, groups, Buffer.from(randomUUID().replaceAll("-", ""), "hex"));
  const time = { seconds: Math.floor(Date.now() / 1000), nanoseconds: 0 };
  volume.setMetadata(ROOT_INODE, { ...root, ...time, mode: TYPE_MODES.directory | root.mode });
  volume.setLinks(ROOT_INODE, 2);
  const fullSize = volume.finish(groups);
  await using writer = await LayerWriter.create(path, { size: fullSize, sync: false });
  for (const { position, bytes } of device.changes(Buffer.allocUnsafe(BUFFER_SIZE)))
    await writer.write(position, bytes);
  await writer.finish();
  return fullSize;
}
