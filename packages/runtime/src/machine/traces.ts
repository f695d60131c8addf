import { writeFileSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { z } from "zod";
import type { Content } from "../model.ts";
import type { Blobs } from "../store/blobs.ts";
import type { Host } from "./host.ts";
import type { Range } from "./page-map.ts";

const TRACE_VERSION = 1;
/** Past these, prefetching would only be a download. */
const BYTES_MAX = 256 * 2 ** 20;
const RANGES_MAX = 20_000;

const rangesSchema = z.array(z.tuple([z.int().min(0), z.int().min(1)])).default([]);

/** Offsets in the devices, unlike overlaybd's own traces, because those last through compression and merges. */
const traceSchema = z.object({
  version: z.literal(TRACE_VERSION),
  memory: rangesSchema,
  /** What a start from memory reads of the disk. */
  disk: rangesSchema,
  /** What a boot reads of it. */
  boot: rangesSchema,
});

export type Trace = Partial<Record<"memory" | "disk" | "boot", readonly Range[]>>;

function bounded(ranges: readonly Range[] = []): Range[] {
  let bytes = 0;
  return ranges.slice(0, RANGES_MAX).filter(([, length]) => {
    bytes += length;
    return bytes <= BYTES_MAX;
  });
}

/** Gives the new blob, pinned by `owner`. */
export function saveTrace(blobs: Blobs, owner: string, { memory, disk, boot }: Trace): string {
  const id = blobs.create("file", owner);
  const trace = { version: TRACE_VERSION, memory: bounded(memory), disk: bounded(disk), boot: bounded(boot) };
  writeFileSync(blobs.path(id), JSON.stringify(trace), { mode: 0o600 });
  blobs.written(id);
  return id;
}

/** Has the block daemon fetch what earlier starts read, if any of it is remote. A start never waits for this. */
export function prefetch({ store, daemon, background }: Host, content: Content): void {
  const disk = content.disk.map((layer) => store.blobs.locate(layer));
  const memory = content.memory?.layers.map((layer) => store.blobs.locate(layer)) ?? [];
  if ([...disk, ...memory].every((location) => location.type === "file")) return;
  background.run("prefetch a snapshot", async () => {
    using _lease = store.blobs.lease(content.traces);
    const traces = await Promise.all(
      content.traces.map(async (id) =>
        traceSchema.parse(JSON.parse(await readFile(await store.transfers.localFile(id), "utf8"))),
      ),
    );
    const wanted = [
      { lowers: memory, ranges: traces.flatMap((trace) => trace.memory) },
      {
        lowers: disk,
        ranges: traces.flatMap((trace) => (content.memory ? trace.disk : [...trace.boot, ...trace.disk])),
      },
    ].filter(({ lowers, ranges }) => ranges.length > 0 && lowers.some((location) => location.type !== "file"));
    await background.abandonable(Promise.all(wanted.map((request) => daemon.warm(request))));
  });
}
