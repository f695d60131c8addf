// Bytes to frames and back. Nothing that the guest sends is trusted.
import { randomInt } from "node:crypto";
import { protocolError } from "./errors.ts";
import {
  AGENT_PROTOCOL_VERSION,
  FRAME,
  type Frame,
  HEADER_BYTES,
  MARKER,
  NONCE_BYTES,
  PAYLOAD_MAX,
  TAG_BYTES,
  words,
} from "./protocol.ts";

const GREETING_BYTES = NONCE_BYTES + 4;
/** Far more than the port and the socket can hold of what was meant for an earlier host. */
const STALE_BYTES_MAX = 64 << 20;
/** With pieces this large on average, a copy costs more than handling them one by one. */
const BULK_PIECE_BYTES = 8192;

export function encodeHello(nonce: Buffer, batch: readonly Uint8Array[]): Buffer {
  const body = Buffer.concat([nonce, words(AGENT_PROTOCOL_VERSION), ...batch]);
  // The zeros are no frame's header, and no frame's tag can end beyond them.
  return Buffer.concat([Buffer.alloc(TAG_BYTES), body, words(body.length), MARKER]);
}

function toggleMask(frame: Buffer): void {
  const end = frame.length - TAG_BYTES;
  for (let index = HEADER_BYTES; index < end; index++) frame[index] ^= frame[12 + (index % 4)];
}

function holdsMarker(pieces: readonly Uint8Array[]): boolean {
  const reach = MARKER.length - 1;
  let tail = Buffer.alloc(0);
  for (const piece of pieces) {
    const seam = Buffer.concat([tail, piece.subarray(0, reach)]);
    if (seam.includes(MARKER) || Buffer.from(piece.buffer, piece.byteOffset, piece.length).includes(MARKER))
      return true;
    tail = Buffer.concat([tail, piece.subarray(-reach)]).subarray(-reach);
  }
  return false;
}

/** The pieces of a large batch are the caller's own, and must not change until it is answered. */
export function encodeFrame(nonce: Buffer, head: Omit<Frame, "payload">, parts: readonly Uint8Array[]): Uint8Array[] {
  const length = parts.reduce((sum, part) => sum + part.length, 0);
  const pieces = [words(head.type | (head.detail << 8), head.id, length, 0), ...parts, nonce.subarray(0, TAG_BYTES)];
  const isBulk = head.type === FRAME.batch && length >= BULK_PIECE_BYTES * pieces.length;
  if (isBulk && !holdsMarker(pieces)) return pieces;
  const frame = Buffer.concat(pieces);
  // Otherwise whoever can send bytes to a sandbox's port could pass them off as a hello.
  while (frame.includes(MARKER)) {
    toggleMask(frame);
    frame.writeUInt32LE(randomInt(1, 2 ** 32), 12);
    toggleMask(frame);
  }
  return [frame];
}

/** Skips all that comes before the agent repeats the nonce, and yields the frames after it. */
export class FrameReader {
  readonly #nonce: Buffer;
  readonly #header = Buffer.alloc(HEADER_BYTES);
  #stale: Buffer | undefined = Buffer.alloc(0);
  #staleBytes = 0;
  #target = this.#header;
  #filled = 0;

  constructor(nonce: Buffer) {
    this.#nonce = nonce;
  }

  *read(received: Buffer): Generator<Frame> {
    const chunk = this.#stale ? this.#skipStale(Buffer.concat([this.#stale, received]), received.length) : received;
    for (let offset = 0; offset < chunk.length; ) {
      const copied = chunk.copy(this.#target, this.#filled, offset);
      offset += copied;
      this.#filled += copied;
      if (this.#filled < this.#target.length) return;
      this.#filled = 0;
      if (this.#target === this.#header) {
        const length = this.#header.readUInt32LE(8);
        if (length > PAYLOAD_MAX) throw protocolError(`a frame of ${length} bytes`);
        this.#target = Buffer.allocUnsafe(length);
        if (length > 0) continue;
      }
      const payload = this.#target;
      this.#target = this.#header;
      yield { type: this.#header[0], detail: this.#header[1], id: this.#header.readUInt32LE(4), payload };
    }
  }

  #skipStale(bytes: Buffer, newBytes: number): Buffer {
    const start = bytes.indexOf(this.#nonce);
    if (start < 0 || start + GREETING_BYTES > bytes.length) {
      this.#staleBytes += newBytes;
      if (this.#staleBytes > STALE_BYTES_MAX) throw protocolError("no greeting");
      this.#stale = bytes.subarray(-GREETING_BYTES);
      return Buffer.alloc(0);
    }
    const version = bytes.readUInt32LE(start + NONCE_BYTES);
    if (version < 1 || version > AGENT_PROTOCOL_VERSION) {
      throw protocolError(`protocol version ${version}, which needs a later release of Varve`);
    }
    this.#stale = undefined;
    return bytes.subarray(start + GREETING_BYTES);
  }
}
