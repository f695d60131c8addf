import { alignedBuffer } from "@varve/native";
import { OverlaybdError } from "./errors.ts";
import { planCoalescing } from "./extents/coalesce.ts";
import { ExtentBuilder, type Extents, joinedExtents, LENGTH_MASK, WORDS, ZEROED } from "./extents/extents.ts";
import { overlay } from "./extents/overlay.ts";
import {
  COMMITTED_ENTRIES_MAX,
  DATA_ENTRY_SECTORS_MAX,
  LayerWriter,
  type OutputOptions,
  type WrittenLayer,
} from "./layer-writer.ts";
import { DEVICE_BYTES_MAX, SECTOR } from "./limits.ts";
import { type LayerInput, openLayers, Stack } from "./stack.ts";
import { nextTurn, type WorkOptions } from "./tasks.ts";
import { IndexView, type Miss, readMisses, type View } from "./view.ts";

const BATCH_BYTES = 1024 * 1024;

export interface MergeOptions extends OutputOptions, WorkOptions {
  /**
   * The layers under the run, bottom first; empty if the run starts at the bottom. They are read only if the result would
   * have more ranges than a layer may, to fill the smallest gaps. Without them, such a merge is refused.
   */
  readonly below?: readonly LayerInput[];
}

/** The most entries that the writer makes of these extents, before it looks for zeros. */
function entriesNeeded(extents: Extents): number {
  let entries = 0;
  for (let at = 0, end = -1, flags = 0, runSectors = 0; at < extents.length; at += WORDS) {
    const meta = extents[at + 2];
    if (extents[at] !== end || (meta & ZEROED) !== flags) runSectors = 0;
    entries -= Math.ceil(runSectors / DATA_ENTRY_SECTORS_MAX);
    runSectors += meta & LENGTH_MASK;
    entries += Math.ceil(runSectors / DATA_ENTRY_SECTORS_MAX);
    end = extents[at] + (meta & LENGTH_MASK);
    flags = meta & ZEROED;
  }
  return entries;
}

/** Widens the extents over their smallest gaps until they fit in a layer. */
async function coalesced(extents: Extents, signal?: AbortSignal): Promise<Extents> {
  const runs = new ExtentBuilder();
  for (const { position, length, zeroed } of joinedExtents(extents, DEVICE_BYTES_MAX)) {
    runs.pushRun(position / SECTOR, length / SECTOR, position / SECTOR, zeroed, DATA_ENTRY_SECTORS_MAX);
  }
  const spans = new ExtentBuilder();
  for (const { start, sectors } of planCoalescing(runs.finish(), 0.9 * COMMITTED_ENTRIES_MAX))
    spans.push(start, 0, sectors);
  return overlay(runs.finish(), spans.finish(), 0, signal);
}

async function copyExtents(extents: Extents, view: View, writer: LayerWriter, options: WorkOptions): Promise<void> {
  const { signal, onProgress } = options;
  const buffer = alignedBuffer(BATCH_BYTES);
  let totalBytes = 0;
  for (let at = 0; at < extents.length; at += WORDS) {
    if (!(extents[at + 2] & ZEROED)) totalBytes += (extents[at + 2] & LENGTH_MASK) * SECTOR;
  }
  let batch: { position: number; length: number; zeroed: boolean }[] = [];
  let misses: Miss[] = [];
  let filled = 0;
  let doneBytes = 0;
  const writeBatch = async (): Promise<void> => {
    await readMisses(misses, buffer, signal);
    for (let i = 0, offset = 0; i < batch.length; ) {
      const ranges: number[] = [];
      const start = offset;
      for (; i < batch.length && !batch[i].zeroed; offset += batch[i++].length)
        ranges.push(batch[i].position, batch[i].length);
      await writer.writeMany(ranges, buffer.subarray(start, offset));
      for (; i < batch.length && batch[i].zeroed; i++) await writer.writeZeroes(batch[i].position, batch[i].length);
    }
    doneBytes += filled;
    onProgress?.(doneBytes, totalBytes);
    [batch, misses, filled] = [[], [], 0];
    await nextTurn(signal);
  };
  for (const extent of joinedExtents(extents, DEVICE_BYTES_MAX)) {
    if (extent.zeroed) batch.push(extent);
    for (let done = 0; done < extent.length && !extent.zeroed; ) {
      const position = extent.position + done;
      // Batches end on page boundaries, so that no page of zeros is cut in two.
      const length = Math.min(extent.length - done, BATCH_BYTES - (position % BATCH_BYTES));
      if (length > BATCH_BYTES - filled) await writeBatch();
      view.copy(position, length, buffer, filled, misses, undefined);
      batch.push({ position, length, zeroed: false });
      filled += length;
      done += length;
    }
    if (batch.length >= BATCH_BYTES / SECTOR) await writeBatch();
  }
  await writeBatch();
}

/**
 * Writes one layer that reads as a run of adjacent layers does, and holds only their live data, in the device's order.
 * With a single input, this is a commit. By default it takes the top layer's `uuid` and the bottom one's `parentUuid`.
 * It works in slices of a megabyte, and compresses on other threads.
 */
export async function mergeLayers(
  inputs: readonly LayerInput[],
  path: string,
  options: MergeOptions = {},
): Promise<WrittenLayer> {
  const { signal } = options;
  await using holds = new AsyncDisposableStack();
  const layers = await openLayers([...(options.below ?? []), ...inputs], holds, { signal });
  const below = layers.splice(0, options.below?.length ?? 0);
  const run = holds.use(await Stack.open(layers, { signal }));
  let { view } = run;
  let { extents } = run.index;
  if (entriesNeeded(extents) > COMMITTED_ENTRIES_MAX) {
    if (!options.below) {
      throw new OverlaybdError(
        "OVERLAYBD_LIMIT",
        `The merge would have over ${COMMITTED_ENTRIES_MAX} ranges. Give the layers below it too, so that gaps can be filled.`,
      );
    }
    const base = holds.use(await Stack.open(below, { signal }));
    view = new IndexView(
      run.index,
      layers.map((layer) => layer.stream),
      base.view,
    );
    extents = await coalesced(extents, signal);
  }
  const { uuid = layers.at(-1)?.uuid, parentUuid = layers[0]?.parentUuid } = options;
  await using writer = await LayerWriter.create(path, { ...options, uuid, parentUuid, size: run.size });
  writer.expectEntries(entriesNeeded(extents));
  await copyExtents(extents, view, writer, options);
  return await writer.finish();
}
