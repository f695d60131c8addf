import type { ImageConfig, ImageOptions } from "./image.ts";
import type { LayerLocation } from "./location.ts";
import { processConfig } from "./oci/manifest.ts";
import { formatPlatform } from "./oci/platform.ts";
import { traceOf } from "./prepare.ts";
import { openSource } from "./sources/open.ts";

export interface ImageDescription {
  /** In full, such as `docker://docker.io/library/debian:latest`. */
  readonly name: string;
  /** Of the manifest for the chosen platform. */
  readonly digest: string;
  /** An `overlaybd` image starts lazily as it is. An `oci` one is converted first. */
  readonly format: "oci" | "overlaybd";
  readonly platform: string;
  readonly config: ImageConfig;
  /** Bottom first. Those in a registry have a location. */
  readonly layers: readonly { readonly digest: string; readonly size: number; readonly location?: LayerLocation }[];
  readonly trace?: Uint8Array;
}

/** Describes an image from its manifest, config and trace. It fetches no layer. */
export async function inspectImage(source: string, options: ImageOptions = {}): Promise<ImageDescription> {
  await using cleanup = new AsyncDisposableStack();
  const image = await openSource(source, options, cleanup);
  const trace = await traceOf(image, options.signal);
  return {
    name: image.name,
    digest: image.digest,
    format: image.format,
    platform: formatPlatform(image.config),
    config: processConfig(image.config),
    layers: image.layers.map(({ digest, size, location }) => ({ digest, size, ...(location && { location }) })),
    ...(trace && { trace }),
  };
}
