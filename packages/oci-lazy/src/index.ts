export type { Aspect, FileChange } from "./diff/change.ts";
export { type DiffOptions, diffStacks } from "./diff/diff.ts";
export { DirectoryLayerStore } from "./directory-store.ts";
export { ImageError, type ImageErrorCode } from "./errors.ts";
export { type ExportOptions, exportImage } from "./export.ts";
export { type FormatOptions, formatLayer } from "./format.ts";
export type { ImageConfig, ImageOptions, ImageProgress, PreparedImage, PrepareOptions } from "./image.ts";
export { type ImageDescription, inspectImage } from "./inspect.ts";
export type { Layer, LayerFile, LayerStore } from "./layer-store.ts";
export { LayerOpener, type WarmOptions } from "./lazy/opener.ts";
export {
  type LayerLocation,
  layerIdentity,
  layerLocationSchema,
  type RegistryAccess,
  TABLE_SUFFIX,
  withoutSecrets,
} from "./location.ts";
export { decompressed } from "./oci/compression.ts";
export { type LayoutImage, writeOciLayout } from "./oci/layout.ts";
export {
  PEER_PATH,
  type PeerLayer,
  type PeerQuestion,
  type PeerSettings,
  type PeerStatistics,
  peerQuestionSchema,
  peerRequestSchema,
  peerSettingsSchema,
} from "./peers/protocol.ts";
export { prepareImage } from "./prepare.ts";
export {
  type ConvertOptions,
  convertImage,
  type PublishedImage,
  publishImage,
  type StackImage,
} from "./publish/publish.ts";
export { type ImageReference, parseImageReference } from "./reference.ts";
export { resolveAccess } from "./registry/access.ts";
export { findCredentials } from "./registry/credentials.ts";
