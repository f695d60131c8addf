import { streamRange } from "@varve/overlaybd/internal";
import type { ImageOptions } from "../image.ts";
import { digestOf } from "../oci/content.ts";
import type { RegistryReference } from "../reference.ts";
import { resolveAccess } from "../registry/access.ts";
import { Repository } from "../registry/repository.ts";
import { Transport } from "../registry/transport.ts";
import { type BlobStore, type Lookup, resolveImage, type SourceImage } from "./source.ts";

export async function registryImage(
  reference: RegistryReference,
  lookup: Lookup,
  options: ImageOptions,
  cleanup: AsyncDisposableStack,
): Promise<SourceImage> {
  const { registry, repository } = reference;
  const place = { registry, repository, access: resolveAccess(registry, options.access) };
  const client = new Repository(cleanup.use(new Transport()), place);
  const policy = { ...options.retry, signal: options.signal };
  const store: BlobStore = {
    manifest: async ({ digest }) => [await client.manifest(digest, lookup.name, policy)],
    blob: (content, signal) => streamRange(client.blob(content), 0, content.size, { ...policy, signal }),
    locate: (content) => ({ type: "registry", ...place, ...content }),
  };
  const bytes = await client.manifest(reference.digest ?? reference.tag ?? "latest", lookup.name, policy);
  return resolveImage(store, { digest: reference.digest ?? digestOf(bytes), bytes }, lookup);
}
