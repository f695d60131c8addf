import { addon, checked, systemError } from "./addon.ts";

const native = addon as {
  commandsOpen(memory: Uint8Array, span: number): object | number;
  commandsDescriptor(ring: object): number;
  commandsSubmit(ring: object, commands: Int32Array, offset: number, length: number, withoutAdmin: boolean): number;
  commandsReap(ring: object, completions: Int32Array): number;
  commandsClose(ring: object): void;
};

const BATCH_MAX = 1024;
const COMMAND_WORDS = 8;

/** An io_uring for passthrough commands, in the shape that ublk gives them: two words, an address and a number. */
export class CommandRing implements Disposable {
  /** Readable while there are completions. */
  readonly fd: number;
  readonly #ring: object;
  readonly #batch = new Int32Array(BATCH_MAX * COMMAND_WORDS);
  #queued = 0;

  /** Commands point into `memory`, where the kernel may read or write up to `span` bytes for each. */
  constructor(memory: Uint8Array, span: number) {
    const ring = native.commandsOpen(memory, span);
    if (typeof ring === "number") throw systemError(ring, "io_uring_setup");
    this.#ring = ring;
    this.fd = native.commandsDescriptor(ring);
  }

  /** Adds a command to the next batch. `page` counts 4 KiB into the memory, and is -1 for no address. */
  queue(fd: number, opcode: number, token: number, first: number, second: number, page: number, number = 0): void {
    if (this.#queued === BATCH_MAX) this.submit();
    const batch = this.#batch;
    const at = this.#queued++ * COMMAND_WORDS;
    batch[at] = fd;
    batch[at + 1] = opcode;
    batch[at + 2] = token;
    batch[at + 3] = first;
    batch[at + 4] = second;
    batch[at + 5] = page;
    batch[at + 6] = number;
    batch[at + 7] = number === 0 ? 0 : number / 2 ** 32;
  }

  /** Issues the batch in one system call, optionally as a thread that lacks `CAP_SYS_ADMIN`. */
  submit(withoutAdmin = false): void {
    const length = this.#queued * COMMAND_WORDS * Int32Array.BYTES_PER_ELEMENT;
    this.#queued = 0;
    if (length > 0) checked(native.commandsSubmit(this.#ring, this.#batch, 0, length, withoutAdmin), "io_uring_enter");
  }

  /** Fills `completions` with pairs of a token and a result, and gives the number of pairs. It never waits. */
  reap(completions: Int32Array): number {
    return native.commandsReap(this.#ring, completions);
  }

  [Symbol.dispose](): void {
    native.commandsClose(this.#ring);
  }
}
