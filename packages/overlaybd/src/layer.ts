import { decoded, type Encodings, readEncodings } from "./blob.ts";
import type { ByteSource } from "./byte-source.ts";
import { corrupt, invalidArgument, OverlaybdError } from "./errors.ts";
import { type Extent, type Extents, joinedExtents } from "./extents/extents.ts";
import { openFile } from "./io/local-file.ts";
import { readBytes, refetchingOnDamage } from "./io/sources.ts";
import { DEVICE_BYTES_MAX } from "./limits.ts";
import { Flag, HEADER_BYTES, type Header, type Identity, isLsmt, readHeader } from "./lsmt/header.ts";
import { readLogHeader } from "./lsmt/log.ts";
import { readSealedIndex, readTrailer } from "./lsmt/sealed-index.ts";
import { readLoggedIndex, readSparseIndex } from "./lsmt/unsealed.ts";
import { References } from "./references.ts";
import { holdIdleUpper } from "./upper/idle.ts";
import { UPPER_TAG } from "./upper/names.ts";
import type { Compression } from "./zfile/header.ts";
import { ZFileSource } from "./zfile/source.ts";

/**
 * A layer's path or bytes, or the two files of a writable layer that nothing is writing. A `ByteSource` given here is
 * disposed of with the layer, or at once if opening fails.
 */
export type LayerSource =
  string | ByteSource | { readonly data: string | ByteSource; readonly index: string | ByteSource };

export type LayerKind = "committed" | "sealed" | "append-only" | "hybrid" | "sparse";

/** What opening a layer found, to be posted to another thread of this process. Its fields are private. */
export interface SharedLayer {
  /** @internal */
  readonly blobSize: number;
  /** @internal */
  readonly encodings: Encodings;
  /** @internal */
  readonly kind: LayerKind;
  /** @internal */
  readonly header: Header;
}

export interface OpenLayerOptions {
  readonly signal?: AbortSignal;
  /** From `share` on another thread's layer of the same bytes. Opening then reads nothing. */
  readonly shared?: SharedLayer;
}

/** What a writable layer has beside its data file. */
interface Logs {
  readonly log?: ByteSource;
  readonly journal?: ByteSource;
}

async function describe(blob: ByteSource, { log, journal }: Logs, signal?: AbortSignal): Promise<SharedLayer> {
  // All else that opening needs is near the end. A source with a cache fetches that while the head is on its way.
  const tail = readBytes(blob, Math.max(blob.size - 1, 0), Math.min(blob.size, 1), signal).catch(() => {});
  await using _ = { [Symbol.asyncDispose]: async () => void (await tail) };
  const encodings = log ? {} : await readEncodings(blob, signal);
  const stream = decoded(blob, encodings);
  const found = (kind: LayerKind, header: Header): SharedLayer => ({ blobSize: blob.size, encodings, kind, header });
  if (!isLsmt(await readBytes(stream, 0, Math.min(stream.size, HEADER_BYTES), signal))) {
    throw corrupt(stream.name, 0, "it does not start as an overlaybd layer does, and may be another kind of file");
  }
  const header = await readHeader(stream, signal);
  const { flags } = header;
  if (!(flags & Flag.data)) throw invalidArgument(`${blob.name} is an index file. Give it with its data file.`);
  if (flags & Flag.sparse && flags & Flag.hybrid)
    throw corrupt(stream.name, 28, "it claims to be both sparse and hybrid");
  if (flags & Flag.sealed && log)
    throw invalidArgument(`${log.name} is not the index file of ${blob.name}, which needs none.`);
  if (flags & Flag.sealed) return found("committed", await readTrailer(stream, signal));
  // Whatever ends a writable layer is a guest's data, even if it looks like a trailer.
  if (flags & Flag.sparse && (log || stream.size === HEADER_BYTES + header.size)) return found("sparse", header);
  if (log) {
    const logHeader = await readLogHeader(log, signal);
    if (logHeader.uuid !== header.uuid) throw invalidArgument(`${log.name} is not the index file of ${blob.name}.`);
    // Growth reaches the index file only with a flush.
    return found(
      flags & Flag.hybrid ? "hybrid" : "append-only",
      journal ? header : { ...header, size: logHeader.size },
    );
  }
  if (!(flags & Flag.sparse) && !isLsmt(await readBytes(stream, stream.size - HEADER_BYTES, HEADER_BYTES, signal))) {
    throw new OverlaybdError(
      "OVERLAYBD_NOT_SEALED",
      `${blob.name} has no trailer at byte ${stream.size - HEADER_BYTES}. Either it is cut short, or it is a writable layer, which needs its index file.`,
    );
  }
  return found("sealed", await readTrailer(stream, signal));
}

/** One immutable layer. It stays open until it is disposed of and no stack uses it. */
export class Layer implements Identity, AsyncDisposable {
  readonly name: string;
  readonly kind: LayerKind;
  /** The size of the device, in bytes. */
  readonly size: number;
  readonly blobSize: number;
  readonly uuid?: string;
  readonly parentUuid?: string;
  readonly userTag?: string;
  /** Whether the blob is wrapped in a tar archive. */
  readonly tar: boolean;
  readonly compression?: Compression;
  /** @internal */
  readonly blob: ByteSource;
  /** @internal The LSMT file inside the blob. */
  readonly stream: ByteSource;
  /** @internal */
  readonly references: References;
  readonly #description: SharedLayer;
  readonly #logs: Logs;

  /** @internal */
  constructor(blob: ByteSource, description: SharedLayer, files: AsyncDisposable, logs: Logs = {}) {
    const { header, encodings } = description;
    this.name = blob.name;
    this.kind = description.kind;
    this.size = header.size;
    this.blobSize = blob.size;
    this.uuid = header.uuid;
    this.parentUuid = header.parentUuid;
    this.userTag = header.userTag;
    this.tar = encodings.tar !== undefined;
    this.blob = blob;
    this.stream = decoded(blob, encodings);
    this.compression = this.stream instanceof ZFileSource ? this.stream.compression : undefined;
    this.references = new References(blob.name, () => files[Symbol.asyncDispose]());
    this.#description = description;
    this.#logs = logs;
  }

  /** Reads the headers and, for a compressed layer, the table of blocks. The index is read by the stack that needs it. */
  static async open(source: LayerSource, { signal, shared }: OpenLayerOptions = {}): Promise<Layer> {
    await using files = new AsyncDisposableStack();
    const parts = typeof source === "object" && "index" in source ? [source.data, source.index] : [source];
    for (const part of parts) if (typeof part !== "string") files.use(part);
    signal?.throwIfAborted();
    // The lock comes first, so that no file changes once its size is known.
    const journal = parts.length > 1 && typeof parts[0] === "string" ? await holdIdleUpper(parts[0], files) : undefined;
    const opened: ByteSource[] = [];
    for (const part of parts) opened.push(typeof part === "string" ? files.use(await openFile(part)) : part);
    const [blob, log] = opened;
    const logs = { log, journal };
    if (shared && shared.blobSize !== blob.size)
      throw invalidArgument(`${blob.name} is not the layer that was shared.`);
    // Encodings are told by content, so a damaged head passes for another kind of file and fails only further on.
    const headBytes = Math.min(blob.size, HEADER_BYTES);
    const description = shared ?? (await refetchingOnDamage(blob, 0, headBytes, () => describe(blob, logs, signal)));
    return new Layer(blob, description, files.move(), logs);
  }

  share(): SharedLayer {
    return this.#description;
  }

  /** The ranges of the device that this layer decides, in order. */
  async extents(signal?: AbortSignal): Promise<Iterable<Extent>> {
    const extents = await this.readIndex(signal);
    return { [Symbol.iterator]: () => joinedExtents(extents, DEVICE_BYTES_MAX) };
  }

  /** The bytes of the blob that a trace record's range needs. What lies beyond the layer is left out. */
  blobRange(offset: number, length: number): { position: number; length: number } {
    const start = Math.min(Math.max(offset, 0), this.stream.size);
    const count = Math.min(Math.max(length, 0), this.stream.size - start);
    const range =
      this.stream instanceof ZFileSource ? this.stream.storedRange(start, count) : { position: start, length: count };
    return { position: range.position + (this.#description.encodings.tar?.position ?? 0), length: range.length };
  }

  /**
   * @internal A layer keeps no copy, which would double what an open stack costs. `strict` refuses entries without data,
   * which a crash can leave in another program's log but never in ours.
   */
  async readIndex(signal?: AbortSignal, strict = this.userTag === UPPER_TAG): Promise<Extents> {
    await using _ = this.references.hold();
    if (this.kind === "sparse") return readSparseIndex(this.stream, this.size, strict);
    const { log, journal } = this.#logs;
    if (log) return await readLoggedIndex(this.stream, log, { journal, strict, signal });
    return await readSealedIndex(this.stream, this.#description.header, signal);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.references.first[Symbol.asyncDispose]();
  }
}
