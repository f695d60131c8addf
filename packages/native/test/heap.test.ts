import { expect, test } from "vitest";
import { trimHeap } from "../src/index.ts";

const MIB = 2 ** 20;

test("buffers that were freed between live ones stop counting as resident", async () => {
  const buffers = Array.from({ length: 2048 }, () => Buffer.allocUnsafeSlow(64 << 10).fill(1));
  for (const [index, { buffer }] of buffers.entries()) if (index % 8 > 0) buffer.transfer(0);
  const before = process.memoryUsage.rss();
  await trimHeap();
  expect(before - process.memoryUsage.rss()).toBeGreaterThan(64 * MIB);
  expect(buffers[2040].every((byte) => byte === 1)).toBe(true);
});
