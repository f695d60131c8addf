import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { convertLayers } from "../convert/convert.ts";
import { DirectoryLayerStore } from "../directory-store.ts";
import type { ImageConfig, ImageOptions, PrepareOptions } from "../image.ts";
import type { Layer, LayerStore } from "../layer-store.ts";
import { LayerOpener } from "../lazy/opener.ts";
import type { RegistryAccess } from "../location.ts";
import { contentOf } from "../oci/content.ts";
import { configDocument } from "../oci/manifest.ts";
import { parsePlatform } from "../oci/platform.ts";
import { refuseSizeOfConverted, traceOf } from "../prepare.ts";
import { parseImageReference } from "../reference.ts";
import { openSource } from "../sources/open.ts";
import { EMPTY_CONFIG } from "./chunk-tables.ts";
import { openDestination } from "./destination.ts";
import { outgoingLayer, writeImage } from "./write-image.ts";

export interface PublishedImage {
  /** Of the manifest that was written. */
  readonly digest: string;
}

export interface StackImage {
  /** Bottom first. */
  readonly layers: readonly Layer[];
  readonly config: Partial<ImageConfig>;
  /** An overlaybd prefetch trace of these layers. */
  readonly trace?: Uint8Array;
}

/** Publishes a stack as an overlaybd image, to `docker://REF` or `oci:DIR[:TAG]`. Its layers are copied as they are. */
export async function publishImage(
  image: StackImage,
  destination: string,
  options: ImageOptions = {},
): Promise<PublishedImage> {
  await using cleanup = new AsyncDisposableStack();
  const config = configDocument(image.config, parsePlatform(options.platform));
  const target = await openDestination(parseImageReference(destination), options, cleanup);
  const opener = cleanup.use(new LayerOpener());
  const layers = image.layers.map((layer) => outgoingLayer(layer, opener));
  return { digest: await writeImage(target, { layers, config, trace: image.trace }, options) };
}

export interface ConvertOptions extends Omit<PrepareOptions, "store" | "opener"> {
  /** By default a layout is its own store, and layers for a registry are not kept. */
  readonly store?: LayerStore;
  /** For the destination, as `access` is for the source. */
  readonly destinationAccess?: RegistryAccess;
  /** A prefetch trace to store with the image, in place of any that it has. */
  readonly trace?: Uint8Array;
}

/**
 * Converts an image to an overlaybd image, at `docker://REF` or `oci:DIR[:TAG]`. One that already is such an image is
 * copied, so converting it onto itself with `trace` stores the trace.
 */
export async function convertImage(
  source: string,
  destination: string,
  options: ConvertOptions = {},
): Promise<PublishedImage> {
  await using cleanup = new AsyncDisposableStack();
  const reference = parseImageReference(destination);
  const image = await openSource(source, options, cleanup);
  refuseSizeOfConverted(image, options.diskSize);
  const target = await openDestination(reference, { ...options, access: options.destinationAccess }, cleanup);
  const { config, annotations } = image;
  const trace = options.trace ?? (await traceOf(image, options.signal));
  if (image.format === "overlaybd") {
    return { digest: await writeImage(target, { layers: image.layers, config, annotations, trace }, options) };
  }

  // A wrong name or login should show before a long conversion, not after it.
  await target.has(contentOf(EMPTY_CONFIG));
  const scratch = async (): Promise<string> =>
    cleanup.use(await mkdtempDisposable(join(tmpdir(), "varve-layers-"))).path;
  const store =
    options.store ?? new DirectoryLayerStore(reference.transport === "oci" ? reference.path : await scratch());
  const opener = cleanup.use(new LayerOpener());
  const layers = (await convertLayers(image, opener, { ...options, store })).map((layer) =>
    outgoingLayer(layer, opener),
  );
  return { digest: await writeImage(target, { layers, config, annotations, trace }, options) };
}
