import { prepareImage } from "@varve/oci-lazy";
import type { Content } from "../content.ts";
import { SYSTEM_DRIVE } from "../host/system-drive.ts";
import type { Host } from "../machine/host.ts";
import { ImageLayers } from "../snapshots/image-layers.ts";
import type { Lease } from "../store/blobs.ts";

/** The least that conversion takes. It grows if the modules need more. */
const DRIVE_BYTES = 128 * 2 ** 20;

/** For content that is about to boot: gives it the drive of this host's kernel, in place of any other kernel's. */
export async function withSystemDrive(host: Host, content: Content, lease: Lease): Promise<Content> {
  const { signal } = host.background;
  const store = new ImageLayers(host.store, lease, signal);
  const { systemImage } = await host.bootFiles();
  const image = await prepareImage(`oci:${systemImage}`, { store, diskSize: DRIVE_BYTES, signal });
  const layers = await Promise.all(image.layers.map((layer) => store.blobOf(layer)));
  const { name, bay, path } = SYSTEM_DRIVE;
  const sizeMiB = Math.ceil(image.virtualSize / 2 ** 20);
  const drive = { name, bay, sizeMiB, layers, sharedLayers: layers.length, readOnly: true, mounts: [{ path }] };
  return { ...content, drives: [drive, ...(content.drives ?? []).filter((other) => other.bay !== bay)] };
}
