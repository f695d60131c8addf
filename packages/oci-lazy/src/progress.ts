import type { ImageOptions, ImageProgress } from "./image.ts";
import type { Bytes } from "./oci/content.ts";

export async function* withProgress(
  bytes: Bytes,
  progress: Omit<ImageProgress, "doneBytes">,
  onProgress: ImageOptions["onProgress"],
): AsyncGenerator<Uint8Array> {
  let doneBytes = 0;
  for await (const piece of bytes) {
    doneBytes += piece.length;
    onProgress?.({ ...progress, doneBytes });
    yield piece;
  }
}
