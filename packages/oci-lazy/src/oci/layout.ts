import { mkdir, open, readdir, stat, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { lock } from "@varve/native";
import { ifExists } from "@varve/native/portable";
import { ImageError } from "../errors.ts";
import type { ImageConfig } from "../image.ts";
import { decompressed, detectCompression, MAGIC_SIZE } from "./compression.ts";
import {
  algorithmOf,
  type Bytes,
  type Content,
  collect,
  drain,
  fileBytes,
  hexOf,
  Meter,
  parseJson,
} from "./content.ts";
import { draftOf, renameDurably, writeDurably } from "./files.ts";
import { configDocument, type Descriptor, indexSchema, MEDIA_TYPES, TAG_ANNOTATION } from "./manifest.ts";
import { parsePlatform } from "./platform.ts";

/** An index lists every image of a layout, so it may be far larger than a manifest. */
export const LAYOUT_INDEX_SIZE_MAX = 256 * 2 ** 20;
const OWN_NAMES = /^(blobs|oci-layout|index\.json|lost\+found|\..*)$/;

export function blobName(digest: string): string {
  return `blobs/${algorithmOf(digest)}/${hexOf(digest)}`;
}

/** Adds to an OCI layout. An image is there once its tag is, and several processes may add at once. */
export class LayoutWriter {
  readonly directory: string;

  private constructor(directory: string) {
    this.directory = directory;
  }

  /** Makes the directory if it is missing, and refuses one that holds something else. */
  static async open(directory: string): Promise<LayoutWriter> {
    await mkdir(directory, { recursive: true });
    const names = await readdir(directory);
    if (!names.includes("oci-layout") && !names.every((name) => OWN_NAMES.test(name))) {
      const message = `${directory} holds files and is not an OCI layout. Name a layout, or an empty or new directory.`;
      throw new ImageError("IMAGE_LOCAL", message);
    }
    return new LayoutWriter(directory);
  }

  async has({ digest, size }: Content): Promise<boolean> {
    return (await ifExists(stat(join(this.directory, blobName(digest)))))?.size === size;
  }

  async addBlob(bytes: Bytes, algorithm?: string, signal?: AbortSignal): Promise<Content> {
    await using draft = draftOf(join(this.directory, "blob"));
    const meter = new Meter(algorithm);
    await writeFile(draft.path, meter.pass(bytes), { signal });
    const path = join(this.directory, blobName(meter.digest));
    await mkdir(dirname(path), { recursive: true });
    await renameDurably(draft.path, path);
    return { digest: meter.digest, size: meter.size };
  }

  /** Lists a manifest, in place of the one that had this tag or, without a tag, of those that had none. */
  async addManifest(bytes: Uint8Array, tag: string | undefined): Promise<string> {
    const content = await this.addBlob([bytes]);
    await using directory = await open(this.directory, "r");
    await lock(directory.fd);
    const path = join(this.directory, "index.json");
    const stored = await ifExists(collect(fileBytes(path), LAYOUT_INDEX_SIZE_MAX, path));
    const index = stored ? parseJson(indexSchema, stored, path) : { manifests: [] };
    const entry = {
      mediaType: MEDIA_TYPES.manifest,
      ...content,
      ...(tag && { annotations: { [TAG_ANNOTATION]: tag } }),
    };
    const others = index.manifests.filter(({ annotations }) => annotations?.[TAG_ANNOTATION] !== tag);
    await writeDurably(join(this.directory, "oci-layout"), JSON.stringify({ imageLayoutVersion: "1.0.0" }));
    await writeDurably(path, JSON.stringify({ schemaVersion: 2, ...index, manifests: [...others, entry] }));
    return content.digest;
  }
}

export interface LayoutImage {
  /** Bottom first. Each is a tar, plain or compressed with gzip or zstd, as a file's path or as a stream. */
  readonly layers: readonly (string | Bytes)[];
  readonly config?: Partial<ImageConfig>;
  readonly tag?: string;
  /** `OS/ARCHITECTURE[/VARIANT]`. By default this machine's. */
  readonly platform?: string;
}

/** Adds an ordinary image to an OCI layout, which is made if missing. Gives the digest of its manifest. */
export async function writeOciLayout(directory: string, image: LayoutImage): Promise<string> {
  const layout = await LayoutWriter.open(directory);
  const layers: Descriptor[] = [];
  const diffIds: string[] = [];
  for (const layer of image.layers) {
    const content = await layout.addBlob(typeof layer === "string" ? fileBytes(layer) : layer);
    const path = join(directory, blobName(content.digest));
    const compression = detectCompression(await collect(fileBytes(path, 0, MAGIC_SIZE), MAGIC_SIZE, path), path);
    const tar = compression === "none" ? undefined : new Meter();
    if (tar) await drain(tar.pass(decompressed(fileBytes(path), path)));
    layers.push({ mediaType: tar ? `${MEDIA_TYPES.layer}+${compression}` : MEDIA_TYPES.layer, ...content });
    diffIds.push((tar ?? content).digest);
  }
  const document = configDocument(image.config ?? {}, parsePlatform(image.platform));
  document.rootfs.diff_ids = diffIds;
  const config = { mediaType: MEDIA_TYPES.config, ...(await layout.addBlob([Buffer.from(JSON.stringify(document))])) };
  const manifest = { schemaVersion: 2, mediaType: MEDIA_TYPES.manifest, config, layers };
  return layout.addManifest(Buffer.from(JSON.stringify(manifest)), image.tag);
}
