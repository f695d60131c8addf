import type { ExtentMap } from "../extents/extent-map.ts";
import { LENGTH_MASK, WORDS, ZEROED } from "../extents/extents.ts";
import type { WritableFile } from "../io/file-system.ts";
import { FILE_SECTORS_MAX, PAGE, PAGE_SECTORS } from "../limits.ts";
import { HEADER_BYTES } from "../lsmt/header.ts";

export interface FileRange {
  readonly position: number;
  length: number;
}

/** The whole pages of a data file that take space, though no extent reads them. */
export function unusedSpace(data: WritableFile, map: ExtentMap): FileRange[] {
  const pages = Math.floor(Math.min(data.size / PAGE, FILE_SECTORS_MAX / PAGE_SECTORS));
  const used = new Uint8Array(Math.ceil(pages / 8));
  for (const part of map.parts()) {
    for (let at = 0; at < part.length; at += WORDS) {
      if (part[at + 2] & ZEROED) continue;
      const end = part[at + 1] + (part[at + 2] & LENGTH_MASK);
      for (let page = Math.floor(part[at + 1] / PAGE_SECTORS); page * PAGE_SECTORS < end; page++)
        used[page >>> 3] |= 1 << (page & 7);
    }
  }
  const unused: FileRange[] = [];
  for (const { position, length } of data.dataExtents()) {
    const end = Math.min(Math.ceil((position + length) / PAGE), pages);
    for (let page = Math.ceil(Math.max(position, HEADER_BYTES) / PAGE); page < end; page++) {
      if (used[page >>> 3] & (1 << (page & 7))) continue;
      const last = unused.at(-1);
      if (last && last.position + last.length === page * PAGE) last.length += PAGE;
      else unused.push({ position: page * PAGE, length: PAGE });
    }
  }
  return unused;
}
