import { readSync } from "node:fs";
import { LayerWriter, type WrittenLayer } from "@varve/overlaybd";
import { ImageError } from "../errors.ts";
import { ScratchDevice } from "../ext4/scratch-device.ts";
import type { Device } from "../ext4/volume.ts";
import { WritableVolume } from "../ext4/writable-volume.ts";
import { exitIfOrphaned } from "../jobs/channel.ts";
import type { ConvertRequest } from "../jobs/protocol.ts";
import { algorithmOf, Meter } from "../oci/content.ts";
import { type TarInput, TarReader } from "../tar/reader.ts";
import { applyLayer } from "./apply.ts";

const BUFFER_SIZE = 2 ** 20;
/** Spelt out, because other settings would give other digests. */
const COMPRESSION = { algorithm: "zstd", level: 3, blockSize: 4096 } as const;

/** Applies the tar on standard input to the device below, and writes the blocks that changed as a layer. */
export async function convertLayer(request: ConvertRequest, below: Device | undefined): Promise<WrittenLayer> {
  const { uuid, parentUuid, output, diffId } = request;
  using device = new ScratchDevice(`${output}.blocks`, below);
  const volume = below
    ? WritableVolume.open(device)
    : WritableVolume.format(device, request.initialGroups, Buffer.from(uuid.replaceAll("-", ""), "hex"));
  const input = new StandardInput(algorithmOf(diffId), request.tarSizeMax);
  const tar = new TarReader(input);
  applyLayer(volume, tar, () => input.checkSize(tar.position + tar.remaining));
  const digest = input.finish();
  if (digest !== diffId) {
    throw new ImageError(
      "IMAGE_DIGEST_MISMATCH",
      `digest mismatch: it unpacks to ${digest}, but the config says ${diffId}`,
    );
  }

  const size = volume.finish(request.groupsMin);
  const options = { size, uuid, parentUuid, compression: COMPRESSION, tar: true, sync: false };
  await using writer = await LayerWriter.create(output, options);
  for (const { position, bytes } of device.changes(Buffer.allocUnsafe(BUFFER_SIZE))) {
    exitIfOrphaned();
    await writer.write(position, bytes);
  }
  return await writer.finish();
}

/** Hashes and counts all that it reads. */
class StandardInput implements TarInput {
  readonly #meter: Meter;
  readonly #sizeMax: number;
  readonly #buffer = Buffer.allocUnsafe(BUFFER_SIZE);
  #start = 0;
  #end = 0;

  constructor(algorithm: string, sizeMax: number) {
    this.#meter = new Meter(algorithm);
    this.#sizeMax = sizeMax;
  }

  read(target: Uint8Array | undefined, offset: number, length: number): number {
    let done = 0;
    while (done < length && (this.#start < this.#end || this.#refill())) {
      const count = Math.min(length - done, this.#end - this.#start);
      if (target) this.#buffer.copy(target, offset + done, this.#start, this.#start + count);
      this.#start += count;
      done += count;
    }
    return done;
  }

  skip(length: number): number {
    return this.read(undefined, 0, length);
  }

  checkSize(size: number): void {
    if (size <= this.#sizeMax) return;
    throw new ImageError("IMAGE_LIMIT", `it expands past the limit of ${this.#sizeMax} bytes for one layer`);
  }

  /** Reads to the end, and gives the digest. */
  finish(): string {
    this.skip(Infinity);
    return this.#meter.digest;
  }

  #refill(): boolean {
    this.#start = 0;
    this.#end = readSync(0, this.#buffer);
    this.#meter.add(this.#buffer.subarray(0, this.#end));
    this.checkSize(this.#meter.size);
    return this.#end > 0;
  }
}
