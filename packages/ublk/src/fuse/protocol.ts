// The kernel's FUSE messages, as include/uapi/linux/fuse.h lays them out. All numbers are little-endian.
import { PAGE_BYTES, REQUEST_BYTES_MAX, SECTOR_BYTES } from "../limits.ts";
import { DATA_OFFSET } from "../serving/arena.ts";

export const Opcode = {
  forget: 2,
  getattr: 3,
  setattr: 4,
  open: 14,
  read: 15,
  write: 16,
  statfs: 17,
  release: 18,
  fsync: 20,
  getxattr: 22,
  removexattr: 24,
  init: 26,
  batchForget: 42,
  fallocate: 43,
} as const;

export const OpenFlag = { directIo: 1, keepCache: 2, noFlush: 32, parallelDirectWrites: 64 } as const;
export const SETATTR_SIZE = 8;
export const ALLOCATE_ZEROS = 0x02 | 0x10;

const IN_HEADER_BYTES = 40;
const WRITE_IN_BYTES = 40;
export const OUT_HEADER_BYTES = 16;

/** A request lies here in its slot, so that a write's data starts at `DATA_OFFSET`, as a read's does. */
export const REQUEST_OFFSET = DATA_OFFSET - IN_HEADER_BYTES - WRITE_IN_BYTES;
const BODY = REQUEST_OFFSET + IN_HEADER_BYTES;

const ROOT_NODE = 1;
const MINOR_VERSION = 38;
const InitFlag = { asyncRead: 1, bigWrites: 1 << 5, asyncDirectIo: 1 << 15, maxPages: 1 << 22 } as const;
const BACKGROUND_REQUESTS_MAX = 256;
const REGULAR_FILE = 0o100000;

/** The request in one slot. */
export class Request {
  readonly bytes: Uint8Array;
  readonly #view: DataView;

  constructor(bytes: Uint8Array) {
    this.bytes = bytes;
    this.#view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  }

  /** Zero when the slot holds no request. */
  get messageBytes(): number {
    return this.#view.getUint32(REQUEST_OFFSET, true);
  }

  get opcode(): number {
    return this.#view.getUint32(REQUEST_OFFSET + 4, true);
  }

  /** The kernel's name for this request. It counts up from zero, so it fits a double. */
  get unique(): number {
    return this.#number(REQUEST_OFFSET + 8);
  }

  /** The first word of the body: an open's flags, a setattr's mask, a getxattr's buffer size. */
  get argument(): number {
    return this.#view.getUint32(BODY, true);
  }

  /** Of a release. */
  get handle(): number {
    return this.#number(BODY);
  }

  /** Of a read, a write or a fallocate. */
  get position(): number {
    return this.#number(BODY + 8);
  }

  /** Of a read or a write. */
  get length(): number {
    return this.#view.getUint32(BODY + 16, true);
  }

  /** The flags with which the writer opened the file. */
  get writerFlags(): number {
    return this.#view.getUint32(BODY + 32, true);
  }

  get allocateLength(): number {
    return this.#number(BODY + 16);
  }

  get allocateMode(): number {
    return this.#view.getUint32(BODY + 24, true);
  }

  get attributeName(): string {
    return Buffer.from(this.bytes.subarray(BODY + 8, REQUEST_OFFSET + this.messageBytes - 1)).toString("latin1");
  }

  get readAheadBytes(): number {
    return this.#view.getUint32(BODY + 8, true);
  }

  clear(): void {
    this.#view.setUint32(REQUEST_OFFSET, 0, true);
  }

  /**
   * Writes a reply's header just before the slot's data, and gives where it starts. It covers only the request's last
   * 16 bytes, which no read needs, so the read can still be replayed.
   */
  frameReadReply(length: number): number {
    const start = DATA_OFFSET - OUT_HEADER_BYTES;
    this.#frame(this.#view, start, length, 0);
    return start;
  }

  /** Writes the header of a reply whose body follows it in `reply`. */
  frameReply(reply: DataView, bodyBytes: number, errno: number): void {
    this.#frame(reply, 0, bodyBytes, errno);
  }

  #frame(reply: DataView, start: number, bodyBytes: number, errno: number): void {
    reply.setUint32(start, OUT_HEADER_BYTES + bodyBytes, true);
    reply.setInt32(start + 4, -errno, true);
    reply.setInt32(start + 8, this.#view.getInt32(REQUEST_OFFSET + 8, true), true);
    reply.setInt32(start + 12, this.#view.getInt32(REQUEST_OFFSET + 12, true), true);
  }

  #number(offset: number): number {
    return this.#view.getUint32(offset, true) + this.#view.getUint32(offset + 4, true) * 2 ** 32;
  }
}

function structure(size: number, fields: readonly (readonly [offset: number, bytes: 2 | 4 | 8, value: number])[]) {
  const buffer = Buffer.alloc(size);
  for (const [offset, bytes, value] of fields) {
    if (bytes === 8) buffer.writeBigUInt64LE(BigInt(value), offset);
    else buffer.writeUIntLE(value, offset, bytes);
  }
  return buffer;
}

export function initReply(readAheadBytes: number): Uint8Array {
  return structure(64, [
    [0, 4, 7],
    [4, 4, MINOR_VERSION],
    [8, 4, readAheadBytes],
    [12, 4, InitFlag.asyncRead | InitFlag.bigWrites | InitFlag.asyncDirectIo | InitFlag.maxPages],
    [16, 2, BACKGROUND_REQUESTS_MAX],
    [18, 2, BACKGROUND_REQUESTS_MAX],
    [20, 4, REQUEST_BYTES_MAX],
    [28, 2, REQUEST_BYTES_MAX / PAGE_BYTES],
  ]);
}

/** Valid for no time, so that each `stat` sees whether the file has grown. */
export function attributesReply(size: number, permissions: number): Uint8Array {
  return structure(104, [
    [16, 8, ROOT_NODE],
    [24, 8, size],
    [32, 8, size / SECTOR_BYTES],
    [76, 4, REGULAR_FILE | permissions],
    [80, 4, 1],
    [96, 4, PAGE_BYTES],
  ]);
}

export function openReply(handle: number, flags: number): Uint8Array {
  return structure(16, [
    [0, 8, handle],
    [8, 4, flags],
  ]);
}

export function statfsReply(): Uint8Array {
  return structure(80, [
    [40, 4, PAGE_BYTES],
    [44, 4, 255],
  ]);
}

/** `fuse_write_out` and `fuse_getxattr_out`. */
export function countReply(count: number): Uint8Array {
  return structure(8, [[0, 4, count]]);
}

/** A value of `security.capability` that grants nothing. */
export function noCapabilities(): Uint8Array {
  return structure(20, [[0, 4, 0x02000000]]);
}
