import { createHash } from "node:crypto";
import { alignedBuffer } from "@varve/native";
import { unwrapped } from "./blob.ts";
import type { ByteSource } from "./byte-source.ts";
import { corrupt } from "./errors.ts";
import { HEADER_BYTES, readHeader } from "./lsmt/header.ts";
import { type LayerInput, openLayers } from "./stack.ts";
import { nextTurn, type WorkOptions } from "./tasks.ts";
import { ZFILE_HEADER_BYTES } from "./zfile/header.ts";
import { readZFileTrailer } from "./zfile/source.ts";

const CHUNK_BYTES = 1024 * 1024;

export interface VerifiedLayer {
  /** Of the whole blob. For a layer without checksums, only comparing this with a known value shows damaged data. */
  readonly digest: string;
  /** Whether the data was checked against checksums. */
  readonly checksums: boolean;
}

/** Checks every structure and checksum of a layer, and reads every byte. It rejects at the first damage. */
export async function verifyLayer(input: LayerInput, { signal, onProgress }: WorkOptions = {}): Promise<VerifiedLayer> {
  await using holds = new AsyncDisposableStack();
  const [layer] = await openLayers([input], holds, { signal });
  const { blob, stream } = layer;
  const { encodings, header: trailer } = layer.share();
  await layer.readIndex(signal, true);
  // Reading needs only one of each pair of a header and a trailer.
  if (layer.kind === "committed") {
    const header = await readHeader(stream, signal);
    if (header.size !== 0 && header.size !== trailer.size) {
      throw corrupt(stream.name, stream.size - HEADER_BYTES, "its trailer and its header disagree on the size");
    }
  }
  if (encodings.zfile) {
    const payload = unwrapped(blob, encodings);
    const { indexPosition, originalSize } = await readZFileTrailer(payload, signal);
    const { header } = encodings.zfile;
    if (indexPosition !== header.indexPosition || originalSize !== header.originalSize) {
      throw corrupt(payload.name, payload.size - ZFILE_HEADER_BYTES, "its ZFile trailer and header disagree");
    }
  }

  const buffer = alignedBuffer(CHUNK_BYTES);
  const totalBytes = blob.size + (encodings.zfile ? stream.size : 0);
  let doneBytes = 0;
  const scan = async (source: ByteSource, use?: (chunk: Buffer) => void): Promise<void> => {
    for (let position = 0; position < source.size; position += CHUNK_BYTES) {
      const length = Math.min(CHUNK_BYTES, source.size - position);
      if (!source.tryRead(position, length, buffer, 0)) await source.read(position, length, buffer, 0, signal);
      use?.(buffer.subarray(0, length));
      doneBytes += length;
      onProgress?.(doneBytes, totalBytes);
      await nextTurn(signal);
    }
  };
  if (encodings.zfile) await scan(stream);
  const hash = createHash("sha256");
  await scan(blob, (chunk) => hash.update(chunk));
  return { digest: `sha256:${hash.digest("hex")}`, checksums: layer.compression?.checksums ?? false };
}
