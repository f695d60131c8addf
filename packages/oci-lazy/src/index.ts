export type { ImageConfig, ImageOptions, ImageProgress, PreparedImage, PrepareOptions } from "./image.ts";
export type { Layer, LayerFile, LayerStore } from "./layer-store.ts";
export { type LayerLocation, layerLocationSchema, type RegistryAccess, withoutSecrets } from "./location.ts";
