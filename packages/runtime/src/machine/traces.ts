import { writeFileSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { z } from "zod";
import type { Blobs } from "../store/blobs.ts";
import type { Store } from "../store/store.ts";
import type { Range } from "../vmm/page-map.ts";

const TRACE_VERSION = 1;
/** Past these, prefetching would only be a download. */
const BYTES_MAX = 256 * 2 ** 20;
const RANGES_MAX = 20_000;

const rangesSchema = z.array(z.tuple([z.int().min(0), z.int().min(1)])).default([]);

/** Offsets in the devices, unlike overlaybd's own traces, because those last through compression and merges. */
const traceSchema = z.object({
  version: z.literal(TRACE_VERSION),
  /** What a start from memory touches of it until the agent's first answer, and in all. */
  firstAnswer: rangesSchema,
  memory: rangesSchema,
  /** What a start from memory reads of the disk. */
  disk: rangesSchema,
  /** What a boot reads of it. */
  boot: rangesSchema,
});

export type Trace = Omit<z.infer<typeof traceSchema>, "version">;

function bounded(ranges: readonly Range[]): Range[] {
  let bytes = 0;
  return ranges.slice(0, RANGES_MAX).filter(([, length]) => {
    bytes += length;
    return bytes <= BYTES_MAX;
  });
}

/** Gives the new blob, pinned by `owner`. */
export function saveTrace(blobs: Blobs, owner: string, parts: Partial<Trace>): string {
  const id = blobs.create("file", owner);
  const trace = Object.fromEntries(Object.entries(parts).map(([name, ranges]) => [name, bounded(ranges)]));
  writeFileSync(blobs.path(id), JSON.stringify({ version: TRACE_VERSION, ...trace }), { mode: 0o600 });
  blobs.written(id);
  return id;
}

export async function loadTrace({ transfers }: Store, id: string): Promise<Trace> {
  return traceSchema.parse(JSON.parse(await readFile(await transfers.localFile(id), "utf8")));
}
