// The ublk driver's commands, as include/uapi/linux/ublk_cmd.h lays them out. All numbers are little-endian.
import { PAGE_BYTES, REQUEST_BYTES_MAX, SECTOR_BYTES } from "../limits.ts";

const READ = 2;
const READ_WRITE = 3;
const encode = (direction: number, number: number, size: number): number =>
  (direction << 30) | (size << 16) | ("u".charCodeAt(0) << 8) | number;

export const Control = {
  getInfo: encode(READ, 0x02, 32),
  add: encode(READ_WRITE, 0x04, 32),
  delete: encode(READ_WRITE, 0x05, 32),
  start: encode(READ_WRITE, 0x06, 32),
  stop: encode(READ_WRITE, 0x07, 32),
  setParameters: encode(READ_WRITE, 0x08, 32),
  startRecovery: encode(READ_WRITE, 0x10, 32),
  endRecovery: encode(READ_WRITE, 0x11, 32),
  getFeatures: encode(READ, 0x13, 32),
  deleteAsync: encode(READ, 0x14, 32),
  updateSize: encode(READ_WRITE, 0x15, 32),
} as const;

export const Io = {
  fetch: encode(READ_WRITE, 0x20, 16),
  commitAndFetch: encode(READ_WRITE, 0x21, 16),
  getData: encode(READ_WRITE, 0x22, 16),
} as const;

export const Feature = { needGetData: 1 << 2, recovery: 1 << 3, reissue: 1 << 4, updateSize: 1 << 10 } as const;
export const Operation = { read: 0, write: 1, flush: 2, discard: 3, writeZeroes: 5 } as const;
export const FORCE_UNIT_ACCESS = 1 << 13;
/** A fetch's result that announces a write, whose data the server must ask for. */
export const NEEDS_DATA = 1;
export const STATE_DEAD = 0;
export const ANY_DEVICE = -1;

/** `ublksrv_io_desc`: the operation and flags, the sector count, the first sector's two halves, and an address. */
export const DESCRIPTOR_WORDS = 6;
/** How far apart the queues' descriptors lie in the character device. */
export const QUEUE_MAP_STRIDE = 4096 * DESCRIPTOR_WORDS * 4;

const Attribute = { readOnly: 1, volatileCache: 4, forceUnitAccess: 8 } as const;
const BASIC_AND_DISCARD = 3;
const DISCARD_BYTES_MAX = 1 << 30;

export interface DeviceInfo {
  readonly id: number;
  readonly queues: number;
  readonly depth: number;
  readonly features: number;
  /** The driver only stores this. It tells whose device it is. */
  readonly owner: bigint;
}

export const INFO_BYTES = 64;

export function encodeInfo(info: DeviceInfo): Buffer {
  const bytes = Buffer.alloc(INFO_BYTES);
  bytes.writeUInt16LE(info.queues, 0);
  bytes.writeUInt16LE(info.depth, 2);
  bytes.writeUInt32LE(REQUEST_BYTES_MAX, 8);
  bytes.writeInt32LE(info.id, 12);
  bytes.writeUInt32LE(info.features, 24);
  bytes.writeBigUInt64LE(info.owner, 32);
  return bytes;
}

export function decodeInfo(bytes: Buffer): DeviceInfo & { readonly state: number } {
  return {
    queues: bytes.readUInt16LE(0),
    depth: bytes.readUInt16LE(2),
    state: bytes.readUInt16LE(4),
    id: bytes.readInt32LE(12),
    features: bytes.readUInt32LE(24),
    owner: bytes.readBigUInt64LE(32),
  };
}

export function encodeParameters(size: number, readOnly: boolean): Buffer {
  const bytes = Buffer.alloc(64);
  bytes.writeUInt32LE(bytes.length, 0);
  bytes.writeUInt32LE(BASIC_AND_DISCARD, 4);
  bytes.writeUInt32LE(readOnly ? Attribute.readOnly : Attribute.volatileCache | Attribute.forceUnitAccess, 8);
  // The logical and physical block sizes, then the optimal and least I/O sizes.
  bytes.set([SECTOR_BYTES, PAGE_BYTES, PAGE_BYTES, PAGE_BYTES].map(Math.log2), 12);
  bytes.writeUInt32LE(REQUEST_BYTES_MAX / SECTOR_BYTES, 16);
  bytes.writeBigUInt64LE(BigInt(size / SECTOR_BYTES), 24);
  bytes.writeUInt32LE(PAGE_BYTES, 44);
  if (!readOnly) {
    bytes.writeUInt32LE(DISCARD_BYTES_MAX / SECTOR_BYTES, 48);
    bytes.writeUInt32LE(DISCARD_BYTES_MAX / SECTOR_BYTES, 52);
    bytes.writeUInt16LE(1, 56);
  }
  return bytes;
}
