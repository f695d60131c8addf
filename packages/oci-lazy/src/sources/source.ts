import { parseSeal } from "@varve/overlaybd/internal";
import { ImageError } from "../errors.ts";
import type { LayerLocation } from "../location.ts";
import { type Bytes, type Content, collect, parseJson, verified } from "../oci/content.ts";
import {
  CHUNKS_ANNOTATION,
  CONFIG_SIZE_MAX,
  type ConfigDocument,
  configSchema,
  type Descriptor,
  indexSchema,
  layerKind,
  MANIFEST_SIZE_MAX,
  MEDIA_TYPES,
  manifestSchema,
} from "../oci/manifest.ts";
import { chooseManifest, type Platform, suits, wrongPlatform } from "../oci/platform.ts";

/** overlaybd's limit. Docker's is 127. */
export const LAYERS_MAX = 255;
const INDEX_DEPTH_MAX = 8;

export interface SourceLayer extends Content {
  /** The digest of its tar, uncompressed. */
  readonly diffId: string;
  /** Where it can be read in place. */
  readonly location?: LayerLocation;
  /** The blob as it is stored. A wrong digest throws before the end is seen. */
  bytes(signal?: AbortSignal): Bytes;
}

/** The image of one platform, wherever it is kept. */
export interface SourceImage {
  readonly name: string;
  /** Of its manifest. */
  readonly digest: string;
  readonly format: "oci" | "overlaybd";
  readonly config: ConfigDocument;
  readonly annotations?: Readonly<Record<string, string>>;
  /** Bottom first, without the acceleration layer. */
  readonly layers: readonly SourceLayer[];
  readonly accelerationLayer?: SourceLayer;
}

/** A place that holds blobs by digest. What it gives is not yet verified. */
export interface BlobStore {
  manifest(content: Content): Bytes | Promise<Bytes>;
  blob(content: Content, signal?: AbortSignal): Bytes;
  locate?(content: Content & { readonly chunks?: string }): LayerLocation;
}

export interface Lookup {
  /** Of the image, for errors. */
  readonly name: string;
  readonly platform: Platform;
  readonly signal?: AbortSignal;
}

export async function readManifest(store: BlobStore, content: Content, name: string): Promise<Buffer> {
  return collect(verified(await store.manifest(content), content, name), MANIFEST_SIZE_MAX, `A manifest of ${name}`);
}

/** Goes from a manifest or an index, which has been verified, to the image for a platform. */
export async function resolveImage(
  store: BlobStore,
  top: { digest: string; bytes: Buffer },
  lookup: Lookup,
): Promise<SourceImage> {
  const { name, platform, signal } = lookup;
  const what = `The manifest of ${name}`;
  let { digest, bytes } = top;
  for (let depth = 0; ; depth++) {
    const shape = parseJson(indexSchema.partial(), bytes, what);
    if (shape.schemaVersion === 1) {
      throw new ImageError("IMAGE_UNSUPPORTED", `${name} has Docker's retired first schema. Copy it with skopeo.`);
    }
    if (!shape.manifests || shape.config) break;
    if (depth === INDEX_DEPTH_MAX)
      throw new ImageError("IMAGE_LIMIT", `${name} nests over ${INDEX_DEPTH_MAX} indexes.`);
    const chosen = chooseManifest(shape.manifests, platform, name);
    digest = chosen.digest;
    bytes = await readManifest(store, chosen, name);
  }
  const manifest = parseJson(manifestSchema, bytes, what);
  const configTypes: (string | undefined)[] = [
    MEDIA_TYPES.config,
    MEDIA_TYPES.dockerConfig,
    "application/octet-stream",
  ];
  if (manifest.config.mediaType && !configTypes.includes(manifest.config.mediaType)) {
    throw new ImageError("IMAGE_UNSUPPORTED", `${name} is an artifact of another kind, not a container image.`);
  }
  const checked = (blob: Content, signal?: AbortSignal): Bytes => verified(store.blob(blob, signal), blob, name);
  const config = await readConfig(checked(manifest.config, signal), manifest.layers.length, lookup);
  const layers = manifest.layers.map((layer, index): SourceLayer => {
    const content = { digest: layer.digest, size: layer.size };
    const diffId = config.rootfs.diff_ids?.[index] ?? "";
    const chunks = layer.annotations?.[CHUNKS_ANNOTATION];
    const location = store.locate?.(parseSeal(chunks, layer.size) ? { ...content, chunks } : content);
    return { ...content, diffId, location, bytes: (signal) => checked(content, signal) };
  });
  const { format, accelerated } = classify(manifest.layers, name);
  const accelerationLayer = accelerated ? layers.pop() : undefined;
  return { name, digest, format, config, annotations: manifest.annotations ?? undefined, layers, accelerationLayer };
}

export async function readConfig(
  bytes: Bytes,
  layerCount: number,
  { name, platform }: Lookup,
): Promise<ConfigDocument> {
  const what = `The config of ${name}`;
  const config = parseJson(configSchema, await collect(bytes, CONFIG_SIZE_MAX, what), what);
  if (!suits(config, platform)) throw wrongPlatform(name, platform, [config]);
  if (layerCount > LAYERS_MAX) {
    throw new ImageError("IMAGE_LIMIT", `${name} has ${layerCount} layers, over the limit of ${LAYERS_MAX}.`);
  }
  const listed = config.rootfs.diff_ids?.length ?? 0;
  if (listed !== layerCount)
    throw new ImageError("IMAGE_INVALID", `${what} lists ${listed} layers, not ${layerCount}.`);
  return config;
}

function classify(layers: Descriptor[], name: string): { format: SourceImage["format"]; accelerated: boolean } {
  const kinds = layers.map((layer) => layerKind(layer, name));
  const accelerated = kinds.at(-1) === "trace";
  if (accelerated) kinds.pop();
  if (kinds.every((kind) => kind === "tar")) return { format: "oci", accelerated };
  if (kinds.every((kind) => kind === "overlaybd")) return { format: "overlaybd", accelerated };
  const message = `${name} mixes overlaybd layers with ordinary ones. Build it on the original base, and convert that.`;
  throw new ImageError("IMAGE_UNSUPPORTED", message);
}
