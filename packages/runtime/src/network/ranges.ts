// IPv4 addresses as numbers, and sets of them.
import { isIPv4 } from "node:net";

export interface Range {
  readonly first: number;
  /** Included. */
  readonly last: number;
}

export const EVERYTHING: Range = { first: 0, last: 2 ** 32 - 1 };

export const toNumber = (address: string): number =>
  address.split(".").reduce((sum, part) => sum * 256 + Number(part), 0);

export const toText = (address: number): string => [24, 16, 8, 0].map((shift) => (address >>> shift) & 255).join(".");

export function block(address: number, prefix: number): Range {
  const size = 2 ** (32 - prefix);
  const first = address - (address % size);
  return { first, last: first + size - 1 };
}

export const prefixOf = ({ first, last }: Range): number => 32 - Math.log2(last - first + 1);

/** For a range that is a CIDR block. */
export const toCidr = (range: Range): string => `${toText(range.first)}/${prefixOf(range)}`;

/** Reads an address or a CIDR block. */
export function parseRange(text: string): Range | undefined {
  const [, address = "", prefix = "32"] = /^([\d.]+)(?:\/(3[0-2]|[12]?\d))?$/.exec(text) ?? [];
  return isIPv4(address) ? block(toNumber(address), Number(prefix)) : undefined;
}

/** Leaves out whatever is not an IPv4 address or block. */
export const rangesIn = (texts: readonly string[]): Range[] => texts.flatMap((text) => parseRange(text) ?? []);

export const overlap = (a: Range, b: Range): boolean => a.first <= b.last && b.first <= a.last;

export const includes = (ranges: readonly Range[], address: number): boolean =>
  ranges.some(({ first, last }) => first <= address && address <= last);

/** Like the operations below, it gives ranges that are sorted and do not touch. */
export function union(...sets: (readonly Range[])[]): Range[] {
  const merged: Range[] = [];
  for (const range of sets.flat().sort((a, b) => a.first - b.first)) {
    const previous = merged.at(-1);
    if (!previous || range.first > previous.last + 1) merged.push(range);
    else merged[merged.length - 1] = { first: previous.first, last: Math.max(previous.last, range.last) };
  }
  return merged;
}

export function complement(ranges: readonly Range[]): Range[] {
  const gaps: Range[] = [];
  let next = 0;
  for (const { first, last } of union(ranges)) {
    if (first > next) gaps.push({ first: next, last: first - 1 });
    next = last + 1;
  }
  return next > EVERYTHING.last ? gaps : [...gaps, { first: next, last: EVERYTHING.last }];
}

export const subtract = (from: readonly Range[], ranges: readonly Range[]): Range[] =>
  complement([...complement(from), ...ranges]);
