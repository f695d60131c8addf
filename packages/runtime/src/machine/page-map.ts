import { open } from "node:fs/promises";
import { RuntimeError } from "../errors.ts";
import type { MemoryRegion } from "../vmm/vmm.ts";

export const PAGE_BYTES = 4096;
const ENTRY_BYTES = 8;
const ENTRIES_PER_READ = 2 ** 17;

/** The top bits of an entry of /proc/PID/pagemap. */
const PRESENT_OR_SWAPPED = 0xc0;
const FILE_BACKED = 0x20;

/** An offset and a length, in bytes. */
export type Range = [number, number];

export interface PageMap {
  /** What the VM has written since its launch: the anonymous pages of its private mapping. */
  readonly written: Range[];
  /** That, and what it has only read. */
  readonly touched: Range[];
}

export function addPage(ranges: Range[], offset: number): void {
  const last = ranges.at(-1);
  if (last && last[0] + last[1] === offset) last[1] += PAGE_BYTES;
  else ranges.push([offset, PAGE_BYTES]);
}

export async function readPageMap({ pid, address, size }: MemoryRegion): Promise<PageMap> {
  await using file = await open(`/proc/${pid}/pagemap`, "r");
  const map: PageMap = { written: [], touched: [] };
  const pages = size / PAGE_BYTES;
  const entries = Buffer.allocUnsafeSlow(ENTRIES_PER_READ * ENTRY_BYTES);
  for (let first = 0; first < pages; first += ENTRIES_PER_READ) {
    const count = Math.min(ENTRIES_PER_READ, pages - first);
    const { bytesRead } = await file.read(
      entries,
      0,
      count * ENTRY_BYTES,
      (address / PAGE_BYTES + first) * ENTRY_BYTES,
    );
    if (bytesRead !== count * ENTRY_BYTES) throw new RuntimeError("VM_FAILED", "The VM ended during its capture.");
    for (let index = 0; index < count; index++) {
      const flags = entries[index * ENTRY_BYTES + 7];
      if ((flags & PRESENT_OR_SWAPPED) === 0) continue;
      addPage(map.touched, (first + index) * PAGE_BYTES);
      if ((flags & FILE_BACKED) === 0) addPage(map.written, (first + index) * PAGE_BYTES);
    }
  }
  return map;
}
