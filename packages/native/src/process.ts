import { constants } from "node:os";
import { addon, checked } from "./addon.ts";
import { closeDescriptor } from "./files.ts";
import { ReadableWatch } from "./watch.ts";

const native = addon as {
  processOpen(pid: number): number;
  processSignal(fd: number, signal: number): number;
  processReadMemoryLater(pid: number, ranges: Float64Array, target: Uint8Array): Promise<number>;
};

/** A process, child or not, held by a pidfd, so that a later process with its number is never taken for it. */
export class ProcessHandle implements Disposable {
  readonly pid: number;
  /** Resolves when the process has ended. It never settles if the handle is disposed of first. */
  readonly exited: Promise<void>;
  readonly #watch: ReadableWatch;
  #fd: number | undefined;

  private constructor(pid: number, fd: number) {
    const { promise, resolve } = Promise.withResolvers<void>();
    this.pid = pid;
    this.exited = promise;
    this.#fd = fd;
    this.#watch = new ReadableWatch(fd, () => {
      this[Symbol.dispose]();
      resolve();
    });
  }

  /** Gives `undefined` if there is no such process. */
  static open(pid: number): ProcessHandle | undefined {
    const fd = native.processOpen(pid);
    // A number that now names another process's thread gives EINVAL or ENOENT, by the kernel's version.
    const { ESRCH, EINVAL, ENOENT } = constants.errno;
    if ([ESRCH, EINVAL, ENOENT].includes(-fd)) return undefined;
    return new ProcessHandle(pid, checked(fd, "pidfd_open"));
  }

  /** Gives false if the process is gone, or the handle disposed of. */
  kill(signal: NodeJS.Signals): boolean {
    if (this.#fd === undefined) return false;
    const result = native.processSignal(this.#fd, constants.signals[signal]);
    return result !== -constants.errno.ESRCH && checked(result, "pidfd_send_signal") === 0;
  }

  /** Whether waiting for the exit keeps the event loop running, as it does at first. */
  keepAlive(on: boolean): void {
    this.#watch.keepAlive(on);
  }

  /** Lets go of the process, which runs on. */
  [Symbol.dispose](): void {
    if (this.#fd === undefined) return;
    this.#watch[Symbol.dispose]();
    closeDescriptor(this.#fd);
    this.#fd = undefined;
  }
}

/**
 * Copies any number of ranges of a process's memory, end to end, into `target`, and gives their total length. `ranges`
 * holds pairs of an address and a length. It copies all or throws: `EFAULT` for an unmapped address, `EOVERFLOW` if
 * `target` is too short. It runs on the thread pool, so leave both arrays alone until it settles.
 */
export async function readProcessMemory(pid: number, ranges: Float64Array, target: Uint8Array): Promise<number> {
  return checked(await native.processReadMemoryLater(pid, ranges, target), "process_vm_readv");
}
