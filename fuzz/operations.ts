import * as fc from "fast-check";
import type { OutputOptions } from "../packages/overlaybd/src/index.ts";

export const SECTOR = 512;
/** Small, so that operations collide. */
export const SECTORS_AT_FIRST = 192;

export type Operation =
  | { readonly kind: "write"; readonly start: number; readonly sectors: number; readonly zeros: number }
  | { readonly kind: "discard"; readonly start: number; readonly sectors: number }
  | { readonly kind: "read"; readonly position: number; readonly length: number }
  | { readonly kind: "grow"; readonly sectors: number }
  | { readonly kind: "churn"; readonly start: number }
  | { readonly kind: "flush" }
  | { readonly kind: "snapshot" }
  | { readonly kind: "merge"; readonly start: number; readonly count: number; readonly output: OutputOptions }
  | { readonly kind: "reopen"; readonly flush: boolean };

const start = fc.oneof(
  fc.nat(1023),
  fc.nat(127).map((page) => 8 * page),
);
const sectors = fc.oneof(fc.integer({ min: 1, max: 9 }), fc.constantFrom(8, 16), fc.integer({ min: 1, max: 200 }));
const compression = fc.record({
  algorithm: fc.constantFrom("zstd", "lz4"),
  blockSize: fc.constantFrom(4096, 8192, 32768),
  threads: fc.constantFrom(1, 3),
});
const output = fc.record({
  compression: fc.oneof(fc.constant(false as const), compression),
  tar: fc.boolean(),
  sync: fc.constant(false),
  uuid: fc.option(fc.uuid(), { nil: undefined }),
});

/** The model takes positions modulo the size that the disk has by then. */
export const weightedOperations: readonly { weight: number; arbitrary: fc.Arbitrary<Operation> }[] = [
  {
    weight: 120,
    arbitrary: fc.record({ kind: fc.constant("write"), start, sectors, zeros: fc.oneof(fc.constant(0), fc.nat()) }),
  },
  { weight: 40, arbitrary: fc.record({ kind: fc.constant("discard"), start, sectors }) },
  {
    weight: 30,
    arbitrary: fc.record({ kind: fc.constant("read"), position: fc.nat(2 ** 19), length: fc.nat(40_000) }),
  },
  { weight: 6, arbitrary: fc.record({ kind: fc.constant("grow"), sectors }) },
  { weight: 1, arbitrary: fc.record({ kind: fc.constant("churn"), start }) },
  { weight: 20, arbitrary: fc.constant({ kind: "flush" }) },
  { weight: 30, arbitrary: fc.constant({ kind: "snapshot" }) },
  { weight: 10, arbitrary: fc.record({ kind: fc.constant("merge"), start: fc.nat(9), count: fc.nat(9), output }) },
  { weight: 8, arbitrary: fc.record({ kind: fc.constant("reopen"), flush: fc.boolean() }) },
];

/** Enough rewrites of one sector to make the upper compact its logs. */
export const CHURN_ROUNDS = 8500;

/** A sector's content names its write and its place, so that a misplaced sector is seen. Stamp 0 is zeros. */
export function sectorContent(stamp: number, sector: number): Buffer {
  return Buffer.alloc(SECTOR, stamp === 0 ? 0 : `${stamp} at ${sector};`);
}

/** The stamps of a write. The bits of `zeros` blank runs of four sectors. */
export function stampsOf(stamp: number, sectors: number, zeros: number): number[] {
  return Array.from({ length: sectors }, (_, i) => ((zeros >>> ((i >>> 2) % 31)) & 1 ? 0 : stamp));
}

export function contentOf(stamps: readonly number[], start: number): Buffer {
  return Buffer.concat(stamps.map((stamp, i) => sectorContent(stamp, start + i)));
}

export function clamped(range: { start: number; sectors: number }, size: number): { start: number; sectors: number } {
  const start = range.start % size;
  return { start, sectors: Math.min(range.sectors, size - start) };
}
