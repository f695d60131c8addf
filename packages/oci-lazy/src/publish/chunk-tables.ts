import { type ChunkDigests, digestChunks, parseSeal, takesChunkDigests } from "@varve/overlaybd/internal";
import { LayerOpener } from "../lazy/opener.ts";
import { tableLocation } from "../location.ts";
import { type Content, collect, contentOf, verified } from "../oci/content.ts";
import { MEDIA_TYPES } from "../oci/manifest.ts";
import type { OutgoingBlob } from "./destination.ts";

const TABLE_TYPE = "application/vnd.varve.chunk-digests.v1";
export const EMPTY_CONFIG = Buffer.from("{}");

/** Takes the digests that a layer has already, or else reads it whole. */
export async function chunkDigestsOf(layer: OutgoingBlob, signal?: AbortSignal): Promise<ChunkDigests | undefined> {
  if (!takesChunkDigests(layer.size)) return undefined;
  return (await recorded(layer, signal).catch(() => undefined)) ?? digestChunks(layer.bytes(signal));
}

async function recorded({ location }: OutgoingBlob, signal?: AbortSignal): Promise<ChunkDigests | undefined> {
  if (!location || location.type === "file" || !location.chunks) return undefined;
  const seal = parseSeal(location.chunks, location.size);
  if (!seal) return undefined;
  await using opener = new LayerOpener();
  const what = "A layer's chunk digests";
  const bytes = verified(opener.stream(tableLocation(location, seal), signal), seal, what);
  return { seal: location.chunks, table: await collect(bytes, seal.size, what) };
}

/** An artifact that refers to an image and lists its tables, so that a registry's collector keeps them. */
export function tablesManifest(image: Content, tables: readonly Content[]): object {
  return {
    schemaVersion: 2,
    mediaType: MEDIA_TYPES.manifest,
    artifactType: TABLE_TYPE,
    config: { mediaType: "application/vnd.oci.empty.v1+json", ...contentOf(EMPTY_CONFIG) },
    layers: tables.map(({ digest, size }) => ({ mediaType: TABLE_TYPE, digest, size })),
    subject: { mediaType: MEDIA_TYPES.manifest, ...image },
  };
}
