import * as fc from "fast-check";
import { expect, test } from "vitest";
import { addon } from "../src/addon.ts";
import { alignedBuffer, crc32c, isAllZero, leadingRun, sharedTable } from "../src/index.ts";

const native = addon as {
  crc32cUpdatePortable(seed: number, bytes: Uint8Array, offset: number, length: number): number;
  alignmentGap(bytes: ArrayBufferView, alignment: number): number;
};

test("CRC-32C gives the published check values", () => {
  const digits = Buffer.from("123456789");
  expect(~crc32c(~0, digits) >>> 0).toBe(0xe3069283);
  expect(crc32c(0, digits)).toBe(0x58e3fa20);
  expect(crc32c(100007, digits)).toBe(0x3c9bd4e0);
});

test("the processor's CRC agrees with the portable one, at any length and alignment", async () => {
  const property = fc.property(
    fc.uint8Array({ maxLength: 2000, size: "max" }),
    fc.nat(9),
    fc.integer(),
    (bytes, skip, seed) => {
      const offset = Math.min(skip, bytes.length);
      expect(crc32c(seed, bytes, offset)).toBe(
        native.crc32cUpdatePortable(seed, bytes, offset, bytes.length - offset) >>> 0,
      );
    },
  );
  await fc.assert(property, { seed: 1, numRuns: 300 });
});

test("zeros are found to the byte, and runs to the block", () => {
  const bytes = new Uint8Array(new SharedArrayBuffer(100));
  bytes[45] = bytes[50] = 1;
  expect([isAllZero(bytes, 0, 45), isAllZero(bytes, 0, 46), isAllZero(bytes, 45, 1), isAllZero(bytes, 100)]).toEqual([
    true,
    false,
    false,
    true,
  ]);
  expect([leadingRun(bytes, 0, 100, 10), leadingRun(bytes, 40, 60, 10), leadingRun(bytes, 60, 35, 10)]).toEqual([
    -40, 20, -35,
  ]);
  expect(leadingRun(bytes, 3, 97, 10, 7)).toBe(-37);
});

test("a range outside its array is refused", () => {
  const bytes = new Uint8Array(8);
  for (const [offset, length] of [
    [0, 9],
    [9, 0],
    [-1, 1],
    [0, -1],
    [0.5, 1],
    [Number.NaN, 1],
    [2 ** 32, 1],
    [4, 2 ** 32 + 1],
  ]) {
    expect(() => crc32c(0, bytes, offset, length)).toThrow(RangeError);
  }
  bytes.buffer.transfer();
  expect(() => isAllZero(bytes, 0, 8)).toThrow(RangeError);
});

test("aligned memory is aligned", () => {
  expect(native.alignmentGap(alignedBuffer(2 ** 20), 4096)).toBe(0);
  const table = sharedTable(2 ** 20);
  expect([table.length, native.alignmentGap(table, 2 ** 21), table.buffer instanceof SharedArrayBuffer]).toEqual([
    2 ** 20,
    0,
    true,
  ]);
});
