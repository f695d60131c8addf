import { ImageError } from "../errors.ts";
import type { ImageOptions } from "../image.ts";
import type { LayerLocation } from "../location.ts";
import { algorithmOf, type Bytes, type Content } from "../oci/content.ts";
import { LayoutWriter } from "../oci/layout.ts";
import { formatImageReference, type ImageReference } from "../reference.ts";
import { refuseFileIfRestricted, resolveAccess } from "../registry/access.ts";

export interface OutgoingBlob extends Content {
  readonly location?: LayerLocation;
  /** A wrong digest throws before the end is seen. */
  bytes(signal?: AbortSignal): Bytes;
}

/** Where an image goes. It is there once its manifest is. */
export interface Destination {
  has(content: Content): Promise<boolean>;
  addBlob(blob: OutgoingBlob): Promise<void>;
  /** Gives its digest. */
  addManifest(bytes: Uint8Array): Promise<string>;
  /** Adds a manifest that has no tag, where a collector needs one. */
  addReferrer?(bytes: Uint8Array): Promise<unknown>;
}

export async function openDestination(
  reference: ImageReference,
  options: Omit<ImageOptions, "platform">,
  cleanup: AsyncDisposableStack,
): Promise<Destination> {
  const { signal } = options;
  refuseFileIfRestricted(reference, options.access);
  const refuse = (mend: string): ImageError =>
    new ImageError("IMAGE_BAD_REFERENCE", `Cannot write to ${formatImageReference(reference)}: ${mend}.`);
  if (reference.transport === "oci") {
    const layout = await LayoutWriter.open(reference.path);
    return {
      has: (content) => layout.has(content),
      addBlob: async (blob) => void (await layout.addBlob(blob.bytes(signal), algorithmOf(blob.digest), signal)),
      addManifest: (bytes) => layout.addManifest(bytes, reference.tag),
    };
  }
  if (reference.transport !== "docker") throw refuse("a destination is docker://REF or oci:DIR[:TAG]");
  if (reference.digest) throw refuse("the digest follows from what is written, so give a tag");
  const { Transport } = await import("../registry/transport.ts");
  const { Pusher } = await import("../registry/push.ts");
  const name = { ...reference, access: resolveAccess(reference.registry, options.access) };
  const pusher = new Pusher(cleanup.use(new Transport()), name, { ...options.retry, signal });
  return {
    has: (content) => pusher.has(content),
    addBlob({ location, ...blob }) {
      const isNeighbour = location?.type === "registry" && location.registry === reference.registry;
      return pusher.addBlob(blob, () => blob.bytes(signal), isNeighbour ? location.repository : undefined);
    },
    addManifest: (bytes) => pusher.addManifest(bytes, reference.tag),
    addReferrer: (bytes) => pusher.addManifest(bytes, undefined),
  };
}
