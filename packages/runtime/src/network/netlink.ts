// Requests to the kernel's network stack. It has answered by the time that the write returns.
import { close, readSync, write, writeSync } from "node:fs";
import { getSystemErrorMessage, getSystemErrorName, promisify } from "node:util";
import type { NetworkNamespace } from "@varve/native";
import { codeOf } from "@varve/native/portable";

export const FLAG = { request: 1, replace: 0x100, exclusive: 0x200, dump: 0x300, create: 0x400 } as const;
const TYPE = { error: 2, done: 3 };
const HEADER_BYTES = 16;
const NESTED = 0x8000;
/** The kernel sends no larger datagram. */
const REPLY_BYTES_MAX = 32768;

const aligned = (bytes: number): number => (bytes + 3) & ~3;

export const u32 = (...values: number[]): Buffer => Buffer.from(Uint32Array.from(values).buffer);
export const text = (value: string): Buffer => Buffer.from(`${value}\0`);

export function bigEndian(value: number): Buffer {
  const bytes = Buffer.allocUnsafe(4);
  bytes.writeUInt32BE(value);
  return bytes;
}

export function attribute(type: number, ...parts: Buffer[]): Buffer {
  const length = parts.reduce((sum, part) => sum + part.length, 4);
  const bytes = Buffer.concat([Buffer.allocUnsafe(4), ...parts], aligned(length));
  bytes.writeUInt16LE(length, 0);
  bytes.writeUInt16LE(type, 2);
  return bytes;
}

export const nested = (type: number, ...parts: Buffer[]): Buffer => attribute(type | NESTED, ...parts);

export function message(type: number, flags: number, ...parts: Buffer[]): Buffer {
  const bytes = Buffer.concat([Buffer.allocUnsafe(HEADER_BYTES).fill(0), ...parts]);
  bytes.writeUInt32LE(bytes.length, 0);
  bytes.writeUInt16LE(type, 4);
  bytes.writeUInt16LE(flags | FLAG.request, 6);
  return bytes;
}

export function attributesOf(bytes: Buffer): Map<number, Buffer> {
  const found = new Map<number, Buffer>();
  for (let at = 0; at < bytes.length; at += aligned(bytes.readUInt16LE(at))) {
    found.set(bytes.readUInt16LE(at + 2) & ~NESTED, bytes.subarray(at + 4, at + bytes.readUInt16LE(at)));
  }
  return found;
}

/** Gives `undefined` for a failure with one of the codes. */
export async function tolerating<T>(codes: readonly string[], work: Promise<T>): Promise<T | undefined> {
  try {
    return await work;
  } catch (error) {
    if (!codes.includes(codeOf(error) ?? "")) throw error;
    return undefined;
  }
}

/** It takes one request at a time. Each gives the bodies of the replies, or throws the first refusal. */
export class Netlink implements AsyncDisposable {
  readonly #fd: number;

  constructor(namespace: NetworkNamespace, protocol: "route" | "netfilter") {
    this.#fd = namespace.openNetlink(protocol);
  }

  /** `what` completes "The kernel refused to …". */
  async request(what: string, ...messages: Buffer[]): Promise<Buffer[]> {
    await promisify(write)(this.#fd, Buffer.concat(messages));
    return this.#replies(what);
  }

  /** For requests that wait for no lock that other namespaces share. */
  requestSync(what: string, ...messages: Buffer[]): Buffer[] {
    writeSync(this.#fd, Buffer.concat(messages));
    return this.#replies(what);
  }

  /** Closing can wait for the kernel to free old rules. */
  [Symbol.asyncDispose](): Promise<void> {
    return promisify(close)(this.#fd);
  }

  #replies(what: string): Buffer[] {
    const bodies: Buffer[] = [];
    let errno = 0;
    for (let bytes = this.#read(); bytes; bytes = this.#read()) {
      for (let at = 0; at < bytes.length; at += aligned(bytes.readUInt32LE(at))) {
        const type = bytes.readUInt16LE(at + 4);
        const body = bytes.subarray(at + HEADER_BYTES, at + bytes.readUInt32LE(at));
        if (type === TYPE.error || type === TYPE.done) errno ||= body.readInt32LE(0);
        else bodies.push(body);
      }
    }
    if (errno === 0) return bodies;
    const code = getSystemErrorName(errno);
    throw Object.assign(new Error(`The kernel refused to ${what}: ${getSystemErrorMessage(errno)} (${code})`), {
      code,
    });
  }

  #read(): Buffer | undefined {
    const bytes = Buffer.allocUnsafe(REPLY_BYTES_MAX);
    try {
      return bytes.subarray(0, readSync(this.#fd, bytes));
    } catch (error) {
      if (codeOf(error) !== "EAGAIN") throw error;
      return undefined;
    }
  }
}
