import { readSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { setImmediate } from "node:timers/promises";
import { dataExtents } from "@varve/native";
import { RuntimeError } from "../errors.ts";
import { MEMORY_BYTES_MAX } from "./confinement.ts";
import { MEMORY_FILE } from "./firecracker-requests.ts";
import { addRange, type Range, readPageMap } from "./page-map.ts";
import type { ChangedPages } from "./vmm.ts";

/** A mapping's start, end and offset in the memory file. Pages that the guest reports free are cut out of them. */
const MAPPING = new RegExp(`^(\\w+)-(\\w+) rw-p (\\w+) .* /${MEMORY_FILE}$`, "gm");
/** Firecracker maps the file once for each side of its two gaps for devices. */
const REGIONS_MAX = 3;
/** A large guest can have millions of extents, and other requests must get their turn. */
const EXTENTS_PER_TURN = 4096;

/** The data of the sparse file that Firecracker has written its dirty pages to. It lies in memory, so no read waits. */
export async function pagesInFile(fd: number, size: number): Promise<ChangedPages> {
  const written: Range[] = [];
  for (const { position, length } of dataExtents(fd)) {
    if (written.push([position, length]) % EXTENTS_PER_TURN === 0) await setImmediate();
  }
  const read = async (ranges: readonly Range[], into: Buffer): Promise<void> => {
    let filled = 0;
    for (const [offset, length] of ranges) {
      if (readSync(fd, into, filled, length, offset) < length) {
        throw new RuntimeError("VM_FAILED", "Firecracker's snapshot changed while it was read.");
      }
      filled += length;
    }
    await setImmediate();
  };
  return { size, written, cumulative: false, read };
}

/** The pieces of the file that are mapped, in order, by the address that its offset 0 would have in their region. */
function regionsIn(maps: string): Map<number, Range[]> {
  const regions = new Map<number, Range[]>();
  for (const match of maps.matchAll(MAPPING)) {
    const [address, end, offset] = match.slice(1).map((digits) => Number.parseInt(digits, 16));
    const pieces = regions.get(address - offset) ?? [];
    pieces.push([offset, end - address]);
    regions.set(address - offset, pieces);
    if (regions.size > REGIONS_MAX || offset + end - address > MEMORY_BYTES_MAX) {
      throw new RuntimeError("VM_FAILED", "Firecracker maps its memory file as no guest's memory is mapped.");
    }
  }
  return regions;
}

/** Scans each region once, since freed pages cut it into thousands of pieces. `scan` counts from its `address`. */
export async function touchedInMappings(
  maps: string,
  scan: (address: number, size: number) => Promise<Range[]>,
): Promise<Range[]> {
  const endOf = ([offset, length]: Range): number => offset + length;
  const touched: Range[] = [];
  for (const [base, pieces] of [...regionsIn(maps)].sort(([, a], [, b]) => a[0][0] - b[0][0])) {
    const [first] = pieces[0];
    const runs = await scan(base + first, endOf(pieces[pieces.length - 1]) - first);
    for (let run = 0, piece = 0; run < runs.length && piece < pieces.length; ) {
      const start = Math.max(first + runs[run][0], pieces[piece][0]);
      const end = Math.min(first + endOf(runs[run]), endOf(pieces[piece]));
      if (start < end) addRange(touched, start, end - start);
      if (end === endOf(pieces[piece])) piece++;
      else run++;
    }
  }
  return touched;
}

/** What a restored VM has touched of its memory file. It is empty for one that was booted. */
export async function touchedInFile(pid: number): Promise<Range[]> {
  const maps = await readFile(`/proc/${pid}/maps`, "utf8");
  return touchedInMappings(maps, async (address, size) => (await readPageMap({ pid, address, size })).touched);
}
