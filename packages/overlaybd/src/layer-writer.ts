import { leadingRun } from "@varve/native";
import { closed, invalidArgument, OverlaybdError } from "./errors.ts";
import { ExtentBuilder } from "./extents/extents.ts";
import { FileSink, type Sink } from "./io/file-sink.ts";
import {
  checkAligned,
  checkDeviceSize,
  checkWithin,
  DEVICE_BYTES_MAX,
  FILE_SECTORS_MAX,
  LAYER_ENTRIES_MAX,
  PAGE,
  SECTOR,
} from "./limits.ts";
import { ENTRY_BYTES, encodeEntries } from "./lsmt/entries.ts";
import { checkIdentity, encodeHeader, FIRST_DATA_SECTOR, Flag, type Identity } from "./lsmt/header.ts";
import { INDEX_PAGE_ENTRIES } from "./lsmt/sealed-index.ts";
import { TAR_HEADER_BYTES, tarFooter, tarHeader } from "./tar.ts";
import { type CompressionOptions, compressionSettings, ZFileSink } from "./zfile/sink.ts";

/** Upstream cuts long writes here too. It keeps pages whole. */
export const DATA_ENTRY_SECTORS_MAX = 16320;
/** The padding counts against the limit. */
export const COMMITTED_ENTRIES_MAX = LAYER_ENTRIES_MAX - (LAYER_ENTRIES_MAX % INDEX_PAGE_ENTRIES);
/** Past this many entries zeros are stored as data, which leaves room for the longest device. */
const ZERO_SEARCH_ENTRIES_MAX = 400_000;

/** How a layer's file is made. The same content and options give the same bytes, with the same libzstd or liblz4. */
export interface OutputOptions extends Identity {
  /** By default zstd at level 3, in blocks of 4 KiB with checksums. `false` stores the data as it is. */
  readonly compression?: CompressionOptions | false;
  /** Wraps the layer in a tar archive, as registries expect. */
  readonly tar?: boolean;
  /** `false` skips the digest, which takes a pass over the file. */
  readonly digest?: boolean;
  /** `false` leaves it to the caller to make the file durable. */
  readonly sync?: boolean;
  readonly signal?: AbortSignal;
}

export interface LayerWriterOptions extends OutputOptions {
  /** The size of the device, in bytes. */
  readonly size: number;
}

export interface WrittenLayer {
  /** Of the file, in bytes. */
  readonly size: number;
  /** `sha256:` and 64 hex digits, or empty if it was skipped. */
  readonly digest: string;
}

/**
 * Writes a layer in one pass, from ranges in ascending order and whole sectors. Await each call before the next.
 * Nothing appears at the path before `finish`, and disposing of an unfinished writer leaves nothing behind.
 */
export class LayerWriter implements AsyncDisposable {
  readonly #path: string;
  readonly #options: LayerWriterOptions;
  readonly #file: FileSink;
  readonly #sink: Sink;
  readonly #extents = new ExtentBuilder();
  #slot = FIRST_DATA_SECTOR;
  #end = 0;
  #endMax: number;
  #zeroSearchEntriesMax = ZERO_SEARCH_ENTRIES_MAX;
  #state: "ready" | "busy" | "ended" = "ready";

  private constructor(path: string, options: LayerWriterOptions, file: FileSink, sink: Sink) {
    this.#path = path;
    this.#options = options;
    this.#file = file;
    this.#sink = sink;
    this.#endMax = options.size;
  }

  static async create(path: string, options: LayerWriterOptions): Promise<LayerWriter> {
    checkDeviceSize(options.size);
    checkIdentity(options);
    const settings = options.compression === false ? undefined : compressionSettings(options.compression ?? {});
    options.signal?.throwIfAborted();
    await using undo = new AsyncDisposableStack();
    const file = undo.use(await FileSink.create(path));
    if (options.tar) await file.append(Buffer.alloc(TAR_HEADER_BYTES));
    const sink = settings ? await ZFileSink.start(file, settings) : file;
    await sink.append(
      encodeHeader({ ...options, flags: Flag.header | Flag.data | Flag.sealed, indexPosition: 0, entries: 0 }),
    );
    undo.move();
    return new LayerWriter(path, options, file, sink);
  }

  /** @internal Prepares to copy other layers, whose entries may lie past their size and show under a larger layer. */
  expectEntries(entries: number): void {
    this.#endMax = DEVICE_BYTES_MAX;
    this.#zeroSearchEntriesMax = COMMITTED_ENTRIES_MAX - entries - 2;
  }

  /** @internal Whether entries have run so short that zeros among the data are stored as data. */
  get fragmented(): boolean {
    return this.#extents.count >= this.#zeroSearchEntriesMax;
  }

  /** Aligned pages of zeros become zeroed entries. `data` may be reused once the promise has settled. */
  write(position: number, data: Uint8Array): Promise<void> {
    return this.writeMany([position, data.length], data);
  }

  /** Many writes at the cost of one. `ranges` holds pairs of a position and a length, whose bytes fill `data` in order. */
  async writeMany(ranges: ArrayLike<number>, data: Uint8Array): Promise<void> {
    this.#begin(ranges, data.length);
    await this.#finishing(async () => {
      for (const part of this.#mapData(ranges, data)) {
        this.#options.signal?.throwIfAborted();
        await this.#sink.append(part);
      }
    });
  }

  /** Makes a range read as zeros, whatever the layers below hold. */
  async writeZeroes(position: number, length: number): Promise<void> {
    this.#begin([position, length], length);
    await this.#finishing(async () => this.#map(position, length, true));
  }

  async finish(): Promise<WrittenLayer> {
    this.#begin([], 0);
    this.#state = "ended";
    const { tar, digest = true, sync = true, signal } = this.#options;
    const index = encodeEntries(this.#extents.finish(), INDEX_PAGE_ENTRIES);
    const fields = {
      flags: Flag.data | Flag.sealed,
      indexPosition: this.#slot * SECTOR,
      entries: index.length / ENTRY_BYTES,
    };
    await this.#sink.append(index);
    await this.#sink.append(encodeHeader({ ...this.#options, ...fields }));
    if (this.#sink instanceof ZFileSink) await this.#sink.finish();
    if (tar) {
      const payloadBytes = this.#file.size - TAR_HEADER_BYTES;
      await this.#file.append(tarFooter(payloadBytes));
      await this.#file.overwrite(0, tarHeader(payloadBytes));
    }
    const written = { size: this.#file.size, digest: digest ? await this.#file.digest(signal) : "" };
    signal?.throwIfAborted();
    await this.#file.publish(sync);
    return written;
  }

  #begin(ranges: ArrayLike<number>, bytes: number): void {
    if (this.#state === "ended") throw closed(`the writer of ${this.#path}`);
    if (this.#state === "busy") throw invalidArgument("Await each call to a layer writer before the next.");
    this.#options.signal?.throwIfAborted();
    let end = this.#end;
    let total = 0;
    for (let i = 0; i < ranges.length; i += 2) {
      checkWithin("the device", ranges[i], ranges[i + 1], this.#endMax);
      checkAligned(ranges[i], ranges[i + 1]);
      if (ranges[i] < end)
        throw invalidArgument(`A layer is written in order, and byte ${ranges[i]} comes before ${end}.`);
      end = ranges[i] + ranges[i + 1];
      total += ranges[i + 1];
    }
    if (total !== bytes) throw invalidArgument(`The ranges add up to ${total} bytes, but ${bytes} were given.`);
    this.#end = end;
    this.#state = "busy";
  }

  /** A failure part way leaves a gap in the file, so it ends the writer. */
  async #finishing(work: () => Promise<void>): Promise<void> {
    try {
      await work();
      if (this.#state === "busy") this.#state = "ready";
    } catch (error) {
      this.#state = "ended";
      throw error;
    }
  }

  /** Adds the ranges to the index, and gives the parts of `data` to store. */
  *#mapData(ranges: ArrayLike<number>, data: Uint8Array): Generator<Uint8Array> {
    let partStart = 0;
    let offset = 0;
    for (let i = 0; i < ranges.length; i += 2) {
      for (let position = ranges[i], end = position + ranges[i + 1]; position < end; ) {
        const run = this.fragmented
          ? end - position
          : leadingRun(data, offset, end - position, PAGE, PAGE - (position % PAGE));
        const length = Math.abs(run);
        this.#map(position, length, run < 0);
        if (run < 0) {
          if (offset > partStart) yield data.subarray(partStart, offset);
          partStart = offset + length;
        }
        position += length;
        offset += length;
      }
    }
    if (offset > partStart) yield data.subarray(partStart, offset);
  }

  #map(position: number, length: number, zeroed: boolean): void {
    this.#extents.pushRun(
      position / SECTOR,
      length / SECTOR,
      this.#slot,
      zeroed,
      zeroed ? undefined : DATA_ENTRY_SECTORS_MAX,
    );
    if (!zeroed) this.#slot += length / SECTOR;
    if (this.#extents.count <= COMMITTED_ENTRIES_MAX && this.#slot <= FILE_SECTORS_MAX) return;
    throw new OverlaybdError(
      "OVERLAYBD_LIMIT",
      `${this.#path} would pass a layer's limit of ${COMMITTED_ENTRIES_MAX} ranges or 2 TiB. Write the rest to a second layer.`,
    );
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#state = "ended";
    await this.#file[Symbol.asyncDispose]();
  }
}
