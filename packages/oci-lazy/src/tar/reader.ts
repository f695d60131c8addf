import { isAllZero } from "@varve/native";
import { ImageError, quoted } from "../errors.ts";
import {
  decimal,
  hasValidChecksum,
  invalidTar,
  numberField,
  paxRecords,
  paxTime,
  shownPath,
  TAR_BLOCK,
  textField,
} from "./header.ts";

const EXTENSION_SIZE_MAX = 2 ** 20;
const SPARSE_REGIONS_MAX = 2 ** 20;
const ATTRIBUTE_PREFIX = "SCHILY.xattr.";

export type EntryType = "file" | "hardlink" | "symlink" | "character" | "block" | "directory" | "fifo";

const TYPES: Readonly<Record<string, EntryType>> = {
  "\0": "file",
  0: "file",
  1: "hardlink",
  2: "symlink",
  3: "character",
  4: "block",
  5: "directory",
  6: "fifo",
  7: "file",
  D: "directory",
  S: "file",
};

/** Paths, link targets and attributes are bytes, held as Latin-1, because Linux gives them no encoding. */
export interface TarEntry {
  readonly type: EntryType;
  readonly path: string;
  readonly linkPath: string;
  readonly mode: number;
  readonly uid: number;
  readonly gid: number;
  readonly seconds: number;
  readonly nanoseconds: number;
  readonly major: number;
  readonly minor: number;
  readonly attributes: ReadonlyMap<string, string>;
  /** Of the file, with its holes. */
  readonly size: number;
  /** Pairs of an offset and a length, ascending, whose bytes the archive holds end to end. The rest are holes. */
  readonly regions: readonly number[];
}

export interface TarInput {
  /** Gives fewer bytes only at the end. */
  read(target: Uint8Array, offset: number, length: number): number;
  skip(length: number): number;
}

/** Reads ustar, pax and GNU archives, with all four of GNU's forms of sparse file. */
export class TarReader {
  /** How many bytes have been taken from the input. */
  position = 0;
  /** How many of the current entry's bytes are still to come. */
  remaining = 0;
  readonly #input: TarInput;
  readonly #block = Buffer.alloc(TAR_BLOCK);
  #path = "";

  constructor(input: TarInput) {
    this.#input = input;
  }

  next(): TarEntry | undefined {
    const block = this.#block;
    let records: [string, string][] = [];
    const long: { L?: string; K?: string } = {};
    while (this.#nextHeader()) {
      const flag = String.fromCharCode(block[156]);
      const size = numberField(block, 124, 12);
      if (size < 0) throw invalidTar("an entry has a negative size");
      this.remaining = size;
      if (flag === "x" || flag === "X") records = paxRecords(this.#readExtension());
      else if (flag === "L" || flag === "K") long[flag] = textField(this.#readExtension(), 0, size);
      // Container runtimes pass over global pax headers and volume labels.
      else if (flag !== "g" && flag !== "V") return this.#entry(flag, records, long);
    }
    if (records.length > 0 || long.L || long.K) throw this.#cutShort();
    return undefined;
  }

  /** Reads the next bytes of the current entry. */
  read(target: Uint8Array, offset: number, length: number): void {
    if (length > this.remaining) throw invalidTar(`${shownPath(this.#path)} holds less than its map says`);
    if (this.#input.read(target, offset, length) < length) throw this.#cutShort();
    this.position += length;
    this.remaining -= length;
  }

  /** Some writers stop right after the last entry's bytes, and runtimes accept that. */
  #nextHeader(): boolean {
    if (this.#input.skip(this.remaining) < this.remaining) throw this.#cutShort();
    this.position += this.remaining;
    this.remaining = 0;
    this.position += this.#input.skip(-this.position & (TAR_BLOCK - 1));
    const count = this.#input.read(this.#block, 0, TAR_BLOCK);
    if (isAllZero(this.#block, 0, count)) return false;
    if (count < TAR_BLOCK || !hasValidChecksum(this.#block))
      throw invalidTar(`there is no header at byte ${this.position}`);
    this.position += TAR_BLOCK;
    return true;
  }

  #readExtension(): Buffer {
    if (this.remaining > EXTENSION_SIZE_MAX) {
      throw new ImageError("IMAGE_LIMIT", `a tar header is larger than the limit of ${EXTENSION_SIZE_MAX} bytes`);
    }
    const body = Buffer.allocUnsafe(this.remaining);
    this.read(body, 0, body.length);
    return body;
  }

  #entry(flag: string, records: [string, string][], long: { L?: string; K?: string }): TarEntry {
    const block = this.#block;
    const pax = new Map(records);
    const number = (key: string, start: number, length: number): number =>
      pax.get(key) ? decimal(pax.get(key)) : numberField(block, start, length);
    const prefix = textField(block, 257, 6) === "ustar" ? textField(block, 345, 155) : "";
    const shortPath = (prefix && `${prefix}/`) + textField(block, 0, 100);
    const path = pax.get("GNU.sparse.name") || pax.get("path") || long.L || shortPath;
    this.#path = path;
    if (!Object.hasOwn(TYPES, flag)) throw invalidTar(`${shownPath(path)} has the unknown type ${quoted(flag)}`);
    // The oldest archives mark a directory by its name alone.
    const type = TYPES[flag] === "file" && path.endsWith("/") && this.remaining === 0 ? "directory" : TYPES[flag];
    const isDevice = type === "character" || type === "block";
    const mtime = pax.get("mtime");
    const attributes = new Map<string, string>();
    for (const [key, value] of records) {
      if (key.startsWith(ATTRIBUTE_PREFIX)) attributes.set(key.slice(ATTRIBUTE_PREFIX.length), value);
    }
    const stored = type === "file" || flag === "D" ? number("size", 124, 12) : 0;
    const { seconds, nanoseconds } = mtime ? paxTime(mtime) : { seconds: numberField(block, 136, 12), nanoseconds: 0 };
    const entry = {
      type,
      path,
      linkPath: pax.get("linkpath") || long.K || textField(block, 157, 100),
      mode: numberField(block, 100, 8) & 0o7777,
      uid: number("uid", 108, 8),
      gid: number("gid", 116, 8),
      seconds,
      nanoseconds,
      major: isDevice ? number("SCHILY.devmajor", 329, 8) : 0,
      minor: isDevice ? number("SCHILY.devminor", 337, 8) : 0,
      attributes,
      size: stored,
      regions: [0, stored],
    };
    this.remaining = stored;
    const paxSize = pax.get("GNU.sparse.realsize") ?? pax.get("GNU.sparse.size");
    if (type !== "file" || (flag !== "S" && paxSize === undefined)) return entry;
    entry.size = flag === "S" ? numberField(block, 483, 12) : decimal(paxSize);
    entry.regions = flag === "S" ? this.#regionsInHeaders() : this.#regionsOfPax(records, pax);
    this.#checkRegions(entry);
    return entry;
  }

  #regionsInHeaders(): number[] {
    const block = this.#block;
    const regions: number[] = [];
    for (let start = 386, end = 482; ; start = 0, end = 504) {
      for (let at = start; at < end && block[at] !== 0; at += 24) {
        regions.push(numberField(block, at, 12), numberField(block, at + 12, 12));
      }
      checkRegionCount(regions.length / 2);
      if (block[end] === 0) return regions;
      if (this.#input.read(block, 0, TAR_BLOCK) < TAR_BLOCK) throw this.#cutShort();
      this.position += TAR_BLOCK;
    }
  }

  #regionsOfPax(records: [string, string][], pax: Map<string, string>): number[] {
    if (pax.get("GNU.sparse.major") !== "1") {
      const listed = records.filter(([key]) => key === "GNU.sparse.offset" || key === "GNU.sparse.numbytes");
      const map = pax.get("GNU.sparse.map");
      return (map ? map.split(",") : listed.map(([, value]) => value)).map(decimal);
    }
    // In this form the map comes before the data: a count and then the pairs, a number on each line.
    const numbers: number[] = [];
    for (let rest = ""; numbers.length === 0 || numbers.length <= 2 * numbers[0]; ) {
      this.read(this.#block, 0, TAR_BLOCK);
      const lines = (rest + textField(this.#block, 0, TAR_BLOCK)).split("\n");
      rest = (lines.pop() ?? "").slice(0, 32);
      numbers.push(...lines.map(decimal));
      checkRegionCount(numbers[0] ?? 0);
    }
    return numbers.slice(1, 1 + 2 * numbers[0]);
  }

  #checkRegions({ regions, size }: TarEntry): void {
    let end = 0;
    let total = 0;
    for (let at = 0; at < regions.length; at += 2) {
      end = regions[at] >= end && regions[at + 1] >= 0 ? regions[at] + regions[at + 1] : NaN;
      total += regions[at + 1];
    }
    if (!(end <= size && total === this.remaining))
      throw invalidTar(`${shownPath(this.#path)} has a wrong map of holes`);
  }

  #cutShort(): ImageError {
    return invalidTar(`it is cut short at or after ${shownPath(this.#path)}`);
  }
}

function checkRegionCount(count: number): void {
  if (count <= SPARSE_REGIONS_MAX) return;
  throw new ImageError("IMAGE_LIMIT", `a sparse file has more than the limit of ${SPARSE_REGIONS_MAX} regions`);
}
