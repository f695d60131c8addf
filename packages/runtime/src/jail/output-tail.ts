import type { OnReadOpts, Socket } from "node:net";
import { StringDecoder } from "node:string_decoder";
import { stripVTControlCharacters } from "node:util";
import { waitAtMost } from "../async/settle.ts";
import type { VmConsole } from "../vmm/vmm.ts";

const CHARACTERS_KEPT = 8192;
const LINE_CHARACTERS_MAX = 300;
/** A serial port sends one byte at a time. With this between reads, a flood slows its writer and not the server. */
const READ_INTERVAL_MS = 20;
/** A pipe that was opened after its writer had gone never reports its end. */
const DRAIN_MS_MAX = 1000;

/** The end of what a VM has written to one of its outputs. */
export class OutputTail implements VmConsole {
  readonly #closed: Promise<unknown>;
  readonly #source: Socket;
  readonly #listeners = new Set<(text: string) => void>();
  #tail = "";
  #hurried = false;

  constructor(open: (onread: OnReadOpts) => Socket) {
    const decoder = new StringDecoder();
    const buffer = Buffer.allocUnsafe(CHARACTERS_KEPT);
    const callback = (length: number): boolean => {
      const text = decoder.write(buffer.subarray(0, length));
      this.#tail = (this.#tail + text).slice(-CHARACTERS_KEPT);
      for (const listener of this.#listeners) listener(text);
      if (this.#hurried) return true;
      setTimeout(() => this.#source.resume(), READ_INTERVAL_MS);
      return false;
    };
    this.#source = open({ buffer, callback }).on("error", () => {});
    this.#closed = new Promise((resolve) => this.#source.once("close", resolve));
  }

  tail(): string {
    return this.#tail;
  }

  /** Fit to be shown: short, and without control characters. */
  lines(): string[] {
    return stripVTControlCharacters(this.#tail)
      .split(/[\r\n]+/)
      .filter((line) => line.trim() !== "")
      .map((line) => line.replace(/\p{Cc}/gu, " ").slice(0, LINE_CHARACTERS_MAX));
  }

  listen(listener: (text: string) => void): Disposable {
    this.#listeners.add(listener);
    return { [Symbol.dispose]: () => void this.#listeners.delete(listener) };
  }

  /** Reads the rest, once the writer has ended. */
  async drain(): Promise<void> {
    this.#hurried = true;
    this.#source.resume();
    await waitAtMost(DRAIN_MS_MAX, this.#closed);
    this.close();
  }

  close(): void {
    this.#source.destroy();
  }
}
