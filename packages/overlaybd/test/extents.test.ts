import * as fc from "fast-check";
import { expect, test } from "vitest";
import { buildIndex, findExtent } from "../src/extents/extent-index.ts";
import { ExtentMap } from "../src/extents/extent-map.ts";
import { type Extents, LAYER_SHIFT, LENGTH_MASK, WORDS, ZEROED } from "../src/extents/extents.ts";
import { overlayAll } from "../src/extents/overlay.ts";

const SECTORS = 4096;

type Write = [start: number, sectors: number, zeroed: boolean];

/** Enough small writes to split many leaves, and a few that cross them. */
const writes = fc.array<Write>(
  fc.tuple(
    fc.noBias(fc.nat(SECTORS - 1)),
    fc.oneof(
      { weight: 200, arbitrary: fc.integer({ min: 1, max: 4 }) },
      { weight: 1, arbitrary: fc.integer({ min: 1, max: 900 }) },
    ),
    fc.boolean(),
  ),
  { maxLength: 1200, size: "max" },
);

/** Applies writes to a map and to a plain array, which says for each sector where it is. */
function apply(list: Write[], base: number, model: string[], layer: number): Extents {
  const map = new ExtentMap();
  let slot = 8;
  for (const [start, wanted, zeroed] of list) {
    const sectors = Math.min(wanted, SECTORS - start);
    map.set(base + start, sectors, zeroed ? 0 : slot, zeroed);
    for (let i = 0; i < sectors; i++) model[start + i] = zeroed ? "zeros" : `${layer}:${slot++}`;
  }
  return map.extents();
}

test("maps, overlays and lookups agree with an array, anywhere in 2 TiB", async () => {
  const bases = fc.constantFrom(0, 2 ** 31 - SECTORS / 2, 2 ** 32 - SECTORS);
  const property = fc.asyncProperty(fc.array(writes, { maxLength: 5 }), bases, async (layers, base) => {
    const model = Array.from({ length: SECTORS }, () => "gap");
    const index = await buildIndex(await overlayAll(layers.map((list, layer) => apply(list, base, model, layer))));
    const { extents } = index;
    let next = 0;
    const found = model.map((_, i) => {
      while (next < extents.length && extents[next] + (extents[next + 2] & LENGTH_MASK) <= base + i) next += WORDS;
      if (findExtent(index, base + i) !== next) return "lost";
      if (next === extents.length || extents[next] > base + i) return "gap";
      const meta = extents[next + 2];
      return meta & ZEROED ? "zeros" : `${meta >>> LAYER_SHIFT}:${extents[next + 1] + base + i - extents[next]}`;
    });
    expect(found).toEqual(model);
  });
  await fc.assert(property, { seed: 1, numRuns: 60 });
});
