import { join } from "node:path";
import { expect } from "vitest";
import { output } from "./run.ts";

export const BENCH = join(import.meta.dirname, "../../bench/run.ts");

/** Even at a small size these build several templates or boot the lab, which CI has no time for. */
export const SLOW_ROWS = [
  "interpreter-start",
  "density",
  "burst",
  "density-create",
  "density-python",
  "rebuild",
  "peer-origin-bytes",
  "ublk-read-4k",
];

/** Runs the rows at a small size, in one process. */
export async function expectRows(ids: readonly string[]): Promise<void> {
  const rows = JSON.parse(await output(process.execPath, [BENCH, ...ids, "--small", "--json"]));
  const figures = { unit: expect.any(String), value: expect.any(Number), baseline: expect.any(Number) };
  expect(rows).toEqual(ids.map((id, at) => ({ id, ...figures, ratio: rows[at].value / rows[at].baseline })));
}
