import type { ByteSource } from "../byte-source.ts";
import type { ExtentMap } from "../extents/extent-map.ts";
import { SECTOR } from "../limits.ts";
import type { TraceRecorder } from "../trace.ts";
import type { Miss, View } from "../view.ts";

/** Reads a generation's data through its map. Where that is silent, `below` decides. */
export class MapView implements View {
  readonly #map: ExtentMap;
  readonly #data: ByteSource;
  readonly #below: View;

  constructor(map: ExtentMap, data: ByteSource, below: View) {
    this.#map = map;
    this.#data = data;
    this.#below = below;
  }

  copy(
    position: number,
    length: number,
    target: Uint8Array,
    targetOffset: number,
    misses: Miss[] | undefined,
    trace: TraceRecorder | undefined,
  ): boolean {
    const map = this.#map;
    for (let done = 0; done < length; ) {
      const sector = Math.floor((position + done) / SECTOR);
      const skip = position + done - sector * SECTOR;
      const offset = targetOffset + done;
      map.seek(sector, Math.ceil((skip + length - done) / SECTOR));
      const count = Math.min(length - done, map.sectors * SECTOR - skip);
      const from = map.slot * SECTOR + skip;
      if (!map.mapped) {
        if (!this.#below.copy(position + done, count, target, offset, misses, trace)) return false;
      } else if (map.zeroed) target.fill(0, offset, offset + count);
      else if (!this.#data.tryRead(from, count, target, offset)) {
        if (!misses) return false;
        misses.push({ source: this.#data, position: from, length: count, targetOffset: offset });
      }
      done += count;
    }
    return true;
  }
}
