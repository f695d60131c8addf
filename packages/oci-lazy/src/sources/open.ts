import type { ImageOptions } from "../image.ts";
import { parsePlatform } from "../oci/platform.ts";
import { formatImageReference, parseImageReference } from "../reference.ts";
import { refuseFileIfRestricted } from "../registry/access.ts";
import { archiveFiles, directoryFiles } from "./files.ts";
import { dockerArchiveImage, layoutImage } from "./local.ts";
import type { SourceImage } from "./source.ts";

/** Reads an image's manifest and config. Its layers can be read until `cleanup` is disposed of. */
export async function openSource(
  source: string,
  options: ImageOptions,
  cleanup: AsyncDisposableStack,
): Promise<SourceImage> {
  const { signal } = options;
  signal?.throwIfAborted();
  const reference = parseImageReference(source);
  refuseFileIfRestricted(reference, options.access);
  const lookup = { name: formatImageReference(reference), platform: parsePlatform(options.platform), signal };
  if (reference.transport === "docker") {
    const { registryImage } = await import("./registry.ts");
    return registryImage(reference, lookup, options, cleanup);
  }
  const { transport, path, tag } = reference;
  const files = transport === "oci" ? await directoryFiles(path) : await archiveFiles(path, cleanup, signal);
  return transport === "docker-archive" ? dockerArchiveImage(files, tag, lookup) : layoutImage(files, tag, lookup);
}
