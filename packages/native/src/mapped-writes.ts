import { addon } from "./addon.ts";

const native = addon as {
  windowOpen(fd: number, length: number): object | number;
  windowWrite(window: object, position: number, source: Uint8Array): boolean;
  windowClose(window: object): void;
};

/** Small writes to a file with no system call. They are in the page cache at once, as if written. */
export class MappedWriter implements Disposable {
  readonly #window: object | number;

  /** Maps the first `length` bytes of a file that is at least that long. */
  constructor(fd: number, length: number) {
    this.#window = native.windowOpen(fd, length);
  }

  /**
   * Gives false if the file cannot be mapped, the range lies outside the mapping, or the kernel refuses the page, as on a
   * full disk. An ordinary write then does the job, or says why not.
   */
  tryWrite(position: number, source: Uint8Array): boolean {
    return typeof this.#window !== "number" && native.windowWrite(this.#window, position, source);
  }

  [Symbol.dispose](): void {
    if (typeof this.#window !== "number") native.windowClose(this.#window);
  }
}
