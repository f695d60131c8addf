import type { BlockTarget } from "../../src/index.ts";

/** The least that a writable target can be, with a log of its calls. */
export class RamDisk implements BlockTarget {
  readonly bytes: Buffer;
  readonly calls: string[] = [];
  /** While set, every call throws it. */
  fault: Error | undefined;

  constructor(size: number) {
    this.bytes = Buffer.alloc(size);
  }

  get size(): number {
    return this.bytes.length;
  }

  async read(position: number, length: number, target: Uint8Array, offset: number): Promise<void> {
    await this.#enter("read", position, length);
    this.bytes.copy(target, offset, position, position + length);
  }

  async write(position: number, length: number, source: Uint8Array, offset: number): Promise<void> {
    await this.#enter("write", position, length);
    this.bytes.set(source.subarray(offset, offset + length), position);
  }

  flush(): Promise<void> {
    return this.#enter("flush", 0, 0);
  }

  async #enter(call: string, position: number, length: number): Promise<void> {
    if (position % 512 || length % 512 || length > 1 << 20 || position + length > this.size) {
      throw new Error(`${call} of ${length} bytes at ${position} breaks the contract`);
    }
    if (this.fault) throw this.fault;
    this.calls.push(call);
  }
}
