import { addon, systemError } from "./addon.ts";

const native = addon as {
  watchStart(fd: number, callback: () => void): object | number;
  watchKeepAlive(watch: object, on: boolean): void;
  watchStop(watch: object): void;
};

/**
 * Calls back on each turn of this thread's event loop while a descriptor is readable. It makes the descriptor
 * non-blocking. Dispose of the watch before closing the descriptor.
 */
export class ReadableWatch implements Disposable {
  readonly #watch: object;

  constructor(fd: number, callback: () => void) {
    const watch = native.watchStart(fd, callback);
    if (typeof watch === "number") throw systemError(watch, "poll");
    this.#watch = watch;
  }

  /** Whether the watch keeps the event loop running, as it does at first. */
  keepAlive(on: boolean): void {
    native.watchKeepAlive(this.#watch, on);
  }

  [Symbol.dispose](): void {
    native.watchStop(this.#watch);
  }
}
