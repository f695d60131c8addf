import { addon, checked, systemError } from "./addon.ts";

const native = addon as {
  mappingCreateFile(name: string, size: number): number;
  mappingOpen(fd: number, position: number, length: number, writable: boolean): ArrayBuffer | number;
  mappingClose(buffer: ArrayBuffer): number;
};

/** A sparse file in memory. Close it with `closeDescriptor`. */
export function createMemoryFile(name: string, size: number): number {
  return checked(native.mappingCreateFile(name, size), "memfd_create");
}

/** A shared mapping. Writing to a read-only one, or touching one past its file's end, kills the process. */
export class Mapping implements Disposable {
  readonly buffer: ArrayBuffer;

  constructor(fd: number, position: number, length: number, access: "read" | "write") {
    const buffer = native.mappingOpen(fd, position, length, access === "write");
    if (typeof buffer === "number") throw systemError(buffer, "mmap");
    this.buffer = buffer;
  }

  /** Lets go of the file. The buffer then holds zeros. */
  [Symbol.dispose](): void {
    checked(native.mappingClose(this.buffer), "mmap");
  }
}
