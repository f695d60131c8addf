import { randomBytes } from "node:crypto";
import { statSync } from "node:fs";
import { mkdtempDisposable, open, readdir, rm } from "node:fs/promises";
import { join } from "node:path";
import { inspectImage, type Layer, publishImage } from "@varve/oci-lazy";
import { LayerWriter } from "@varve/overlaybd";
import { BlockDaemon } from "@varve/ublk";
import { startRegistry } from "../../packages/oci-lazy/test/support/registry.ts";
import type { BenchContext } from "../row.ts";
import { startSlowLink } from "./slow-link.ts";

const OWN_BYTES = 320 * 1024;
const BASE_BYTES = 256 * 1024;
const DEVICE_BYTES = 2 ** 30;
const CONCURRENT_IMAGES = 8;

export interface CataloguePass {
  /** The most that the cache's directory took on disk after any image. */
  readonly peakCacheBytes: number;
  readonly residentAfterTenth: number;
  readonly residentAfterAll: number;
}

async function forEachIndex(start: number, end: number, work: (index: number) => Promise<void>): Promise<void> {
  let next = start;
  const worker = async (): Promise<void> => {
    while (next < end) await work(next++);
  };
  await Promise.all(Array.from({ length: CONCURRENT_IMAGES }, worker));
}

/** Fills a slow registry with images that share a base, each in a repository of its own. */
export async function prepareCatalogue({ small, directory, cleanup }: BenchContext) {
  const count = small ? 70 : 2000;
  const limitBytes = (count * OWN_BYTES) / 20;
  const registry = cleanup.use(await startRegistry());
  const link = cleanup.use(await startSlowLink(registry.port));

  async function randomLayer(path: string, position: number, length: number): Promise<Layer> {
    await using writer = await LayerWriter.create(path, { size: DEVICE_BYTES, tar: true, sync: false });
    await writer.write(position, randomBytes(length));
    return { ...(await writer.finish()), location: { type: "file", path } };
  }
  const base = await randomLayer(join(directory, "base"), 0, BASE_BYTES);
  await forEachIndex(0, count, async (index) => {
    const path = join(directory, `layer-${index}`);
    const layers = [base, await randomLayer(path, BASE_BYTES, OWN_BYTES)];
    await publishImage({ layers, config: {} }, `docker://${registry.host}/image-${index}`);
    await rm(path);
  });

  /** Attaches each image to a new daemon, reads all of its data through the device, and detaches it. */
  async function pass(): Promise<CataloguePass> {
    await using undo = new AsyncDisposableStack();
    const scratch = undo.use(await mkdtempDisposable(join(directory, "daemon-"))).path;
    const daemon = undo.use(await BlockDaemon.start({ directory: scratch, cacheBytes: limitBytes }));
    undo.defer(() => daemon.shutdown());
    const cache = join(scratch, "cache");
    let peakCacheBytes = 0;
    const readImage = async (index: number): Promise<void> => {
      const { layers } = await inspectImage(`docker://${link.host}/image-${index}`);
      const { id, path } = await daemon.attach({
        kind: "disk",
        lowers: layers.flatMap(({ location }) => location ?? []),
      });
      await readAll(path);
      await daemon.detach(id);
      const sizes = [".", ...(await readdir(cache))].map((name) => statSync(join(cache, name)).blocks * 512);
      peakCacheBytes = Math.max(
        peakCacheBytes,
        sizes.reduce((sum, size) => sum + size),
      );
    };
    await forEachIndex(0, count / 10, readImage);
    const residentAfterTenth = (await daemon.statistics()).residentBytes;
    await forEachIndex(count / 10, count, readImage);
    return { peakCacheBytes, residentAfterTenth, residentAfterAll: (await daemon.statistics()).residentBytes };
  }
  return { limitBytes, pass };
}

async function readAll(path: string): Promise<void> {
  await using device = await open(path);
  const { bytesRead } = await device.read(Buffer.allocUnsafe(BASE_BYTES + OWN_BYTES), { position: 0 });
  if (bytesRead < BASE_BYTES + OWN_BYTES) throw new Error(`${path} gave only ${bytesRead} bytes.`);
}
