import { z } from "zod";
import { ImageError, quoted } from "../errors.ts";
import { type Content, collect, digestOf, parseJson } from "../oci/content.ts";
import { blobName, LAYOUT_INDEX_SIZE_MAX } from "../oci/layout.ts";
import { CONFIG_SIZE_MAX, type Descriptor, indexSchema, MANIFEST_SIZE_MAX, TAG_ANNOTATION } from "../oci/manifest.ts";
import { chooseManifest } from "../oci/platform.ts";
import { formatImageReference, parseRegistryReference } from "../reference.ts";
import { bytesOf, type Files } from "./files.ts";
import { type Lookup, readConfig, readManifest, resolveImage, type SourceImage, type SourceLayer } from "./source.ts";

const NAMES_SHOWN_MAX = 20;

const dockerManifestSchema = z.array(
  z.object({ Config: z.string(), RepoTags: z.array(z.string()).nullish(), Layers: z.array(z.string()).nullish() }),
);

/** An image of an OCI layout, in a directory or an archive. */
export async function layoutImage(files: Files, tag: string | undefined, lookup: Lookup): Promise<SourceImage> {
  const { name } = lookup;
  const index = await files.find("index.json");
  if (!index) {
    const hint = (await files.find("manifest.json")) ? " If 'docker save' made it, name it with docker-archive:." : "";
    throw new ImageError("IMAGE_NOT_FOUND", `${name} was not found: there is no OCI layout's index.json.${hint}`);
  }
  const what = `The index of ${name}`;
  const { manifests } = parseJson(indexSchema, await collect(index.bytes(), LAYOUT_INDEX_SIZE_MAX, what), what);
  const entries = entriesFor(manifests, tag, name);
  const entry = entries.length === 1 ? entries[0] : chooseManifest(entries, lookup.platform, name);
  const blob = ({ digest }: Content) => bytesOf(files, blobName(digest), name);
  const store = { blob, manifest: blob };
  return resolveImage(store, { digest: entry.digest, bytes: await readManifest(store, entry, name) }, lookup);
}

/** Several entries can make one image, if each is for another platform. */
function entriesFor(manifests: Descriptor[], tag: string | undefined, name: string): Descriptor[] {
  const tagOf = (entry: Descriptor): string | undefined => entry.annotations?.[TAG_ANNOTATION];
  const tags = [...new Set(manifests.map(tagOf))];
  const named = manifests.filter((entry) => tagOf(entry) === tag || entry.digest === tag);
  if (named.length > 0) return named;
  if (tag === undefined && tags.length === 1) return manifests;
  throw noSuchImage(
    name,
    tag,
    tags.filter((it) => it !== undefined),
  );
}

/** An image of what `docker save` writes. */
export async function dockerArchiveImage(files: Files, tag: string | undefined, lookup: Lookup): Promise<SourceImage> {
  const { name } = lookup;
  const list = await files.find("manifest.json");
  if (!list) {
    const hint = (await files.find("index.json")) ? " It is an OCI layout: name it with oci-archive:." : "";
    throw new ImageError("IMAGE_NOT_FOUND", `${name} was not found: the archive has no manifest.json.${hint}`);
  }
  const what = `The manifest of ${name}`;
  const images = parseJson(dockerManifestSchema, await collect(list.bytes(), MANIFEST_SIZE_MAX, what), what);
  const full = (reference: string): string => formatImageReference(parseRegistryReference(reference));
  const image = /^@\d+$/.test(tag ?? "")
    ? images[Number(tag?.slice(1))]
    : images.find(({ RepoTags }) => (tag ? RepoTags?.map(full).includes(full(tag)) : images.length === 1));
  if (!image)
    throw noSuchImage(
      name,
      tag,
      images.flatMap(({ RepoTags }, at) => (RepoTags?.length ? RepoTags : `@${at}`)),
    );

  const configBytes = await collect(bytesOf(files, image.Config, name), CONFIG_SIZE_MAX, `The config of ${name}`);
  const digest = digestOf(configBytes);
  const stated = /(?:^|[/:])([0-9a-f]{64})(?:\.json)?$/.exec(image.Config);
  if (stated && digest !== `sha256:${stated[1]}`) {
    throw new ImageError("IMAGE_DIGEST_MISMATCH", `${name}: digest mismatch: its config is damaged.`);
  }
  const config = await readConfig([configBytes], image.Layers?.length ?? 0, lookup);
  const layers: SourceLayer[] = [];
  for (const [index, path] of (image.Layers ?? []).entries()) {
    // The archive gives no digest of the stored bytes. Conversion checks the diff ID.
    const diffId = config.rootfs.diff_ids?.[index] ?? "";
    const size = (await files.find(path))?.size ?? 0;
    layers.push({ digest: diffId, diffId, size, bytes: () => bytesOf(files, path, name) });
  }
  // There is no manifest to have a digest, so the image's ID stands in.
  return { name, digest, format: "oci", config, layers };
}

function noSuchImage(name: string, tag: string | undefined, tags: string[]): ImageError {
  const shown = tags.slice(0, NAMES_SHOWN_MAX).map(quoted).join(", ") + (tags.length > NAMES_SHOWN_MAX ? ", …" : "");
  if (tag === undefined && tags.length > 0) {
    return new ImageError("IMAGE_BAD_REFERENCE", `${name} holds several images. Add a colon and one of: ${shown}.`);
  }
  return new ImageError("IMAGE_NOT_FOUND", `${name} was not found. The tags there: ${shown || "none"}.`);
}
