import type { ByteSource } from "../byte-source.ts";
import { ExtentMap } from "../extents/extent-map.ts";
import type { FileSystem, WritableFile } from "../io/file-system.ts";
import { readBytes } from "../io/sources.ts";
import { SECTOR } from "../limits.ts";
import { ENTRY_BYTES, ENTRY_WORDS, putEntry } from "../lsmt/entries.ts";
import { type LogVisitor, replayLog } from "../lsmt/log.ts";

const HEADER_BYTES = 64;
const MAGIC = "varve journal 1 ";

function header(files: FileSystem): Buffer {
  return Buffer.from(`${MAGIC}${files.bootId}`.padEnd(HEADER_BYTES, "\0"), "latin1");
}

export async function isOfThisBoot(files: FileSystem, journal: ByteSource): Promise<boolean> {
  return journal.size >= HEADER_BYTES && header(files).equals(await readBytes(journal, 0, HEADER_BYTES));
}

export function replayJournalFile(journal: ByteSource, visit: LogVisitor, signal?: AbortSignal): Promise<void> {
  return replayLog(journal, HEADER_BYTES, visit, signal);
}

/**
 * Replays a journal as far as its data exists. It may not, even in the same boot, if the file system lost its device and
 * was mounted again. Says whether all of it did.
 */
export async function applyJournal(
  replay: (visit: LogVisitor) => Promise<void>,
  data: Pick<WritableFile, "dataExtents">,
  map: ExtentMap,
): Promise<boolean> {
  const present = new ExtentMap();
  for (const { position, length } of data.dataExtents())
    present.set(position / SECTOR, Math.floor(length / SECTOR), 0, false);
  let whole = true;
  await replay((start, sectors, slot) => {
    if (slot === 0) return map.set(start, sectors, 0, true);
    for (let done = 0; done < sectors; done += present.sectors) {
      present.seek(slot + done, sectors - done);
      if (present.mapped) map.set(start + done, present.sectors, slot + done, false);
      else whole = false;
    }
  });
  return whole;
}

/**
 * The index entries that no flush has covered yet, so that a killed process loses no write. It is never synced, and
 * counts only during the boot that wrote it: after a power loss its entries could point at data that never arrived.
 */
export class Journal implements AsyncDisposable {
  readonly #files: FileSystem;
  readonly #path: string;
  readonly #words = new Uint32Array(ENTRY_WORDS);
  readonly #entry = new Uint8Array(this.#words.buffer);
  #file: WritableFile;
  #count = 0;
  #inDoubt = false;
  #closing: Promise<unknown> = Promise.resolve();

  private constructor(files: FileSystem, path: string, file: WritableFile) {
    this.#files = files;
    this.#path = path;
    this.#file = file;
  }

  static async create(files: FileSystem, path: string): Promise<Journal> {
    await using undo = new AsyncDisposableStack();
    const file = undo.use(files.create(path));
    file.write(0, HEADER_BYTES, header(files), 0);
    undo.move();
    return new Journal(files, path, file);
  }

  /** Gives `undefined` unless this boot wrote it. */
  static async open(files: FileSystem, path: string): Promise<Journal | undefined> {
    await using undo = new AsyncDisposableStack();
    const file = undo.use(await files.open(path));
    if (!file || !(await isOfThisBoot(files, file))) return undefined;
    undo.move();
    return new Journal(files, path, file);
  }

  get count(): number {
    return this.#count;
  }

  /** REQUIRES: called once, on a journal from `open`, before any other use. */
  replay(visit: LogVisitor, signal?: AbortSignal): Promise<void> {
    const counting: LogVisitor = (start, sectors, slot, position) => {
      this.#count = (position - HEADER_BYTES) / ENTRY_BYTES + 1;
      visit(start, sectors, slot, position);
    };
    return replayJournalFile(this.#file, counting, signal);
  }

  /** Slot 0 stands for zeros. */
  append(start: number, sectors: number, slot: number): void {
    putEntry(this.#words, 0, start, sectors, slot, slot === 0);
    try {
      this.#file.writeSmall(HEADER_BYTES + this.#count * ENTRY_BYTES, this.#entry);
    } catch (error) {
      this.#inDoubt = true;
      this.settle();
      throw error;
    }
    this.#count++;
  }

  /**
   * An append that failed may have arrived all the same, and a replay would put it on top of later writes. This erases it
   * or throws, and so must come before any write to the data.
   */
  settle(): void {
    if (!this.#inDoubt) return;
    const position = HEADER_BYTES + this.#count * ENTRY_BYTES;
    const found = Buffer.alloc(ENTRY_BYTES);
    if (position + ENTRY_BYTES <= this.#file.size) this.#file.readSync(position, ENTRY_BYTES, found, 0);
    // Writing only if need be lets overwrites go on while the disk is full.
    if (found.some((byte) => byte !== 0)) this.#file.write(position, ENTRY_BYTES, found.fill(0), 0);
    this.#inDoubt = false;
  }

  entriesFrom(first: number): Uint8Array {
    const bytes = Buffer.allocUnsafeSlow((this.#count - first) * ENTRY_BYTES);
    this.#file.readSync(HEADER_BYTES + first * ENTRY_BYTES, bytes.length, bytes, 0);
    return bytes;
  }

  /** Replaces all entries, in one step as far as a kill can tell. */
  replace(entries: Uint8Array): void {
    let spare = this.#files.create(`${this.#path}.new`);
    try {
      spare.write(0, HEADER_BYTES + entries.length, Buffer.concat([header(this.#files), entries]), 0);
      this.#files.rename(`${this.#path}.new`, this.#path);
      [this.#file, spare] = [spare, this.#file];
      this.#count = entries.length / ENTRY_BYTES;
    } finally {
      this.#closing = Promise.allSettled([this.#closing, spare[Symbol.asyncDispose]()]).then(() => {});
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.all([this.#closing, this.#file[Symbol.asyncDispose]()]);
  }
}
