import { expect, test } from "vitest";
import { reportingOrder } from "../../src/guest/reclaim.ts";

test("larger guests report larger blocks, so that Firecracker never runs out of mappings", () => {
  expect([0, 0.25, 1, 2, 8, 64, 128, 512].map((gib) => reportingOrder(gib * 2 ** 30))).toEqual([
    3, 3, 3, 4, 6, 9, 10, 10,
  ]);
});
