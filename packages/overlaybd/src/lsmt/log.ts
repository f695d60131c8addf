import type { ByteSource } from "../byte-source.ts";
import { corrupt } from "../errors.ts";
import { readBytes } from "../io/sources.ts";
import { DEVICE_BYTES_MAX, FILE_SECTORS_MAX, LOG_ENTRIES_MAX, SECTOR } from "../limits.ts";
import { nextTurn } from "../tasks.ts";
import {
  ENTRY_BYTES,
  ENTRY_WORDS,
  entryLength,
  entrySlot,
  entryStart,
  entryWords,
  isPadding,
  isZeroedEntry,
} from "./entries.ts";
import { FIRST_DATA_SECTOR, Flag, HEADER_BYTES, type Header, readHeader } from "./header.ts";

const ENTRIES_PER_READ = 8 * 1024;

/** A zeroed entry comes with slot 0. `position` is the entry's own, in the log. */
export type LogVisitor = (start: number, sectors: number, slot: number, position: number) => void;

export async function readLogHeader(log: ByteSource, signal?: AbortSignal): Promise<Header> {
  const header = await readHeader(log, signal);
  if (header.flags & (Flag.data | Flag.sealed) || header.indexPosition !== HEADER_BYTES) {
    throw corrupt(log.name, 28, "it is not the index file of a writable layer");
  }
  return header;
}

/** Visits the entries from `from` on, in order. A torn last entry is left out, as are blanks where a write was lost. */
export async function replayLog(log: ByteSource, from: number, visit: LogVisitor, signal?: AbortSignal): Promise<void> {
  const entries = Math.floor((log.size - from) / ENTRY_BYTES);
  if (entries > LOG_ENTRIES_MAX) throw corrupt(log.name, from, `a log has at most ${LOG_ENTRIES_MAX} entries`);
  for (let first = 0; first < entries; first += ENTRIES_PER_READ) {
    if (first > 0) await nextTurn(signal);
    const base = from + first * ENTRY_BYTES;
    const words = entryWords(
      await readBytes(log, base, Math.min(ENTRIES_PER_READ, entries - first) * ENTRY_BYTES, signal),
    );
    for (let at = 0; at < words.length; at += ENTRY_WORDS) {
      const sectors = entryLength(words, at);
      if (sectors === 0 || isPadding(words, at)) continue;
      const start = entryStart(words, at);
      const slot = entrySlot(words, at);
      const position = base + 4 * at;
      if (start + sectors > DEVICE_BYTES_MAX / SECTOR) throw corrupt(log.name, position, "an entry lies beyond 2 TiB");
      if (slot < FIRST_DATA_SECTOR || slot + sectors > FILE_SECTORS_MAX) {
        throw corrupt(log.name, position, "an entry points outside any data file");
      }
      visit(start, sectors, isZeroedEntry(words, at) ? 0 : slot, position);
    }
  }
}
