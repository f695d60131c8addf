import { formatBytes } from "./output.ts";

const REDRAW_MS = 100;
const LOG_LINE_MS = 2000;

/** Shows how far long work has come, on standard error: in place on a terminal, else a line now and then. */
export class Progress implements Disposable {
  readonly #interactive = process.stderr.isTTY === true;
  #shownAt = performance.now();
  #drawn = false;

  update(label: string, doneBytes: number, totalBytes?: number): void {
    const now = performance.now();
    if (now - this.#shownAt < (this.#interactive ? REDRAW_MS : LOG_LINE_MS)) return;
    this.#shownAt = now;
    const share = totalBytes ? ` of ${formatBytes(totalBytes)} (${Math.floor((100 * doneBytes) / totalBytes)}%)` : "";
    const line = `${label}: ${formatBytes(doneBytes)}${share}`;
    process.stderr.write(this.#interactive ? `\r\x1b[K${line}` : `${line}\n`);
    this.#drawn = this.#interactive;
  }

  [Symbol.dispose](): void {
    if (this.#drawn) process.stderr.write("\r\x1b[K");
  }
}
