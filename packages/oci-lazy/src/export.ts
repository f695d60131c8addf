import { type FileHandle, mkdtempDisposable, open, realpath, stat } from "node:fs/promises";
import { dirname, join } from "node:path";
import { leadingRun } from "@varve/native";
import { ifExists } from "@varve/native/portable";
import type { Stack } from "@varve/overlaybd";
import { DirectoryLayerStore } from "./directory-store.ts";
import { ImageError } from "./errors.ts";
import { BLOCK_SIZE } from "./ext4/geometry.ts";
import type { ImageOptions, PrepareOptions } from "./image.ts";
import type { LayerStore } from "./layer-store.ts";
import { LayerOpener } from "./lazy/opener.ts";
import { PIECE_SIZE } from "./oci/content.ts";
import { renameDurably } from "./oci/files.ts";
import { overlaybdLayers, refuseSizeOfConverted } from "./prepare.ts";
import { openSource } from "./sources/open.ts";

export interface ExportOptions extends Omit<PrepareOptions, "store" | "opener"> {
  /** By default, layers are kept beside the output until it is written. */
  readonly store?: LayerStore;
}

/** Writes an image's disk as a sparse file, which appears whole or not at all. Every layer's digest is checked. */
export async function exportImage(source: string, output: string, options: ExportOptions = {}): Promise<void> {
  const path = (await ifExists(realpath(output))) ?? output;
  if ((await ifExists(stat(path)))?.isFile() === false || !(await ifExists(stat(dirname(path))))?.isDirectory()) {
    throw new ImageError("IMAGE_LOCAL", `Cannot write to ${output}. Name a regular file in a directory that exists.`);
  }
  await using cleanup = new AsyncDisposableStack();
  const image = await openSource(source, options, cleanup);
  refuseSizeOfConverted(image, options.diskSize);
  const scratch = cleanup.use(await mkdtempDisposable(join(dirname(path), ".varve-export-"))).path;
  const opener = cleanup.use(new LayerOpener());
  const store = options.store ?? new DirectoryLayerStore(scratch);
  const layers = await overlaybdLayers(image, opener, { ...options, store, download: true });
  await using stack = await opener.openStack(
    layers.map(({ location }) => location),
    options.signal,
  );
  const draft = join(scratch, "disk.raw");
  await using file = await open(draft, "wx");
  await file.truncate(stack.size);
  await copyData(stack, file, options);
  await renameDurably(draft, path);
}

async function copyData(stack: Stack, file: FileHandle, { signal, onProgress }: ImageOptions): Promise<void> {
  const extents = [...stack.extents()].filter(({ zeroed }) => !zeroed);
  const totalBytes = extents.reduce((sum, { length }) => sum + length, 0);
  const buffer = Buffer.allocUnsafe(PIECE_SIZE);
  let doneBytes = 0;
  for (const extent of extents) {
    const end = extent.position + extent.length;
    for (let position = extent.position; position < end; position += PIECE_SIZE) {
      const length = Math.min(PIECE_SIZE, end - position);
      await stack.read(position, length, buffer, 0, signal);
      for (let offset = 0; offset < length; ) {
        const run = leadingRun(buffer, offset, length - offset, BLOCK_SIZE);
        offset += run < 0 ? -run : (await file.write(buffer, offset, run, position + offset)).bytesWritten;
      }
      doneBytes += length;
      onProgress?.({ label: "Writing the disk", doneBytes, totalBytes });
    }
  }
}
