import { availableParallelism } from "node:os";
import { type Algorithm, BlockCodec, type CompressionSettings, crc32c } from "@varve/native";
import { attempt, invalidArgument } from "../errors.ts";
import type { FileSink, Sink } from "../io/file-sink.ts";
import { BLOCK_CHECKSUM_SEED, encodeZFileHeader, ZFILE_HEADER_BYTES, ZFileFlag } from "./header.ts";

// Upstream cannot read back a 64 KiB block that does not shrink.
const BLOCK_SIZES = [4096, 8192, 16384, 32768];
const LEVEL_MAX = 22;
const THREADS_MAX = 256;
const BATCH_BYTES_PER_THREAD = 512 * 1024;
const BATCHES_IN_FLIGHT = 2;

export interface CompressionOptions {
  /** By default zstd. */
  readonly algorithm?: Algorithm;
  /** For zstd: 1 to 22, by default 3. */
  readonly level?: number;
  /** 4 (the default), 8, 16 or 32 KiB, in bytes. Larger blocks shrink more, and make small reads slower. */
  readonly blockSize?: number;
  /** By default one for each core. The output does not depend on it. */
  readonly threads?: number;
}

type Settings = CompressionSettings & { readonly algorithm: Algorithm };

export function compressionSettings(options: CompressionOptions): Settings {
  const {
    algorithm = "zstd",
    level = 3,
    blockSize = 4096,
    threads = Math.min(availableParallelism(), THREADS_MAX),
  } = options;
  const between = (value: number, max: number): boolean => Number.isInteger(value) && value >= 1 && value <= max;
  if (algorithm !== "zstd" && algorithm !== "lz4")
    throw invalidArgument(`Compress with zstd or lz4, not ${algorithm}.`);
  if (!between(level, LEVEL_MAX)) throw invalidArgument(`The level runs from 1 to ${LEVEL_MAX}, not to ${level}.`);
  if (!between(threads, THREADS_MAX)) throw invalidArgument(`Use 1 to ${THREADS_MAX} threads, not ${threads}.`);
  if (!BLOCK_SIZES.includes(blockSize)) throw invalidArgument(`A block is 4, 8, 16 or 32 KiB, not ${blockSize} bytes.`);
  return { algorithm, level, blockSize, threads };
}

interface Batch {
  readonly plain: Buffer;
  readonly stored: Buffer;
}

/** Compresses a stream into a ZFile. Batches are compressed on other threads while the caller fills the next. */
export class ZFileSink implements Sink {
  readonly #file: FileSink;
  readonly #start: number;
  readonly #settings: Settings;
  readonly #codec: BlockCodec;
  readonly #lengths: Uint32Array[] = [];
  readonly #inFlight: { batch: Batch; storedBytes: Promise<number> }[] = [];
  #batch: Batch;
  #filled = 0;
  #originalSize = 0;

  private constructor(file: FileSink, settings: Settings) {
    this.#file = file;
    this.#start = file.size;
    this.#settings = settings;
    this.#codec = new BlockCodec(settings.algorithm, BLOCK_CHECKSUM_SEED);
    this.#batch = this.#newBatch();
  }

  static async start(file: FileSink, settings: Settings): Promise<ZFileSink> {
    const sink = new ZFileSink(file, settings);
    await file.append(Buffer.alloc(ZFILE_HEADER_BYTES));
    return sink;
  }

  async append(bytes: Uint8Array): Promise<void> {
    for (let done = 0; done < bytes.length; ) {
      const count = Math.min(bytes.length - done, this.#batch.plain.length - this.#filled);
      this.#batch.plain.set(bytes.subarray(done, done + count), this.#filled);
      this.#filled += count;
      done += count;
      if (this.#filled < this.#batch.plain.length) return;
      this.#compressBatch();
      this.#batch = this.#inFlight.length > BATCHES_IN_FLIGHT ? await this.#storeOldest() : this.#newBatch();
    }
  }

  async finish(): Promise<void> {
    this.#compressBatch();
    while (this.#inFlight.length > 0) await this.#storeOldest();
    const indexPosition = this.#file.size - this.#start;
    let indexChecksum = 0;
    for (const lengths of this.#lengths) {
      const bytes = new Uint8Array(lengths.buffer);
      indexChecksum = crc32c(indexChecksum, bytes);
      await this.#file.append(bytes);
    }
    const originalSize = this.#originalSize;
    const blocks = Math.ceil(originalSize / this.#settings.blockSize);
    const fields = { ...this.#settings, checksums: true, indexPosition, indexChecksum, blocks, originalSize };
    const flags = ZFileFlag.data | ZFileFlag.checksums;
    await this.#file.append(encodeZFileHeader({ ...fields, flags: flags | ZFileFlag.sealed }));
    // A complete header spares a remote reader the request for the trailer.
    const header = encodeZFileHeader({ ...fields, flags: flags | ZFileFlag.header | ZFileFlag.overwritten });
    await this.#file.overwrite(this.#start, header);
  }

  #newBatch(): Batch {
    const { threads, blockSize } = this.#settings;
    const bytes = threads * BATCH_BYTES_PER_THREAD;
    return {
      plain: Buffer.allocUnsafeSlow(bytes),
      stored: Buffer.allocUnsafeSlow((bytes / blockSize) * BlockCodec.storedSizeMax(blockSize)),
    };
  }

  #compressBatch(): void {
    const batch = this.#batch;
    const lengths = new Uint32Array(Math.ceil(this.#filled / this.#settings.blockSize));
    const compressing = this.#codec.compress(
      batch.plain.subarray(0, this.#filled),
      batch.stored,
      lengths,
      this.#settings,
    );
    const storedBytes = attempt("compress", compressing);
    // It is awaited later, or never if the layer is abandoned.
    storedBytes.catch(() => {});
    this.#inFlight.push({ batch, storedBytes });
    this.#lengths.push(lengths);
    this.#originalSize += this.#filled;
    this.#filled = 0;
  }

  async #storeOldest(): Promise<Batch> {
    const [{ batch, storedBytes }] = this.#inFlight.splice(0, 1);
    await this.#file.append(batch.stored.subarray(0, await storedBytes));
    return batch;
  }
}
