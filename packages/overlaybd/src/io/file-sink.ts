import { createHash, randomBytes } from "node:crypto";
import { type FileHandle, open, rename, stat } from "node:fs/promises";
import { dirname, join } from "node:path";
import { alignedBuffer } from "@varve/native";
import { attempt, invalidArgument } from "../errors.ts";
import { localFileSystem } from "./local-file-system.ts";

const BUFFER_BYTES = 1024 * 1024;
/** Below this, copying costs less than a trip to the thread pool. */
const DIRECT_BYTES_MIN = 128 * 1024;

/** Bytes written in order. The caller may reuse its array once the promise has settled. */
export interface Sink {
  append(bytes: Uint8Array): Promise<void>;
}

/** Writes a file under a temporary name, so that `path` never holds a part of one. */
export class FileSink implements Sink, AsyncDisposable {
  readonly #path: string;
  readonly #temporary: string;
  readonly #file: FileHandle;
  readonly #buffer = alignedBuffer(BUFFER_BYTES);
  #buffered = 0;
  #written = 0;
  #published = false;

  private constructor(path: string, temporary: string, file: FileHandle) {
    this.#path = path;
    this.#temporary = temporary;
    this.#file = file;
  }

  static async create(path: string): Promise<FileSink> {
    // The rename would put a file in the place of a device such as /dev/null.
    const existing = await stat(path).catch(() => undefined);
    if (existing && !existing.isFile()) throw invalidArgument(`${path} is not a regular file. Name a file to write.`);
    const temporary = join(dirname(path), `.layer-${randomBytes(8).toString("hex")}.partial`);
    return new FileSink(path, temporary, await attempt(`create ${path}`, open(temporary, "wx+")));
  }

  get size(): number {
    return this.#written + this.#buffered;
  }

  async append(bytes: Uint8Array): Promise<void> {
    const direct = bytes.length >= DIRECT_BYTES_MIN;
    if (direct || bytes.length > BUFFER_BYTES - this.#buffered) await this.#drain();
    if (direct) {
      await this.#write(this.#written, bytes);
      this.#written += bytes.length;
    } else {
      this.#buffer.set(bytes, this.#buffered);
      this.#buffered += bytes.length;
    }
  }

  async overwrite(position: number, bytes: Uint8Array): Promise<void> {
    await this.#drain();
    await this.#write(position, bytes);
  }

  /** Reads the file back, because its first bytes are written last. */
  async digest(signal?: AbortSignal): Promise<string> {
    await this.#drain();
    const hash = createHash("sha256");
    for (let position = 0; position < this.#written; ) {
      signal?.throwIfAborted();
      const { bytesRead } = await attempt(
        `read ${this.#path}`,
        this.#file.read(this.#buffer, 0, BUFFER_BYTES, position),
      );
      if (bytesRead === 0) throw invalidArgument(`${this.#temporary} was cut short while it was being written.`);
      hash.update(this.#buffer.subarray(0, bytesRead));
      position += bytesRead;
    }
    return `sha256:${hash.digest("hex")}`;
  }

  async publish(sync: boolean): Promise<void> {
    await this.#drain();
    if (sync) await attempt(`sync ${this.#path}`, this.#file.datasync());
    await attempt(`close ${this.#path}`, this.#file.close());
    await attempt(`create ${this.#path}`, rename(this.#temporary, this.#path));
    this.#published = true;
    if (sync) await localFileSystem.syncDirectory(dirname(this.#path));
  }

  async #drain(): Promise<void> {
    await this.#write(this.#written, this.#buffer.subarray(0, this.#buffered));
    this.#written += this.#buffered;
    this.#buffered = 0;
  }

  async #write(position: number, bytes: Uint8Array): Promise<void> {
    for (let done = 0; done < bytes.length; ) {
      const writing = this.#file.write(bytes, done, Math.min(bytes.length - done, 2 ** 30), position + done);
      done += (await attempt(`write ${this.#path}`, writing)).bytesWritten;
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    if (this.#published) return;
    await localFileSystem.remove(this.#temporary);
    await this.#file.close();
  }
}
