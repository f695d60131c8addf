import { Batch, buffer, structure } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { closeDescriptor } from "./directories.ts";
import { GuestError } from "./errors.ts";
import { type FileStatus, O_SAFE, parseStat, STAT_BYTES, SYS } from "./linux.ts";
import { BLOCK_BYTES, Pipeline } from "./transfer.ts";

const HEAD_BYTES = 64 << 10;

/** A regular file that is open for reading. */
export class FileReader implements AsyncDisposable {
  readonly status: FileStatus;
  /** Unknown for a long file that is made up as it is read, like some in /proc. */
  readonly size: number | undefined;
  readonly #channel: Channel;
  readonly #path: string;
  readonly #fd: number;
  readonly #head: Buffer;
  readonly #reads = new Pipeline<Buffer>();
  #disposed = false;

  private constructor(channel: Channel, path: string, fd: number, status: FileStatus, head: Buffer, isWhole: boolean) {
    this.status = status;
    this.size = isWhole ? head.length : status.size >= head.length ? status.size : undefined;
    this.#channel = channel;
    this.#path = path;
    this.#fd = fd;
    this.#head = head;
  }

  /** A small file arrives whole in this one round trip. */
  static async open(channel: Channel, path: string): Promise<FileReader> {
    const batch = new Batch();
    const options = { subject: path };
    const fd = batch.call(SYS.open, [path, O_SAFE], { ...options, opens: "for-session" });
    const stat = batch.call(SYS.fstat, [fd, structure(STAT_BYTES)], options);
    const first = batch.call(SYS.pread, [fd, ...buffer(HEAD_BYTES), 0], options);
    const second = batch.call(SYS.pread, [fd, ...buffer(HEAD_BYTES), first], options);
    const results = await channel.run(batch);
    const status = parseStat(results.output(stat));
    if (status.kind !== "file") {
      closeDescriptor(channel, results.value(fd));
      throw new GuestError("BAD_ARGUMENT", `${path} is not a regular file. Read it with a command.`);
    }
    const head = Buffer.concat([results.output(first), results.output(second)]);
    return new FileReader(channel, path, results.value(fd), status, head, results.value(second) === 0);
  }

  /** Once for each reader. It fails if the file turns out shorter than its size. */
  async *read(start = 0, end: number = this.size ?? Infinity): AsyncGenerator<Buffer> {
    const head = this.#head.subarray(start, Math.min(end, this.#head.length));
    if (head.length > 0) yield head;
    let offset = start + head.length;
    for (let requested = offset; offset < end; ) {
      if (this.size === undefined) this.#request(offset, BLOCK_BYTES);
      for (; this.size !== undefined && requested < end && !this.#reads.isFull; requested += BLOCK_BYTES) {
        this.#request(requested, Math.min(BLOCK_BYTES, end - requested));
      }
      const block = await this.#reads.shift();
      if (this.size !== undefined && block?.length !== Math.min(BLOCK_BYTES, end - offset)) {
        throw new GuestError("EIO", `${this.#path} became shorter while it was being read.`);
      }
      if (!block?.length) return;
      offset += block.length;
      yield block;
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    if (this.#disposed) return;
    this.#disposed = true;
    await this.#reads.settle();
    closeDescriptor(this.#channel, this.#fd);
  }

  #request(offset: number, bytes: number): void {
    if (this.#disposed) throw new GuestError("EBADF", `${this.#path} has been closed.`);
    const batch = new Batch();
    const read = batch.call(SYS.pread, [this.#fd, ...buffer(bytes), offset], { subject: this.#path });
    this.#reads.add(this.#channel.run(batch).then((results) => results.output(read)));
  }
}
