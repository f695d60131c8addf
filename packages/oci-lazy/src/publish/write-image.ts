import { parseTrace } from "@varve/overlaybd";
import type { ChunkDigests } from "@varve/overlaybd/internal";
import { ImageError } from "../errors.ts";
import type { ImageOptions } from "../image.ts";
import type { Layer } from "../layer-store.ts";
import type { LayerOpener } from "../lazy/opener.ts";
import { accelerationLayer } from "../oci/acceleration.ts";
import { contentOf, verified } from "../oci/content.ts";
import { type ConfigDocument, MEDIA_TYPES, overlaybdDescriptor } from "../oci/manifest.ts";
import { withProgress } from "../progress.ts";
import { LAYERS_MAX } from "../sources/source.ts";
import { chunkDigestsOf, EMPTY_CONFIG, tablesManifest } from "./chunk-tables.ts";
import type { Destination, OutgoingBlob } from "./destination.ts";

const CONCURRENT_BLOBS = 4;

export interface OutgoingImage {
  readonly layers: readonly OutgoingBlob[];
  readonly config: ConfigDocument;
  readonly annotations?: Readonly<Record<string, string>>;
  readonly trace?: Uint8Array;
}

export function outgoingLayer(layer: Layer, opener: LayerOpener): OutgoingBlob {
  return {
    ...layer,
    bytes: (signal) => verified(opener.stream(layer.location, signal), layer, "The layer to publish"),
  };
}

/** Writes a standard overlaybd image, and gives its manifest's digest. Blobs that are there already are skipped. */
export async function writeImage(
  destination: Destination,
  image: OutgoingImage,
  { onProgress, signal }: ImageOptions,
): Promise<string> {
  const { layers, annotations, trace } = image;
  if (layers.length === 0 || layers.length + (trace ? 1 : 0) > LAYERS_MAX) {
    throw new ImageError("IMAGE_LIMIT", `An image has 1 to ${LAYERS_MAX} layers, its trace included.`);
  }
  if (trace && parseTrace(trace).some(({ layer }) => layer >= layers.length)) {
    throw new ImageError("IMAGE_INVALID", `The trace is of another image: it reads above layer ${layers.length}.`);
  }
  const traces = trace ? [inMemory(await accelerationLayer(trace))] : [];
  const digests: (ChunkDigests | undefined)[] = [];
  for (const layer of layers) digests.push(await chunkDigestsOf(layer, signal));
  const tables = digests.flatMap((it) => (it ? inMemory(it.table) : []));
  const referred = tables.length > 0 && destination.addReferrer ? [inMemory(EMPTY_CONFIG)] : [];
  const descriptors = [
    ...layers.map((layer, at) => overlaybdDescriptor(layer, "overlaybd", digests[at]?.seal)),
    ...traces.map((layer) => overlaybdDescriptor(layer, "trace")),
  ];
  const config = inMemory(
    json(
      withLayers(
        image.config,
        descriptors.map(({ digest }) => digest),
      ),
    ),
  );

  const queue = [
    ...new Map([...layers, ...traces, ...tables, ...referred, config].map((blob) => [blob.digest, blob])).values(),
  ];
  const totalBytes = queue.reduce((sum, { size }) => sum + size, 0);
  const sent = new Map<string, number>();
  const report = (digest: string, bytes: number): void => {
    const doneBytes = sent
      .set(digest, bytes)
      .values()
      .reduce((sum, count) => sum + count, 0);
    onProgress?.({ label: "Writing the image", doneBytes, totalBytes });
  };
  const work = async (): Promise<void> => {
    for (let blob = queue.shift(); blob; blob = queue.shift()) {
      const { digest, size, bytes } = blob;
      const counted: OutgoingBlob["bytes"] = (signal) =>
        withProgress(bytes(signal), { label: "", totalBytes: size }, ({ doneBytes }) => report(digest, doneBytes));
      if (!(await destination.has(blob))) await destination.addBlob({ ...blob, bytes: counted });
      report(digest, size);
    }
  };
  const failures: unknown[] = [];
  const stop = (error: unknown): void => {
    failures.push(error);
    queue.length = 0;
  };
  await Promise.all(Array.from({ length: CONCURRENT_BLOBS }, () => work().catch(stop)));
  if (failures.length > 0) throw failures[0];

  const manifest = json({
    schemaVersion: 2,
    mediaType: MEDIA_TYPES.manifest,
    config: { mediaType: MEDIA_TYPES.config, digest: config.digest, size: config.size },
    layers: descriptors,
    annotations,
  });
  // A registry may refuse artifacts. If it then collects the tables, the layers come from it and not from peers.
  if (tables.length > 0)
    await destination.addReferrer?.(json(tablesManifest(contentOf(manifest), tables))).catch(() => undefined);
  return destination.addManifest(manifest);
}

/** Tools refuse a history that accounts for another number of layers than there are. */
function withLayers(config: ConfigDocument, diffIds: string[]): ConfigDocument {
  const lacking = diffIds.length - (config.history?.filter((step) => !step.empty_layer).length ?? 0);
  const added = Array.from({ length: lacking }, () => ({ created_by: "varve" }));
  const history = config.history && lacking >= 0 ? [...config.history, ...added] : undefined;
  return { ...config, rootfs: { ...config.rootfs, type: "layers", diff_ids: diffIds }, history };
}

function inMemory(bytes: Buffer): OutgoingBlob {
  return { ...contentOf(bytes), bytes: () => [bytes] };
}

function json(value: unknown): Buffer {
  return Buffer.from(JSON.stringify(value));
}
