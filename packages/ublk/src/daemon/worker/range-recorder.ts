import type { ByteRange } from "../../devices.ts";
import { PAGE_BYTES, TRACE_RANGES_MAX } from "../../limits.ts";

/** 4 GiB of distinct pages. */
const PAGES_MAX = 1 << 20;

/** The pages of a device that were read, as ranges in the order of their first reading. */
export class RangeRecorder {
  readonly #seen = new Set<number>();
  readonly #ranges: [position: number, length: number][] = [];

  get ranges(): ByteRange[] {
    return this.#ranges;
  }

  record(position: number, length: number, deviceSize: number): void {
    for (let page = Math.floor(position / PAGE_BYTES); page * PAGE_BYTES < position + length; page++) {
      if (this.#seen.has(page)) continue;
      const start = page * PAGE_BYTES;
      const last = this.#ranges.at(-1);
      const extendsLast = last !== undefined && last[0] + last[1] === start;
      if (this.#seen.size === PAGES_MAX || (!extendsLast && this.#ranges.length === TRACE_RANGES_MAX)) return;
      this.#seen.add(page);
      const bytes = Math.min(PAGE_BYTES, deviceSize - start);
      if (extendsLast) last[1] += bytes;
      else this.#ranges.push([start, bytes]);
    }
  }
}
