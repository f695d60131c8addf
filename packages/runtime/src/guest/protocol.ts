// Mirrors agent/protocol.h. docs/guest.md explains it.

export const AGENT_PROTOCOL_VERSION = 1;
export const AGENT_PORT_NAME = "varve.agent";
export const AGENT_VSOCK_PORT = 1;
/** The agent keeps /dev/urandom open here. */
export const RANDOM_FD = 3;

export const HEADER_BYTES = 16;
export const NONCE_BYTES = 16;
export const TAG_BYTES = 4;
export const PAYLOAD_MAX = 4 << 20;
export const CALLS_MAX = 1024;
export const CHUNK_MAX = 64 << 10;
export const STREAM_WINDOW = 256 << 10;
export const BACKLOG_MAX = 1 << 20;
export const BACKLOG_ITEM_COST = 32;
export const MARKER: Buffer = Buffer.from("f6e1f2b7e59dc38ad4ab91ee85fcb0c9", "hex");

export const FRAME = { batch: 1, results: 2, data: 3, credit: 4, end: 5, close: 6, exit: 7, goodbye: 8 } as const;
export const BATCH_IN_ORDER = 1;
export const EXIT_TIMED_OUT = 1;

export const AGENT = {
  fork: 0x8000,
  supervise: 0x8001,
  follow: 0x8002,
  deadline: 0x8003,
  signal: 0x8004,
  input: 0x8005,
  closeInput: 0x8006,
  list: 0x8007,
  label: 0x8008,
  attach: 0x8009,
  unchanged: 0x800a,
  realPath: 0x800b,
} as const;

export interface Frame {
  readonly type: number;
  readonly detail: number;
  readonly id: number;
  readonly payload: Buffer;
}

export function words(...values: number[]): Buffer {
  const bytes = Buffer.allocUnsafe(4 * values.length);
  for (const [index, value] of values.entries()) bytes.writeUInt32LE(value, 4 * index);
  return bytes;
}
