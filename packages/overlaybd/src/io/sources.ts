import type { ByteSource } from "../byte-source.ts";
import { OverlaybdError } from "../errors.ts";
import { checkWithin, isWithin } from "../limits.ts";

export async function readBytes(
  source: ByteSource,
  position: number,
  length: number,
  signal?: AbortSignal,
): Promise<Buffer> {
  const bytes = Buffer.allocUnsafeSlow(length);
  if (!source.tryRead(position, length, bytes, 0)) await source.read(position, length, bytes, 0, signal);
  return bytes;
}

/** Runs `parse`. If it finds damage and the source keeps copies, drops those of the range and runs it once more. */
export async function refetchingOnDamage<T>(
  source: ByteSource,
  position: number,
  length: number,
  parse: () => Promise<T>,
): Promise<T> {
  try {
    return await parse();
  } catch (error) {
    if (!(source.invalidate && error instanceof OverlaybdError && error.code === "OVERLAYBD_CORRUPT")) throw error;
    await source.invalidate(position, length);
    return parse();
  }
}

/** A part of another source, which it does not own. */
export class Slice implements ByteSource {
  readonly name: string;
  readonly size: number;
  readonly #source: ByteSource;
  readonly #start: number;
  readonly invalidate?: ByteSource["invalidate"];

  constructor(source: ByteSource, start: number, size: number, name: string) {
    this.name = name;
    this.size = size;
    this.#source = source;
    this.#start = start;
    if (source.invalidate) this.invalidate = async (position, length) => source.invalidate?.(start + position, length);
  }

  tryRead(position: number, length: number, target: Uint8Array, targetOffset: number): boolean {
    return (
      isWithin(position, length, this.size) &&
      this.#source.tryRead(this.#start + position, length, target, targetOffset)
    );
  }

  async read(
    position: number,
    length: number,
    target: Uint8Array,
    targetOffset: number,
    signal?: AbortSignal,
  ): Promise<void> {
    checkWithin(this.name, position, length, this.size);
    await this.#source.read(this.#start + position, length, target, targetOffset, signal);
  }

  async [Symbol.asyncDispose](): Promise<void> {}
}
