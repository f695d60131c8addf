import { createRequire } from "node:module";
import { join } from "node:path";
import { messageOf } from "@varve/native/portable";
import { ImageError } from "../errors.ts";

export type Handle = object;
type Transfer = (position: number, length: number) => void;

/** The functions of the files in c/, which describe them. Strings hold bytes, as Latin-1. */
interface Binding {
  format(buffer: Uint8Array, read: Transfer, write: Transfer, groups: number, uuid: Uint8Array): Handle;
  open(buffer: Uint8Array, read: Transfer, write: Transfer, writable: 0 | 1): Handle;
  grow(volume: Handle, groups: number): void;
  usage(volume: Handle): [blockSize: number, blocks: number, freeBlocks: number, freeInodes: number];
  close(volume: Handle): void;

  create(volume: Handle, inode: number, mode: number): [inode: number];
  destroy(volume: Handle, inode: number): void;
  status(volume: Handle, inode: number): [number, number, number, number, number, number, number, string];
  setMetadata(volume: Handle, inode: number, mode: number, uid: number, gid: number, s: number, ns: number): void;
  setLinks(volume: Handle, inode: number, links: number): void;
  setContent(volume: Handle, inode: number, size: number, body: Uint8Array): void;
  append(volume: Handle, inode: number, logical: number, countMax: number): [physical: number, count: number];
  extents(volume: Handle, inode: number): number[] | undefined;
  read(volume: Handle, inode: number, position: number, target: Uint8Array): [count: number];
  attributes(volume: Handle, inode: number): string[];
  setAttribute(volume: Handle, inode: number, name: string, value: Uint8Array): void;
  removeAttribute(volume: Handle, inode: number, name: string): void;

  entries(volume: Handle, directory: number): (string | number)[];
  startDirectory(volume: Handle, directory: number, parent: number): void;
  addEntry(volume: Handle, directory: number, name: string, inode: number, type: number): void;
  removeEntries(volume: Handle, directory: number, flags: Uint8Array): void;
}

function load(): Binding {
  try {
    return createRequire(import.meta.url)(join(import.meta.dirname, "..", "..", "build", "ext4.node"));
  } catch (cause) {
    const mend = "Build it with 'npm rebuild @varve/oci-lazy', or with 'npm run setup' in a checkout";
    const reason = messageOf(cause).split("\n")[0];
    throw new ImageError("IMAGE_LOCAL", `the binding to libext2fs does not load: ${reason}. ${mend}`, { cause });
  }
}

export const ext4 = load();
