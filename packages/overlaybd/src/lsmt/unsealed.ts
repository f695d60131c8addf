// The indexes of writable layers.
import type { ByteSource } from "../byte-source.ts";
import { corrupt, invalidArgument } from "../errors.ts";
import { ExtentMap } from "../extents/extent-map.ts";
import { ExtentBuilder, type Extents } from "../extents/extents.ts";
import { LocalFile } from "../io/local-file.ts";
import { SECTOR } from "../limits.ts";
import { applyJournal, replayJournalFile } from "../upper/journal.ts";
import { FIRST_DATA_SECTOR, HEADER_BYTES } from "./header.ts";
import { replayLog } from "./log.ts";

/** Replays an append-only or hybrid layer's log. Unless `strict`, what never reached the data file is left out. */
export async function readLoggedIndex(
  data: ByteSource,
  log: ByteSource,
  { journal, strict, signal }: { journal?: ByteSource; strict: boolean; signal?: AbortSignal },
): Promise<Extents> {
  const map = new ExtentMap();
  const dataEnd = Math.floor(data.size / SECTOR);
  await replayLog(
    log,
    HEADER_BYTES,
    (start, sectors, slot) => {
      if (strict && slot !== 0 && slot + sectors > dataEnd)
        throw corrupt(data.name, data.size, `it ends before data that ${log.name} lists`);
      map.set(start, slot === 0 ? sectors : Math.min(sectors, dataEnd - slot), slot, slot === 0);
    },
    signal,
  );
  if (journal && data instanceof LocalFile)
    await applyJournal((visit) => replayJournalFile(journal, visit, signal), data, map);
  return map.extents();
}

/** A sparse layer's index is the file system's record of which parts of the file exist. */
export function readSparseIndex(data: ByteSource, size: number, strict: boolean): Extents {
  if (!(data instanceof LocalFile)) {
    throw invalidArgument(`${data.name} is a sparse writable layer, whose holes are part of it. Open it by its path.`);
  }
  if (strict && data.size < HEADER_BYTES + size) throw corrupt(data.name, data.size, "it ends before its device does");
  const output = new ExtentBuilder();
  const dataEnd = Math.floor(Math.min(data.size, HEADER_BYTES + size) / SECTOR);
  for (const { position, length } of data.dataExtents()) {
    const slot = Math.max(Math.floor(position / SECTOR), FIRST_DATA_SECTOR);
    const end = Math.min(Math.ceil((position + length) / SECTOR), dataEnd);
    if (slot < end) output.pushRun(slot - FIRST_DATA_SECTOR, end - slot, slot, false);
  }
  return output.finish();
}
