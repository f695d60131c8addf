import { readSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { setImmediate } from "node:timers/promises";
import { dataExtents } from "@varve/native";
import { RuntimeError } from "../errors.ts";
import { MEMORY_FILE } from "./firecracker-requests.ts";
import { addRange, type Range, readPageMap } from "./page-map.ts";
import type { ChangedPages } from "./vmm.ts";

/** A mapping's start, end and offset in the memory file. Pages that the guest reports free are cut out of them. */
const MAPPING = new RegExp(`^(\\w+)-(\\w+) rw-p (\\w+) .* /${MEMORY_FILE}$`, "gm");

/** The data of the sparse file that Firecracker has written its dirty pages to. It lies in memory, so no read waits. */
export function pagesInFile(fd: number, size: number): ChangedPages {
  const written = Array.from(dataExtents(fd), ({ position, length }): Range => [position, length]);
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

/** What a restored VM has touched of its memory file. It is empty for one that was booted. */
export async function touchedInFile(pid: number): Promise<Range[]> {
  const touched: Range[] = [];
  const mappings = Array.from((await readFile(`/proc/${pid}/maps`, "utf8")).matchAll(MAPPING), (match) =>
    match.slice(1).map((digits) => Number.parseInt(digits, 16)),
  );
  for (const [address, end, offset] of mappings.sort((a, b) => a[2] - b[2])) {
    const map = await readPageMap({ pid, address, size: end - address });
    for (const [start, length] of map.touched) addRange(touched, offset + start, length);
  }
  return touched;
}
