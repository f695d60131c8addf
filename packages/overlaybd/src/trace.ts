import { crc32c } from "@varve/native";
import { corrupt, invalidArgument } from "./errors.ts";
import { LAYERS_MAX } from "./limits.ts";

const MAGIC = 0xc2ef1820;
const HEADER_BYTES = 24;
const RECORD_BYTES = 24;
const READ = "R".charCodeAt(0);
/** The size of upstream's buffer for replay. */
const RECORD_LENGTH_MAX = 1024 * 1024;
const RECORDS_MAX = 1_000_000;

/** A read of one layer. `Layer.blobRange` gives the bytes to fetch for it. */
export interface TraceRecord {
  /** The layer's place in its stack, from the bottom. */
  readonly layer: number;
  /** In the layer once it is unwrapped and decompressed. */
  readonly offset: number;
  readonly length: number;
}

/** Reads an overlaybd prefetch trace. `name` is for errors. */
export function parseTrace(trace: Uint8Array, name = "The trace"): TraceRecord[] {
  const bytes = Buffer.from(trace.buffer, trace.byteOffset, trace.length);
  if (bytes.length < HEADER_BYTES || bytes.readUInt32LE(0) !== MAGIC) throw corrupt(name, 0, "it has no trace header");
  const body = bytes.subarray(HEADER_BYTES);
  if (bytes.readBigUInt64LE(8) !== BigInt(body.length) || body.length % RECORD_BYTES !== 0) {
    throw corrupt(name, 8, "its length is not the one that its header gives");
  }
  // AgentENV uses the standard form of the checksum.
  if (![crc32c(0, body), ~crc32c(~0, body) >>> 0].includes(bytes.readUInt32LE(16))) {
    throw corrupt(name, 16, "it fails its checksum");
  }
  const records: TraceRecord[] = [];
  for (let at = 0; at < body.length; at += RECORD_BYTES) {
    if (body[at] !== READ) continue;
    const record = {
      layer: body.readUInt32LE(at + 4),
      offset: Number(body.readBigInt64LE(at + 16)),
      length: Number(body.readBigUInt64LE(at + 8)),
    };
    if (!isPossible(record)) throw corrupt(name, HEADER_BYTES + at, "a record lies outside any layer");
    records.push(record);
  }
  return records;
}

function isPossible({ layer, offset, length }: TraceRecord): boolean {
  return layer <= LAYERS_MAX && [layer, offset, length].every((value) => Number.isSafeInteger(value) && value >= 0);
}

/** Writes an overlaybd prefetch trace. Records are cut to the 1 MiB that upstream can replay. */
export function encodeTrace(records: readonly TraceRecord[]): Uint8Array {
  if (!records.every(isPossible)) throw invalidArgument("A trace record lies outside any layer.");
  const count = records.reduce((sum, { length }) => sum + Math.ceil(length / RECORD_LENGTH_MAX), 0);
  const bytes = Buffer.alloc(HEADER_BYTES + count * RECORD_BYTES);
  let at = HEADER_BYTES;
  for (const { layer, offset, length } of records) {
    for (let done = 0; done < length; done += RECORD_LENGTH_MAX, at += RECORD_BYTES) {
      bytes[at] = READ;
      bytes.writeUInt32LE(layer, at + 4);
      bytes.writeBigUInt64LE(BigInt(Math.min(length - done, RECORD_LENGTH_MAX)), at + 8);
      bytes.writeBigInt64LE(BigInt(offset + done), at + 16);
    }
  }
  bytes.writeUInt32LE(MAGIC, 0);
  bytes.writeBigUInt64LE(BigInt(count * RECORD_BYTES), 8);
  bytes.writeUInt32LE(crc32c(0, bytes, HEADER_BYTES), 16);
  return bytes;
}

/** Notes reads in the order they come, joining one that repeats or continues the last. It keeps the first million. */
export class TraceRecorder {
  readonly #reads: { layer: object; offset: number; length: number }[] = [];

  note(layer: object, offset: number, length: number): void {
    const last = this.#reads.at(-1);
    const joined = last?.layer === layer && offset >= last.offset && offset <= last.offset + last.length;
    if (joined && offset + length - last.offset <= RECORD_LENGTH_MAX) {
      last.length = Math.max(last.length, offset + length - last.offset);
    } else if (this.#reads.length < RECORDS_MAX) {
      this.#reads.push({ layer, offset, length });
    }
  }

  /** Reads of layers that are no longer among `layers` are left out. */
  finish(layers: readonly object[]): Uint8Array {
    const records = this.#reads.map((read) => ({ ...read, layer: layers.indexOf(read.layer) }));
    return encodeTrace(records.filter(({ layer }) => layer >= 0));
  }
}
