import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { Layer as OpenLayer } from "@varve/overlaybd";
import { convertLayers } from "./convert/convert.ts";
import { ImageError } from "./errors.ts";
import type { PreparedImage, PrepareOptions } from "./image.ts";
import type { Layer, LayerFile } from "./layer-store.ts";
import { LayerOpener } from "./lazy/opener.ts";
import { readTrace } from "./oci/acceleration.ts";
import { digestOf, hexOf, Meter } from "./oci/content.ts";
import { processConfig } from "./oci/manifest.ts";
import { withProgress } from "./progress.ts";
import { openSource } from "./sources/open.ts";
import type { SourceImage } from "./sources/source.ts";

/**
 * Makes an image ready to be a disk. An ordinary image is converted into the store, unless it already was. An overlaybd
 * image in a registry stays there, to be read lazily; one in a file is copied into the store.
 */
export async function prepareImage(source: string, options: PrepareOptions): Promise<PreparedImage> {
  await using cleanup = new AsyncDisposableStack();
  const image = await openSource(source, options, cleanup);
  const opener = options.opener ?? cleanup.use(new LayerOpener());
  const layers = await overlaybdLayers(image, opener, options);
  const [virtualSize, trace] = await Promise.all([
    deviceSize(layers, opener, options.signal),
    traceOf(image, options.signal),
  ]);
  return { digest: image.digest, layers, config: processConfig(image.config), virtualSize, ...(trace && { trace }) };
}

export async function overlaybdLayers(
  image: SourceImage,
  opener: LayerOpener,
  options: PrepareOptions,
): Promise<Layer[]> {
  if (image.format === "oci") return convertLayers(image, opener, options);
  const { store, signal, onProgress, download } = options;
  const layers: Layer[] = [];
  for (const [index, { digest, size, location, bytes }] of image.layers.entries()) {
    const copy = async (directory: string): Promise<LayerFile> => {
      const progress = { label: `Copying layer ${index + 1} of ${image.layers.length}`, totalBytes: size };
      const path = join(directory, "layer");
      // The source may name its blobs by another algorithm.
      const meter = new Meter();
      await writeFile(path, meter.pass(withProgress(bytes(signal), progress, onProgress)), { signal });
      return { digest: meter.digest, size, path };
    };
    const inPlace = location && !download;
    layers.push(
      inPlace ? { digest, size, location } : await store.obtain(hexOf(digestOf(`copy ${digest}`)), copy, signal),
    );
  }
  return layers;
}

export function refuseSizeOfConverted({ format, name }: SourceImage, diskSize: number | undefined): void {
  if (format !== "overlaybd" || diskSize === undefined) return;
  const mend = "Set the size when converting its original, or export it and run resize2fs.";
  throw new ImageError("IMAGE_UNSUPPORTED", `${name} is converted already, so its size is fixed. ${mend}`);
}

export async function traceOf(image: SourceImage, signal?: AbortSignal): Promise<Uint8Array | undefined> {
  const layer = image.format === "overlaybd" ? image.accelerationLayer : undefined;
  return layer && readTrace(layer.bytes(signal));
}

/** That of the highest layer that states one. */
async function deviceSize(layers: Layer[], opener: LayerOpener, signal?: AbortSignal): Promise<number> {
  for (const { location } of layers.toReversed()) {
    await using layer = await OpenLayer.open(await opener.open(location, signal), { signal });
    if (layer.size > 0) return layer.size;
  }
  return 0;
}
