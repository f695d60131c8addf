import type { Socket } from "node:net";
import type { VmConsole } from "./vmm.ts";

const CHARACTERS_KEPT = 8192;

/** The end of what a VM has written to one of its outputs. */
export class OutputTail implements VmConsole {
  readonly closed: Promise<unknown>;
  readonly #source: Socket;
  readonly #listeners = new Set<(text: string) => void>();
  #tail = "";

  constructor(source: Socket) {
    this.#source = source;
    this.closed = new Promise((resolve) => source.once("close", resolve));
    source.setEncoding("utf8").on("data", (text: string) => {
      this.#tail = (this.#tail + text).slice(-CHARACTERS_KEPT);
      for (const listener of this.#listeners) listener(text);
    });
  }

  tail(): string {
    return this.#tail;
  }

  listen(listener: (text: string) => void): Disposable {
    this.#listeners.add(listener);
    return { [Symbol.dispose]: () => void this.#listeners.delete(listener) };
  }

  close(): void {
    this.#source.destroy();
  }
}
