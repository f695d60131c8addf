import { close, constants, fdatasync, fstatSync, ftruncateSync, open, readSync } from "node:fs";
import { stat } from "node:fs/promises";
import { promisify } from "node:util";
import { dataExtents, MappedWriter, punchHoleSync, readAt, readCached, reserveSync, writeFully } from "@varve/native";
import { codeOf } from "@varve/native/portable";
import type { ByteSource } from "../byte-source.ts";
import { attempt, attemptSync, closed, corrupt, invalidArgument, ioError } from "../errors.ts";
import { checkWithin, isWithin } from "../limits.ts";
import { References } from "../references.ts";
import type { WritableFile } from "./file-system.ts";

const MAPPING_BYTES_MIN = 16 * 1024;

export class LocalFile implements WritableFile {
  name: string;
  readonly #fd: number;
  // Calls in flight hold the descriptor, whose number could otherwise come to mean another file.
  readonly #references: References;
  #size: number;
  #mapping: MappedWriter | undefined;
  #mappedBytes = 0;

  constructor(name: string, fd: number, size: number) {
    this.name = name;
    this.#fd = fd;
    this.#size = size;
    this.#references = new References(name, () => {
      this.#mapping?.[Symbol.dispose]();
      return attempt(`close ${name}`, promisify(close)(fd));
    });
  }

  static async open(path: string, flags: "r" | "r+"): Promise<LocalFile> {
    // Opening a FIFO would wait for a writer.
    if (!(await attempt(`open ${path}`, stat(path))).isFile()) throw invalidArgument(`${path} is not a regular file.`);
    const opening = (extra: number): Promise<number> =>
      promisify(open)(path, (flags === "r" ? constants.O_RDONLY : constants.O_RDWR) | extra);
    // Keeping the access time costs a twentieth of a cached read. Only the file's owner may skip it.
    const fd = await attempt(
      `open ${path}`,
      opening(constants.O_NOATIME).catch(() => opening(0)),
    );
    return new LocalFile(path, fd, fstatSync(fd).size);
  }

  get size(): number {
    return this.#size;
  }

  get #descriptor(): number {
    if (!this.#references.alive) throw closed(this.name);
    return this.#fd;
  }

  tryRead(position: number, length: number, target: Uint8Array, targetOffset: number): boolean {
    if (!this.#references.alive || !isWithin(position, length, this.#size)) return false;
    return readCached(this.#fd, position, length, target, targetOffset);
  }

  async read(
    position: number,
    length: number,
    target: Uint8Array,
    targetOffset: number,
    signal?: AbortSignal,
  ): Promise<void> {
    checkWithin(this.name, position, length, this.#size);
    await using _ = this.#references.hold();
    for (let done = 0; done < length; ) {
      signal?.throwIfAborted();
      const reading = readAt(this.#fd, position + done, length - done, target, targetOffset + done);
      done += this.#checkedCount(
        position + done,
        await attempt(`read ${this.name} at byte ${position + done}`, reading),
      );
    }
  }

  readSync(position: number, length: number, target: Uint8Array, targetOffset: number): void {
    for (let done = 0; done < length; ) {
      const count = attemptSync(`read ${this.name} at byte ${position + done}`, () =>
        readSync(this.#descriptor, target, targetOffset + done, length - done, position + done),
      );
      done += this.#checkedCount(position + done, count);
    }
  }

  #checkedCount(position: number, count: number): number {
    if (count === 0) throw corrupt(this.name, position, "it has been cut short since it was opened");
    return count;
  }

  write(position: number, length: number, source: Uint8Array, sourceOffset: number): void {
    try {
      writeFully(this.#descriptor, position, length, source, sourceOffset);
    } catch (error) {
      throw ioError(`write ${this.name} at byte ${position}`, error);
    }
    if (position + length > this.#size) this.#size = position + length;
  }

  writeSmall(position: number, source: Uint8Array): void {
    if (position + source.length > this.#mappedBytes) this.#map(2 * (position + source.length));
    if (!this.#mapping?.tryWrite(position, source)) this.write(position, source.length, source, 0);
  }

  #map(bytes: number): void {
    const size = Math.max(bytes, this.#size, MAPPING_BYTES_MIN);
    this.truncate(size);
    this.#mapping?.[Symbol.dispose]();
    this.#mapping = new MappedWriter(this.#descriptor, size);
    this.#mappedBytes = size;
  }

  reserve(position: number, length: number): void {
    try {
      reserveSync(this.#descriptor, position, length);
    } catch {
      // The writes themselves report whatever stands in their way.
    }
  }

  release(position: number, length: number): void {
    try {
      punchHoleSync(this.#descriptor, position, length);
    } catch (error) {
      // Splitting an extent can itself need space.
      if (["ENOTSUP", "ENOSPC", "EDQUOT"].includes(String(codeOf(error)))) return;
      throw ioError(`free space in ${this.name}`, error);
    }
  }

  truncate(size: number): void {
    attemptSync(`resize ${this.name}`, () => ftruncateSync(this.#descriptor, size));
    this.#size = size;
    this.#mappedBytes = Math.min(this.#mappedBytes, size);
  }

  links(): number {
    return attemptSync(`examine ${this.name}`, () => fstatSync(this.#descriptor).nlink);
  }

  *dataExtents(): Iterable<{ position: number; length: number }> {
    try {
      yield* dataExtents(this.#descriptor);
    } catch (error) {
      throw ioError(`find the data in ${this.name}`, error);
    }
  }

  async sync(): Promise<void> {
    await using _ = this.#references.hold();
    await attempt(`sync ${this.name}`, promisify(fdatasync)(this.#fd));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.#references.first[Symbol.asyncDispose]();
  }
}

/** Opens a local file that will not change. Cached reads are synchronous, and the rest go through io_uring. */
export function openFile(path: string): Promise<ByteSource> {
  return LocalFile.open(path, "r");
}
