import { join, resolve } from "node:path";
import { codeOf } from "@varve/native/portable";
import { Layer as OpenLayer, Stack } from "@varve/overlaybd";
import { ImageError } from "../errors.ts";
import { GROUP_SIZE, GROUPS_MAX } from "../ext4/geometry.ts";
import type { PrepareOptions } from "../image.ts";
import type { ConvertRequest } from "../jobs/protocol.ts";
import { runJob } from "../jobs/run.ts";
import type { Layer, LayerFile } from "../layer-store.ts";
import type { LayerOpener } from "../lazy/opener.ts";
import { decompressed } from "../oci/compression.ts";
import { type Content, digestOf, drain, hexOf } from "../oci/content.ts";
import { withProgress } from "../progress.ts";
import type { SourceImage, SourceLayer } from "../sources/source.ts";

/** Part of every key. Raise it when a source would convert to other bytes, so that old and new layers never mix. */
const CONVERSION_VERSION = 1;
const DEFAULT_GROUPS = (64 * 2 ** 30) / GROUP_SIZE;
const LAYER_SIZE_MAX = 128 * 2 ** 30;

/** An image with no layers still needs a file system. */
const EMPTY_LAYER: SourceLayer = { digest: digestOf(""), diffId: digestOf(""), size: 0, bytes: () => [] };

/** Gives one overlaybd layer for each tar layer, and converts only those that the store lacks. */
export async function convertLayers(
  image: SourceImage,
  opener: LayerOpener,
  options: PrepareOptions,
): Promise<Layer[]> {
  const { store, signal } = options;
  const groups = groupsFor(options.diskSize);
  // A larger disk is the top layer's doing alone, so that every size shares the layers below.
  const initialGroups = Math.min(groups, DEFAULT_GROUPS);
  const sources = image.layers.length > 0 ? image.layers : [EMPTY_LAYER];
  await using cleanup = new AsyncDisposableStack();
  const layers: Layer[] = [];
  const opened: OpenLayer[] = [];
  let chainId: string | undefined;

  async function openBelow(): Promise<Stack> {
    for (const { location } of layers.slice(opened.length)) {
      opened.push(cleanup.use(await OpenLayer.open(await opener.open(location, signal), { signal })));
    }
    return Stack.open(opened, { signal });
  }

  for (const [index, source] of sources.entries()) {
    const parentUuid = chainId && uuidOf(chainId);
    chainId = chainId ? digestOf(`${chainId} ${source.diffId}`) : source.diffId;
    const settings = {
      uuid: uuidOf(chainId),
      parentUuid,
      diffId: source.diffId,
      initialGroups,
      groupsMin: index === sources.length - 1 ? groups : initialGroups,
      tarSizeMax: options.layerSizeMax ?? LAYER_SIZE_MAX,
    };
    // Equal chains can give unequal bytes with another libzstd or libext2fs, and a layer fits only its own lower one.
    const key = digestOf(
      [CONVERSION_VERSION, chainId, initialGroups, settings.groupsMin, layers.at(-1)?.digest].join(),
    );
    const produce = async (directory: string): Promise<LayerFile> => {
      await using below = index > 0 ? await openBelow() : undefined;
      const request = { kind: "convert", ...settings, output: resolve(join(directory, "layer")) } as const;
      return await convertOne(source, request, below, `layer ${index + 1} of ${sources.length}`, image.name, options);
    };
    layers.push(await store.obtain(hexOf(key), produce, signal));
  }
  return layers;
}

async function convertOne(
  source: SourceLayer,
  request: ConvertRequest,
  below: Stack | undefined,
  which: string,
  image: string,
  { signal, onProgress }: PrepareOptions,
): Promise<LayerFile> {
  const progress = { label: `Converting ${which}`, totalBytes: source.size };
  try {
    const [written] = await Array.fromAsync(
      runJob<Content>({
        request,
        failure: `Cannot convert ${which} of ${image}`,
        devices: below ? [below] : [],
        input: (signal) => decompressed(withProgress(source.bytes(signal), progress, onProgress), `${image}: ${which}`),
        signal,
      }),
    );
    return { ...written, path: request.output };
  } catch (error) {
    // Damage trips a decoder long before the digest is known. If the digest is wrong, that is the cause to name.
    if (codeOf(error) === "IMAGE_INVALID") await drain(source.bytes(signal));
    throw error;
  }
}

function groupsFor(diskSize: number | undefined): number {
  const groups = diskSize === undefined ? DEFAULT_GROUPS : Math.ceil(diskSize / GROUP_SIZE);
  if (groups >= 1 && groups <= GROUPS_MAX) return groups;
  throw new ImageError("IMAGE_LIMIT", `A disk's size must be above 0 and at most 2 TiB, not ${diskSize} bytes.`);
}

function uuidOf(chainId: string): string {
  return hexOf(chainId).replace(/^(.{8})(.{4})(.{4})(.{4})(.{12}).*/, "$1-$2-$3-$4-$5");
}
