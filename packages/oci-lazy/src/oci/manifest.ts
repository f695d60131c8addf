import { z } from "zod";
import { ImageError } from "../errors.ts";
import type { ImageConfig } from "../image.ts";
import { digestSchema } from "../location.ts";
import type { Content } from "./content.ts";

export const MEDIA_TYPES = {
  index: "application/vnd.oci.image.index.v1+json",
  manifest: "application/vnd.oci.image.manifest.v1+json",
  config: "application/vnd.oci.image.config.v1+json",
  layer: "application/vnd.oci.image.layer.v1.tar",
  dockerIndex: "application/vnd.docker.distribution.manifest.list.v2+json",
  dockerManifest: "application/vnd.docker.distribution.manifest.v2+json",
  dockerConfig: "application/vnd.docker.container.image.v1+json",
} as const;

export const MANIFEST_SIZE_MAX = 4 * 2 ** 20;
export const CONFIG_SIZE_MAX = 16 * 2 ** 20;
export const TAG_ANNOTATION = "org.opencontainers.image.ref.name";
export const CHUNKS_ANNOTATION = "dev.varve.chunk-digests";
const OVERLAYBD = "containerd.io/snapshot/overlaybd/";

const annotationsSchema = z.record(z.string(), z.string()).nullish();
const platformFields = { os: z.string().nullish(), architecture: z.string().nullish(), variant: z.string().nullish() };

const descriptorSchema = z.looseObject({
  mediaType: z.string().optional(),
  digest: digestSchema,
  size: z.int().nonnegative(),
  annotations: annotationsSchema,
  platform: z.looseObject(platformFields).nullish(),
});

export const indexSchema = z.looseObject({
  manifests: z
    .array(descriptorSchema)
    .nullable()
    .transform((list) => list ?? []),
});

export const manifestSchema = z.looseObject({
  config: descriptorSchema,
  layers: z
    .array(descriptorSchema)
    .nullish()
    .transform((list) => list ?? []),
  annotations: annotationsSchema,
});

const words = z.array(z.string()).nullish();

export const configSchema = z.looseObject({
  ...platformFields,
  config: z
    .looseObject({
      Env: words,
      User: z.string().nullish(),
      WorkingDir: z.string().nullish(),
      Entrypoint: words,
      Cmd: words,
    })
    .nullish(),
  rootfs: z.looseObject({ diff_ids: z.array(digestSchema).nullish() }),
  history: z.array(z.looseObject({ empty_layer: z.boolean().nullish() })).nullish(),
});

export type Descriptor = z.infer<typeof descriptorSchema>;
/** An image's config as OCI defines it, with every field that it came with. */
export type ConfigDocument = z.infer<typeof configSchema>;

export function processConfig({ config }: ConfigDocument): ImageConfig {
  return {
    env: config?.Env ?? [],
    user: config?.User ?? "",
    workingDir: config?.WorkingDir ?? "",
    entrypoint: config?.Entrypoint ?? [],
    cmd: config?.Cmd ?? [],
  };
}

export function configDocument(config: Partial<ImageConfig>, platform: object): ConfigDocument {
  const listed = (list: readonly string[] | undefined): string[] | undefined => (list?.length ? [...list] : undefined);
  return {
    ...platform,
    config: {
      Env: listed(config.env),
      User: config.user || undefined,
      WorkingDir: config.workingDir || undefined,
      Entrypoint: listed(config.entrypoint),
      Cmd: listed(config.cmd),
    },
    rootfs: { type: "layers", diff_ids: [] },
  };
}

export type LayerKind = "tar" | "overlaybd" | "trace";

export function layerKind(layer: Descriptor, image: string): LayerKind {
  const annotations = layer.annotations ?? {};
  const unsupported = (what: string, mend: string): ImageError =>
    new ImageError("IMAGE_UNSUPPORTED", `${image} is ${what}, which Varve does not read. ${mend}`);
  const isTurbo =
    /turbo|fastoci/.test(annotations[`${OVERLAYBD}version`] ?? "") ||
    Object.keys(annotations).some((key) => key.startsWith(OVERLAYBD) && /turbo-oci|fastoci/.test(key));
  if (isTurbo) throw unsupported("a turboOCI image", "Use the image that it was made from.");
  if (layer.mediaType?.endsWith("+encrypted")) throw unsupported("encrypted", "Decrypt it with skopeo.");
  if (annotations[`${OVERLAYBD}acceleration-layer`] === "yes") return "trace";
  if (!annotations[`${OVERLAYBD}blob-digest`] && !/overlaybd|zfile/.test(layer.mediaType ?? "")) return "tar";
  if ((annotations[`${OVERLAYBD}blob-digest`] ?? layer.digest) !== layer.digest) {
    throw unsupported("an overlaybd image whose layers point at other blobs", "Convert the original image again.");
  }
  if ((annotations[`${OVERLAYBD}blob-fs-type`] ?? "ext4") !== "ext4") {
    throw unsupported("an overlaybd image of a file system other than ext4", "Convert the original image again.");
  }
  return "overlaybd";
}

export function overlaybdDescriptor({ digest, size }: Content, kind: "overlaybd" | "trace", seal?: string): Descriptor {
  const annotations = {
    ...(kind === "trace" && { [`${OVERLAYBD}acceleration-layer`]: "yes" }),
    [`${OVERLAYBD}blob-digest`]: digest,
    [`${OVERLAYBD}blob-size`]: String(size),
    [`${OVERLAYBD}version`]: "0.1.0",
    ...(seal && { [CHUNKS_ANNOTATION]: seal }),
  };
  return { mediaType: MEDIA_TYPES.layer, digest, size, annotations };
}
