import { loadPages } from "@varve/native";
import { codeOf, messageOf } from "@varve/native/portable";
import type { ByteRange } from "./devices.ts";
import { DeviceError } from "./errors.ts";

/** The kernel's default read-ahead, which is the most that it reads for one piece of advice. */
const PIECE_BYTES = 128 << 10;
/** 8 GiB. */
const PIECES_MAX = 65_536;
/** Each takes a thread of libuv's pool, which by default has four. */
const LANES = 2;
const DEVICE_REMOVED = ["ENOENT", "ENOTCONN", "ECONNABORTED"];

function cutIntoPieces(ranges: readonly ByteRange[], size: number): Float64Array {
  const pieces: number[] = [];
  for (const [position, length] of ranges) {
    const end = Math.min(size, position + length);
    for (let at = position; at < end && pieces.length < 2 * PIECES_MAX; at += PIECE_BYTES) {
      pieces.push(at, Math.min(PIECE_BYTES, end - at));
    }
  }
  return Float64Array.from(pieces);
}

/**
 * Fills devices' page caches by reading them from the client's process. The daemon must not: filling a page waits for
 * any read of it, and a daemon that waits for itself can be neither killed nor replaced.
 */
export class Preloader {
  readonly #lanes: Promise<unknown>[] = Array.from({ length: LANES }, () => Promise.resolve());
  /** The attachment of each load that has not ended. */
  readonly #running = new Map<AbortController, string>();
  #turn = 0;

  /** `prepared` gives the device, or null if there is nothing to do. */
  async load(
    id: string,
    ranges: readonly ByteRange[],
    prepared: Promise<{ path: string; size: number } | null>,
  ): Promise<void> {
    const stopping = new AbortController();
    this.#running.set(stopping, id);
    try {
      const device = await prepared;
      if (device) await this.#inLane(device.path, cutIntoPieces(ranges, device.size), stopping.signal);
    } finally {
      this.#running.delete(stopping);
    }
  }

  stop(id: string): void {
    for (const [stopping, loading] of this.#running) if (loading === id) stopping.abort();
  }

  #inLane(path: string, pieces: Float64Array, signal: AbortSignal): Promise<void> {
    const lane = this.#turn++ % LANES;
    const loaded = this.#lanes[lane].then(async () => {
      try {
        if (!signal.aborted) await loadPages(path, pieces, signal);
      } catch (cause) {
        const code = codeOf(cause) ?? "EIO";
        if (signal.aborted || DEVICE_REMOVED.includes(code)) return;
        throw new DeviceError(code, `Cannot preload ${path}: ${messageOf(cause)}`, { cause });
      }
    });
    this.#lanes[lane] = loaded.catch(() => {});
    return loaded;
  }
}
