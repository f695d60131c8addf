import { alignedBuffer } from "@varve/native";
import { invalidArgument } from "./errors.ts";
import { LocalFile } from "./io/local-file.ts";
import { LayerWriter, type OutputOptions, type WrittenLayer } from "./layer-writer.ts";
import { SECTOR } from "./limits.ts";
import type { WorkOptions } from "./tasks.ts";

const CHUNK_BYTES = 2 * 1024 * 1024;
/** Each costs two entries, and this many fit in what a fragmented writer has left, whatever the device's size. */
const LONG_HOLES_MAX = 150_000;

/** Makes a layer of a raw disk image. Holes and pages of zeros become zeroed entries, until those run short. */
export async function packRawImage(
  raw: string,
  path: string,
  options: OutputOptions & WorkOptions = {},
): Promise<WrittenLayer> {
  await using image = await LocalFile.open(raw, "r");
  const { size } = image;
  if (size % SECTOR !== 0) {
    throw invalidArgument(
      `${raw} has ${size} bytes, and a disk has whole sectors. Pad it with 'truncate -s %${SECTOR}'.`,
    );
  }
  await using writer = await LayerWriter.create(path, { ...options, size });
  const buffer = alignedBuffer(CHUNK_BYTES);
  let position = 0;
  for (const extent of image.dataExtents()) {
    const holeEnd = Math.min(Math.max(position, extent.position - (extent.position % SECTOR)), size);
    const start = writer.fragmented && holeEnd - position < size / LONG_HOLES_MAX ? position : holeEnd;
    const end = Math.min(Math.ceil((extent.position + extent.length) / SECTOR) * SECTOR, size);
    await writer.writeZeroes(position, start - position);
    for (position = start; position < end; ) {
      const length = Math.min(CHUNK_BYTES, end - position);
      await image.read(position, length, buffer, 0, options.signal);
      await writer.write(position, buffer.subarray(0, length));
      position += length;
      options.onProgress?.(position, size);
    }
  }
  await writer.writeZeroes(position, size - position);
  return await writer.finish();
}
