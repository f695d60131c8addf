import { nextTurn } from "../tasks.ts";
import { EXTENTS_PER_TURN, ExtentBuilder, type Extents, LAYER_SHIFT, LENGTH_MASK, WORDS } from "./extents.ts";

class Overlay {
  readonly output: ExtentBuilder;
  readonly #lower: Extents;
  readonly #upper: Extents;
  readonly #upperLayer: number;
  #atLower = 0;
  #atUpper = 0;
  /** The output is complete up to this sector. */
  #covered = 0;

  constructor(lower: Extents, upper: Extents, upperLayer: number) {
    this.output = new ExtentBuilder((lower.length + upper.length) / WORDS);
    this.#lower = lower;
    this.#upper = upper;
    this.#upperLayer = upperLayer << LAYER_SHIFT;
  }

  /** Says whether work is left. */
  advance(): boolean {
    const lower = this.#lower;
    const upper = this.#upper;
    for (let step = 0; step < EXTENTS_PER_TURN; step++) {
      const low = this.#atLower;
      const up = this.#atUpper;
      const upperStart = up < upper.length ? upper[up] : Number.POSITIVE_INFINITY;
      if (low < lower.length && lower[low] < upperStart) {
        const lowerEnd = lower[low] + (lower[low + 2] & LENGTH_MASK);
        const start = Math.max(lower[low], this.#covered);
        const end = Math.min(lowerEnd, upperStart);
        const meta = (lower[low + 2] & ~LENGTH_MASK) | (end - start);
        if (start < end) this.output.push(start, lower[low + 1] + start - lower[low], meta);
        if (lowerEnd <= upperStart) {
          this.#atLower += WORDS;
          continue;
        }
      }
      if (up === upper.length) return false;
      this.output.push(upperStart, upper[up + 1], upper[up + 2] + this.#upperLayer);
      this.#covered = upperStart + (upper[up + 2] & LENGTH_MASK);
      this.#atUpper += WORDS;
    }
    return true;
  }
}

/** What shows when `upper` lies on `lower`. The layers of `upper` are numbered from `upperLayer` in the result. */
export async function overlay(
  lower: Extents,
  upper: Extents,
  upperLayer: number,
  signal?: AbortSignal,
): Promise<Extents> {
  const work = new Overlay(lower, upper, upperLayer);
  while (work.advance()) await nextTurn(signal);
  return work.output.finish();
}

/** Overlays the extents of layers, bottom first, by halves, so that each extent is copied only log2(layers) times. */
export async function overlayAll(layers: readonly Extents[], signal?: AbortSignal): Promise<Extents> {
  if (layers.length <= 1) return layers[0] ?? new Uint32Array();
  const half = layers.length >>> 1;
  const lower = await overlayAll(layers.slice(0, half), signal);
  const upper = await overlayAll(layers.slice(half), signal);
  await nextTurn(signal);
  return overlay(lower, upper, half, signal);
}
