import { ext4, type Handle } from "./binding.ts";

const TRANSFER_SIZE = 64 * 1024;
/** A shorter target is kept in the inode. */
export const LONG_SYMLINK_SIZE = 60;
export const PATH_SIZE_MAX = 4095;

export interface Device {
  read(position: number, length: number, target: Uint8Array): void;
  write?(position: number, length: number, source: Uint8Array): void;
}

export interface Status {
  readonly mode: number;
  readonly uid: number;
  readonly gid: number;
  readonly links: number;
  readonly size: number;
  readonly seconds: number;
  readonly nanoseconds: number;
  /** What stands in place of a map of extents: a short symbolic link's target, or a device's number. */
  readonly body: string;
}

export interface DirectoryEntry {
  readonly name: string;
  readonly inode: number;
  readonly type: number;
}

/** The arguments by which the binding reaches a device. */
export function transfers(device: Device) {
  const buffer = Buffer.alloc(TRANSFER_SIZE);
  const read = (position: number, length: number): void => device.read(position, length, buffer);
  const write = (position: number, length: number): void => device.write?.(position, length, buffer);
  return [buffer, read, write] as const;
}

/** Reads an ext4 file system. Names and other byte strings are held as Latin-1. */
export class Volume {
  protected readonly handle: Handle;

  protected constructor(handle: Handle) {
    this.handle = handle;
  }

  static openReadOnly(device: Device): Volume {
    return new Volume(ext4.open(...transfers(device), 0));
  }

  get blockSize(): number {
    return ext4.usage(this.handle)[0];
  }

  status(inode: number): Status {
    const [mode, uid, gid, links, size, seconds, nanoseconds, body] = ext4.status(this.handle, inode);
    return { mode, uid, gid, links, size, seconds, nanoseconds, body };
  }

  /** In their order on disk, without `.` and `..`. */
  entries(directory: number): DirectoryEntry[] {
    const flat = ext4.entries(this.handle, directory);
    return Array.from({ length: flat.length / 3 }, (_, at) => ({
      name: flat[3 * at] as string,
      inode: flat[3 * at + 1] as number,
      type: flat[3 * at + 2] as number,
    }));
  }

  attributes(inode: number): Map<string, string> {
    const flat = ext4.attributes(this.handle, inode);
    const attributes = new Map(Array.from({ length: flat.length / 2 }, (_, at) => [flat[2 * at], flat[2 * at + 1]]));
    // This one is the content of a small file, where that is kept in its inode.
    attributes.delete("system.data");
    return attributes;
  }

  /** Triples of a block of the file, a block of the device and a count, unless the file is mapped in an older way. */
  extents(inode: number): number[] | undefined {
    return ext4.extents(this.handle, inode);
  }

  read(inode: number, position: number, target: Uint8Array): number {
    return ext4.read(this.handle, inode, position, target)[0];
  }

  linkTarget(inode: number): string {
    const { size, body } = this.status(inode);
    if (size < LONG_SYMLINK_SIZE && body) return body.slice(0, size);
    const target = Buffer.alloc(Math.min(size, PATH_SIZE_MAX));
    return target.toString("latin1", 0, this.read(inode, 0, target));
  }
}
