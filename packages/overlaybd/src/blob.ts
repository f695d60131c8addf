import type { ByteSource } from "./byte-source.ts";
import { corrupt } from "./errors.ts";
import { readBytes, refetchingOnDamage, Slice } from "./io/sources.ts";
import { findTarPayload } from "./tar.ts";
import { isTurboOciArchive, SNIFF_BYTES, turboOciRefusal } from "./turbo-oci.ts";
import { isZFile, ZFILE_HEADER_BYTES } from "./zfile/header.ts";
import { readZFileLayout, type ZFileLayout, ZFileSource } from "./zfile/source.ts";

/** The two optional encodings around a layer, as data that threads can share. */
export interface Encodings {
  readonly tar?: { readonly position: number; readonly length: number };
  readonly zfile?: ZFileLayout;
}

export function unwrapped(blob: ByteSource, { tar }: Encodings): ByteSource {
  return tar ? new Slice(blob, tar.position, tar.length, `${blob.name} (tar member at byte ${tar.position})`) : blob;
}

/** The bytes inside the encodings. Disposing of the blob closes them. */
export function decoded(blob: ByteSource, encodings: Encodings): ByteSource {
  const payload = unwrapped(blob, encodings);
  return encodings.zfile ? new ZFileSource(payload, encodings.zfile) : payload;
}

/** Finds the encodings by content, outermost first. */
export async function readEncodings(blob: ByteSource, signal?: AbortSignal): Promise<Encodings> {
  const headBytes = Math.min(blob.size, SNIFF_BYTES);
  const tar = await refetchingOnDamage(blob, 0, headBytes, async () => {
    const head = await readBytes(blob, 0, headBytes, signal);
    if (isTurboOciArchive(head)) throw turboOciRefusal(blob.name);
    if (head.length < ZFILE_HEADER_BYTES)
      throw corrupt(blob.name, blob.size, "it is too short to be an overlaybd layer");
    return findTarPayload(blob, head, signal);
  });
  const payload = unwrapped(blob, { tar });
  const compressed =
    payload.size >= ZFILE_HEADER_BYTES && isZFile(await readBytes(payload, 0, ZFILE_HEADER_BYTES, signal));
  return { tar, zfile: compressed ? await readZFileLayout(payload, signal) : undefined };
}
