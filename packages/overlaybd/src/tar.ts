import type { ByteSource } from "./byte-source.ts";
import { corrupt } from "./errors.ts";
import { readBytes } from "./io/sources.ts";

// Not a tar parser: upstream looks for one member at one of two fixed places, and so must we.
const BLOCK = 512;
export const TAR_HEADER_BYTES = 3 * BLOCK;
const SIZE_FIELD = 124;
const CHECKSUM_FIELD = 148;
const TYPE_FIELD = 156;
const MAGIC_FIELD = 257;
const MAGIC = "ustar\x0000";

function numberField(block: Buffer, offset: number, length: number): number {
  // Sizes of 8 GiB and more are binary, marked by the top bit.
  if (block[offset] === 0x80)
    return block.subarray(offset + 1, offset + length).reduce((sum, byte) => sum * 256 + byte, 0);
  return Number.parseInt(block.toString("latin1", offset, offset + length), 8);
}

function checksum(block: Buffer, signed: boolean): number {
  const value = (byte: number, at: number): number =>
    at >= CHECKSUM_FIELD && at < TYPE_FIELD ? 0x20 : signed ? (byte << 24) >> 24 : byte;
  return block.subarray(0, BLOCK).reduce((sum, byte, at) => sum + value(byte, at), 0);
}

/** Where the layer lies in a blob that starts with `head`, or `undefined` if the blob is no tar archive. */
export async function findTarPayload(
  blob: ByteSource,
  head: Buffer,
  signal?: AbortSignal,
): Promise<{ position: number; length: number } | undefined> {
  if (head.toString("latin1", MAGIC_FIELD, MAGIC_FIELD + 5) !== "ustar") return undefined;
  const stored = numberField(head, CHECKSUM_FIELD, 8);
  if (stored !== checksum(head, false) && stored !== checksum(head, true)) {
    // A bare layer's tag can hold any text at this place.
    if (head.toString("latin1", 0, 5) === "LSMT\0" || head.toString("latin1", 0, 6) === "ZFile\0") return undefined;
    throw corrupt(blob.name, CHECKSUM_FIELD, "its tar header fails its checksum");
  }
  let payload = { position: BLOCK, length: numberField(head, SIZE_FIELD, 12) };
  if (head.toString("latin1", TYPE_FIELD, TYPE_FIELD + 1) === "x") {
    if (blob.size < TAR_HEADER_BYTES) throw corrupt(blob.name, blob.size, "it ends within its tar headers");
    const rest = await readBytes(blob, BLOCK, 2 * BLOCK, signal);
    const recorded = Number(/^\d+ size=(\d+)$/m.exec(rest.toString("latin1", 0, BLOCK))?.[1]);
    payload = { position: TAR_HEADER_BYTES, length: recorded || numberField(rest, BLOCK + SIZE_FIELD, 12) };
  }
  if (!(payload.length >= 0 && payload.position + payload.length <= blob.size)) {
    throw corrupt(blob.name, blob.size, `it ends before the ${payload.length} bytes that its tar header promises`);
  }
  return payload;
}

function headerBlock(fields: readonly (readonly [offset: number, text: string])[]): Buffer {
  const block = Buffer.alloc(BLOCK);
  for (const [offset, text] of [...fields, [MAGIC_FIELD, MAGIC] as const]) block.write(text, offset, "latin1");
  block.write(`${octal(checksum(block, false), 6)}\0`, CHECKSUM_FIELD, "latin1");
  return block;
}

function octal(value: number, digits: number): string {
  return `${value.toString(8).padStart(digits)} `;
}

/** The same bytes that upstream puts before a payload. */
export function tarHeader(payloadBytes: number): Buffer {
  const text = ` size=${payloadBytes}\n`;
  // The record's length counts its own digits.
  const record = `${text.length + String(text.length + 1).length}${text}`;
  return Buffer.concat([
    headerBlock([
      [0, "overlaybd.pax"],
      [SIZE_FIELD, octal(record.length, 11)],
      [TYPE_FIELD, "x"],
    ]),
    Buffer.from(record.padEnd(BLOCK, "\0"), "latin1"),
    headerBlock([
      [0, "overlaybd.commit"],
      [100, octal(0o100644, 6)],
      [108, octal(0, 6)],
      [116, octal(0, 6)],
      [SIZE_FIELD, octal(0, 11)],
      [136, octal(0, 11)],
      [TYPE_FIELD, "0"],
      [265, "root"],
      [297, "root"],
    ]),
  ]);
}

export function tarFooter(payloadBytes: number): Buffer {
  return Buffer.alloc(((BLOCK - (payloadBytes % BLOCK)) % BLOCK) + 2 * BLOCK);
}
