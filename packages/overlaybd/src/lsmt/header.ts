import type { ByteSource } from "../byte-source.ts";
import { corrupt, invalidArgument, OverlaybdError } from "../errors.ts";
import { readBytes } from "../io/sources.ts";
import { DEVICE_BYTES_MAX, SECTOR } from "../limits.ts";

export const HEADER_BYTES = 4096;
export const FIRST_DATA_SECTOR = HEADER_BYTES / SECTOR;
export const Flag = { header: 1, data: 2, sealed: 4, sparse: 16, hybrid: 32 } as const;

const MAGIC = Buffer.from("4c534d5400010200657e63d29444084ca2d2c8ec4fcfae8a", "hex");
const UUID_PATTERN = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/i;
const NO_UUID = "00000000-0000-0000-0000-000000000000";
const UUID_FIELD = 56;
const PARENT_FIELD = 93;
const TAG_FIELD = 134;
const TAG_BYTES = 256;

/** What a layer says of itself. None of it affects its content. */
export interface Identity {
  readonly uuid?: string;
  /** The `uuid` of the layer below. */
  readonly parentUuid?: string;
  /** Free text, at most 256 bytes. */
  readonly userTag?: string;
}

/** A header or a trailer: they share one layout. */
export interface Header extends Identity {
  readonly flags: number;
  readonly indexPosition: number;
  readonly entries: number;
  readonly size: number;
}

export function isLsmt(block: Buffer): boolean {
  return MAGIC.equals(block.subarray(0, MAGIC.length));
}

function readUuid(block: Buffer, offset: number): string | undefined {
  const text = block.toString("latin1", offset, offset + NO_UUID.length);
  return UUID_PATTERN.test(text) && text !== NO_UUID ? text.toUpperCase() : undefined;
}

export function decodeHeader(block: Buffer, name: string, position: number): Header {
  if (!isLsmt(block)) {
    const problem = position === 0 ? "it has no LSMT header" : "it has no LSMT trailer, as if it were cut short";
    throw corrupt(name, position, problem);
  }
  const size = Number(block.readBigUInt64LE(48));
  if (size > DEVICE_BYTES_MAX) {
    const message = `${name} gives its device ${size} bytes, at byte ${position + 48}. The limit is 2 TiB.`;
    throw new OverlaybdError("OVERLAYBD_LIMIT", message);
  }
  if (size % SECTOR !== 0) throw corrupt(name, position + 48, `its device's size, ${size}, is not in whole sectors`);
  return {
    flags: block.readUInt32LE(28),
    indexPosition: Number(block.readBigUInt64LE(32)),
    entries: Number(block.readBigUInt64LE(40)),
    size,
    uuid: readUuid(block, UUID_FIELD),
    parentUuid: readUuid(block, PARENT_FIELD),
    userTag: block.toString("utf8", TAG_FIELD, TAG_FIELD + TAG_BYTES).split("\0", 1)[0] || undefined,
  };
}

export async function readHeader(source: ByteSource, signal?: AbortSignal): Promise<Header> {
  if (source.size < HEADER_BYTES) throw corrupt(source.name, source.size, "it ends within its LSMT header");
  const header = decodeHeader(await readBytes(source, 0, HEADER_BYTES, signal), source.name, 0);
  if (!(header.flags & Flag.header)) throw corrupt(source.name, 28, "it starts with an LSMT trailer");
  return header;
}

export function checkIdentity({ uuid, parentUuid, userTag = "" }: Identity): void {
  for (const text of [uuid, parentUuid]) {
    if (text !== undefined && !UUID_PATTERN.test(text))
      throw invalidArgument(`"${text}" is not a UUID like ${NO_UUID}.`);
  }
  if (Buffer.byteLength(userTag) > TAG_BYTES || userTag.includes("\0")) {
    throw invalidArgument(`A layer's tag is at most ${TAG_BYTES} bytes of text.`);
  }
}

export function encodeHeader(header: Header): Buffer {
  const block = Buffer.alloc(HEADER_BYTES);
  MAGIC.copy(block);
  block.writeUInt32LE(TAG_FIELD + TAG_BYTES, 24);
  block.writeUInt32LE(header.flags, 28);
  block.writeBigUInt64LE(BigInt(header.indexPosition), 32);
  block.writeBigUInt64LE(BigInt(header.entries), 40);
  block.writeBigUInt64LE(BigInt(header.size), 48);
  block.write((header.uuid ?? NO_UUID).toUpperCase(), UUID_FIELD, "latin1");
  block.write((header.parentUuid ?? NO_UUID).toUpperCase(), PARENT_FIELD, "latin1");
  block.fill(1, 132, 134);
  block.write(header.userTag ?? "", TAG_FIELD, TAG_BYTES, "utf8");
  return block;
}
