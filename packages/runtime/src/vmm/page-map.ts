import { closeSync, openSync, read } from "node:fs";
import { promisify } from "node:util";
import { type PageRun, readProcessMemory, scanPages } from "@varve/native";
import { RuntimeError } from "../errors.ts";
import type { ChangedPages } from "./vmm.ts";

export const PAGE_BYTES = 4096;
const ENTRY_BYTES = 8;
const ENTRIES_PER_READ = 2 ** 17;

/** The top bits of an entry of /proc/PID/pagemap. */
const PRESENT_OR_SWAPPED = 0xc0;
const FILE_BACKED = 0x20;

/** An offset and a length, in bytes. */
export type Range = [number, number];

/** A private mapping of a VMM's. */
export interface MemoryRegion {
  readonly pid: number;
  readonly address: number;
  readonly size: number;
}

export interface PageMap {
  /** What the VM has written since its launch: the anonymous pages of its private mapping. */
  readonly written: Range[];
  /** That, and what it has only read. */
  readonly touched: Range[];
}

export function addRange(ranges: Range[], offset: number, length: number): void {
  const last = ranges.at(-1);
  if (last && last[0] + last[1] === offset) last[1] += length;
  else ranges.push([offset, length]);
}

const ended = (): RuntimeError => new RuntimeError("VM_FAILED", "The VM ended during its capture.");

/** What `scanPages` gives, on any kernel, at the cost of an entry for every page. */
export async function readEntries(fd: number, start: number, end: number): Promise<PageRun[]> {
  const runs: { address: number; length: number; file: boolean }[] = [];
  const entries = Buffer.allocUnsafeSlow(ENTRIES_PER_READ * ENTRY_BYTES);
  for (let address = start; address < end; ) {
    const bytes = Math.min(ENTRIES_PER_READ, (end - address) / PAGE_BYTES) * ENTRY_BYTES;
    const { bytesRead } = await promisify(read)(fd, entries, 0, bytes, (address / PAGE_BYTES) * ENTRY_BYTES);
    if (bytesRead !== bytes) throw ended();
    for (let at = ENTRY_BYTES - 1; at < bytes; at += ENTRY_BYTES, address += PAGE_BYTES) {
      if ((entries[at] & PRESENT_OR_SWAPPED) === 0) continue;
      const file = (entries[at] & FILE_BACKED) !== 0;
      const last = runs.at(-1);
      if (last?.file === file && last.address + last.length === address) last.length += PAGE_BYTES;
      else runs.push({ address, length: PAGE_BYTES, file });
    }
  }
  return runs;
}

export async function readPageMap({ pid, address: start, size }: MemoryRegion): Promise<PageMap> {
  using cleanup = new DisposableStack();
  const fd = cleanup.adopt(openSync(`/proc/${pid}/pagemap`, "r"), closeSync);
  const map: PageMap = { written: [], touched: [] };
  const runs = (await scanPages(fd, start, start + size)) ?? (await readEntries(fd, start, start + size));
  for (const { address, length, file } of runs) {
    addRange(map.touched, address - start, length);
    if (!file) addRange(map.written, address - start, length);
  }
  return map;
}

/** Nothing is reset by reading them, so a capture that fails costs the next one nothing. */
export function anonymousPages({ pid, address, size }: MemoryRegion, { written }: PageMap): ChangedPages {
  // A guest that has run has written. A process that has died has no pages.
  if (written.length === 0) throw ended();
  const read = async (ranges: readonly Range[], into: Buffer): Promise<void> => {
    const addresses = Float64Array.from(ranges.flatMap(([offset, length]) => [address + offset, length]));
    await readProcessMemory(pid, addresses, into);
  };
  return { size, written, cumulative: true, read };
}
