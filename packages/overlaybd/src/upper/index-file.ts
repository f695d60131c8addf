import { dirname } from "node:path";
import type { FileSystem, WritableFile } from "../io/file-system.ts";
import { ENTRY_BYTES } from "../lsmt/entries.ts";
import { encodeHeader, Flag, HEADER_BYTES, type Header } from "../lsmt/header.ts";

/** The index header that goes with a data header. */
export function encodeIndexHeader(data: Header): Buffer {
  return encodeHeader({ ...data, flags: data.flags & ~Flag.data, indexPosition: HEADER_BYTES });
}

/** An upper's index file, as upstream reads it. An entry gets here only once its data is durable. */
export class IndexFile implements AsyncDisposable {
  /** False when the file may end in a torn append, or its name may not be durable. `rewrite` mends both. */
  appendable: boolean;
  /** True until the first sync, which a new file's header needs even if it has no entries. */
  unsynced = true;
  readonly #files: FileSystem;
  readonly #path: string;
  #file: WritableFile;

  constructor(files: FileSystem, path: string, file: WritableFile, appendable: boolean) {
    this.#files = files;
    this.#path = path;
    this.#file = file;
    this.appendable = appendable;
  }

  get count(): number {
    return Math.floor((this.#file.size - HEADER_BYTES) / ENTRY_BYTES);
  }

  async append(entries: Uint8Array): Promise<void> {
    this.appendable = false;
    this.#file.write(this.#file.size, entries.length, entries, 0);
    await this.#file.sync();
    this.appendable = true;
    this.unsynced = false;
  }

  async rewrite(header: Header, entries: Uint8Array): Promise<void> {
    this.appendable = false;
    let spare = this.#files.create(`${this.#path}.new`);
    try {
      spare.write(0, HEADER_BYTES, encodeIndexHeader(header), 0);
      spare.write(HEADER_BYTES, entries.length, entries, 0);
      await spare.sync();
      this.#files.rename(`${this.#path}.new`, this.#path);
      [this.#file, spare] = [spare, this.#file];
    } finally {
      await spare[Symbol.asyncDispose]();
    }
    await this.#files.syncDirectory(dirname(this.#path));
    this.appendable = true;
    this.unsynced = false;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.#file[Symbol.asyncDispose]();
  }
}
