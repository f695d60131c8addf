import { alignedBuffer, isAllZero } from "@varve/native";
import { LayerWriter, Stack } from "@varve/overlaybd";
import { allOrFirstFailure } from "../async/settle.ts";
import { addRange, PAGE_BYTES, type Range } from "../vmm/page-map.ts";
import type { ChangedPages } from "../vmm/vmm.ts";

/** Small enough to stay in the CPU's cache between its copy and its write. */
const BATCH_BYTES = 2 ** 20;

function* inBatches(ranges: readonly Range[]): Generator<Range[]> {
  let batch: Range[] = [];
  let room = BATCH_BYTES;
  for (let [offset, length] of ranges) {
    while (length > 0) {
      const taken = Math.min(length, room);
      batch.push([offset, taken]);
      offset += taken;
      length -= taken;
      room -= taken;
      if (room > 0) continue;
      yield batch;
      batch = [];
      room = BATCH_BYTES;
    }
  }
  if (batch.length > 0) yield batch;
}

/** Packs the pages that differ from `earlier` at the start of `pages`, and gives their ranges. */
async function keepChanged(batch: readonly Range[], pages: Buffer, earlier: Stack, scratch: Buffer): Promise<Range[]> {
  const changed: Range[] = [];
  let from = 0;
  let to = 0;
  for (const [offset, length] of batch) {
    if (!earlier.tryRead(offset, length, scratch, 0)) await earlier.read(offset, length, scratch, 0);
    for (let within = 0; within < length; within += PAGE_BYTES, from += PAGE_BYTES) {
      // What `earlier` lacks reads as zeros, though the layers below it may have data there.
      const same =
        pages.compare(scratch, within, within + PAGE_BYTES, from, from + PAGE_BYTES) === 0 &&
        !isAllZero(pages, from, PAGE_BYTES);
      if (same) continue;
      addRange(changed, offset + within, PAGE_BYTES);
      if (to !== from) pages.copyWithin(to, from, from + PAGE_BYTES);
      to += PAGE_BYTES;
    }
  }
  return changed;
}

/** Writes a stopped VM's changed pages to a new layer, raw and unsynced, but for those that its `earlier` ones hold. */
export async function captureMemory(
  changed: ChangedPages,
  earlierPaths: readonly string[],
  path: string,
): Promise<void> {
  await using earlier = changed.cumulative && earlierPaths.length > 0 ? await Stack.open(earlierPaths) : undefined;
  await using writer = await LayerWriter.create(path, {
    size: changed.size,
    compression: false,
    digest: false,
    sync: false,
  });
  let [pages, spare] = [alignedBuffer(BATCH_BYTES), alignedBuffer(BATCH_BYTES)];
  const scratch = alignedBuffer(earlier ? BATCH_BYTES : 0);

  const copy = async (batch: Range[] | undefined, into: Buffer): Promise<Range[]> => {
    if (!batch) return [];
    await changed.read(batch, into);
    return earlier ? keepChanged(batch, into, earlier, scratch) : batch;
  };
  const store = async (ranges: Range[], from: Buffer): Promise<void> => {
    const bytes = ranges.reduce((sum, [, length]) => sum + length, 0);
    if (bytes > 0) await writer.writeMany(Float64Array.from(ranges.flat()), from.subarray(0, bytes));
  };
  // One batch is copied out of the VM while the one before it is written.
  let ready: Range[] = [];
  for (const batch of [...inBatches(changed.written), undefined]) {
    [ready] = await allOrFirstFailure([copy(batch, spare), store(ready, pages)]);
    [pages, spare] = [spare, pages];
  }
  await writer.finish();
}
