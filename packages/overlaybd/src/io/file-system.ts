import type { ByteSource } from "../byte-source.ts";

/** A file of an upper directory. Nothing written to it is safe from power loss before `sync`. */
export interface WritableFile extends ByteSource {
  /** Changes when the file becomes a layer. */
  name: string;
  /** How many names the file has. */
  links(): number;
  /** The parts of the file that hold data, in order. */
  dataExtents(): Iterable<{ position: number; length: number }>;
  readSync(position: number, length: number, target: Uint8Array, targetOffset: number): void;
  write(position: number, length: number, source: Uint8Array, sourceOffset: number): void;
  /** Writes a few bytes as cheaply as it can. It may lengthen the file with zeros. */
  writeSmall(position: number, source: Uint8Array): void;
  /** Sets space aside for coming writes if it can. It changes nothing that can be read. */
  reserve(position: number, length: number): void;
  /** Frees a range's space if the file system can, after which it reads as zeros. */
  release(position: number, length: number): void;
  truncate(size: number): void;
  sync(): Promise<void>;
}

/** All that an upper asks of the system, so that tests can run it on a disk that loses power. */
export interface FileSystem {
  /** Changes whenever writes that were not synced may have been lost. At most 48 ASCII characters. */
  readonly bootId: string;
  /** Makes the directory if it is missing, and keeps other openers out of it. */
  lockDirectory(path: string): Promise<AsyncDisposable & { readonly created: readonly string[] }>;
  list(directory: string): Promise<string[]>;
  /** Gives `undefined` for a missing file. */
  open(path: string): Promise<WritableFile | undefined>;
  /** Empties a file that is there already. */
  create(path: string): WritableFile;
  link(existing: string, path: string): void;
  rename(from: string, to: string): void;
  /** A missing file is no error. */
  remove(path: string): Promise<void>;
  /** Makes the names in a directory durable. A missing directory is no error. */
  syncDirectory(path: string): Promise<void>;
}
