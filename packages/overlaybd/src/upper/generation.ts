import { leadingRun } from "@varve/native";
import { OverlaybdError } from "../errors.ts";
import { type ExtentMap, PART_EXTENTS_MAX } from "../extents/extent-map.ts";
import { WORDS } from "../extents/extents.ts";
import type { WritableFile } from "../io/file-system.ts";
import { ENTRY_SECTORS_MAX, FILE_SECTORS_MAX, PAGE, PAGE_SECTORS, SECTOR } from "../limits.ts";
import { ENTRY_BYTES, encodeEntries, entryWords, putEntries } from "../lsmt/entries.ts";
import { encodeHeader, Flag, HEADER_BYTES, type Header } from "../lsmt/header.ts";
import { References } from "../references.ts";
import type { IndexFile } from "./index-file.ts";
import type { Journal } from "./journal.ts";

const PIECE_SECTORS_MAX = ENTRY_SECTORS_MAX - (ENTRY_SECTORS_MAX % PAGE_SECTORS);
/** Bounds the memory that a guest can make the index take: twice what 64 GiB of scattered pages need. */
const EXTENTS_MAX = 2 ** 25;
/** A log is rewritten when it has this many entries more than twice the live ones. */
const LOG_SLACK_ENTRIES = 16 * 1024;
/** Punching a hole costs more than writing this much. */
const RELEASED_ZEROS_BYTES_MIN = 64 * 1024;
const RESERVED_SECTORS_MAX = (16 * 1024 * 1024) / SECTOR;

export interface GenerationParts {
  readonly number: number;
  readonly header: Header;
  readonly data: WritableFile;
  readonly index: IndexFile;
  readonly journal: Journal;
  readonly map: ExtentMap;
}

/** What a flush has to do, as of the moment it began. */
export interface PendingFlush {
  /** If this fails, the system may have dropped any write since the last flush. */
  syncData(): Promise<void>;
  /** If this fails, nothing is lost and the next flush tries again. */
  syncIndex(): Promise<void>;
}

/**
 * One writable layer, in the hybrid layout. A sector keeps the slot of its first write, even through a discard, so the
 * file never outgrows the sectors written, and no crash can show one sector's data in another.
 */
export class Generation implements AsyncDisposable {
  readonly number: number;
  readonly data: WritableFile;
  /** Keeps `data` open, which a sealed layer goes on reading. */
  readonly references: References;
  readonly journal: Journal;
  readonly #index: IndexFile;
  readonly map: ExtentMap;
  #header: Header;
  #indexedHeader: Header;
  #nextSlot: number;
  #paddingSectors = 0;
  #reservedEnd = RESERVED_SECTORS_MAX;
  #dataDirty = true;
  /** How many of the journal's entries the index file has. */
  #indexedEntries = 0;
  #journalRewrites = 0;

  constructor(parts: GenerationParts) {
    this.number = parts.number;
    this.data = parts.data;
    this.references = new References(parts.data.name, () => parts.data[Symbol.asyncDispose]());
    this.journal = parts.journal;
    this.#index = parts.index;
    this.map = parts.map;
    this.#header = parts.header;
    this.#indexedHeader = parts.header;
    this.#nextSlot = Math.ceil(parts.data.size / SECTOR);
  }

  get size(): number {
    return this.#header.size;
  }

  get uuid(): string | undefined {
    return this.#header.uuid;
  }

  write(position: number, length: number, source: Uint8Array, sourceOffset: number): void {
    for (let done = 0; done < length; ) {
      const toPageEnd = PAGE - ((position + done) & (PAGE - 1));
      const plainlyData = length - done <= toPageEnd && source[sourceOffset + done] !== 0;
      const run = plainlyData ? length - done : leadingRun(source, sourceOffset + done, length - done, PAGE, toPageEnd);
      const start = (position + done) / SECTOR;
      if (run > 0) this.#store(start, run / SECTOR, source, sourceOffset + done);
      else this.zero(start, -run / SECTOR, -run >= RELEASED_ZEROS_BYTES_MIN);
      done += Math.abs(run);
    }
  }

  #store(start: number, sectors: number, source: Uint8Array, sourceOffset: number): void {
    const map = this.map;
    this.journal.settle();
    this.#dataDirty = true;
    for (let done = 0; done < sectors; ) {
      map.seek(start + done, Math.min(sectors - done, PIECE_SECTORS_MAX));
      const count = map.sectors;
      const slot = map.slot === 0 ? this.#freshSlot(start + done, count) : map.slot;
      this.data.write(slot * SECTOR, count * SECTOR, source, sourceOffset + done * SECTOR);
      if (!map.mapped || map.zeroed) {
        this.#log(start + done, count, slot);
        map.assign(slot, false);
        this.#nextSlot = Math.max(this.#nextSlot, slot + count);
      }
      done += count;
    }
  }

  #freshSlot(start: number, sectors: number): number {
    // A page of the device should be a page of the file, unless the padding for that would pass a sixteenth of it.
    const padding = (start - this.#nextSlot) & (PAGE_SECTORS - 1);
    if (padding > 0 && sectors >= PAGE_SECTORS && 16 * this.#paddingSectors < this.#nextSlot) {
      this.#paddingSectors += padding;
      this.#nextSlot += padding;
    }
    if (this.#nextSlot + sectors > FILE_SECTORS_MAX) throw this.#full("2 TiB");
    // Appends are faster into space that is set aside. Small layers, which are most, get none.
    if (this.#nextSlot + sectors > this.#reservedEnd) {
      const ahead = Math.min(this.#nextSlot >>> 3, RESERVED_SECTORS_MAX);
      this.#reservedEnd = this.#nextSlot + sectors + ahead;
      this.data.reserve(this.#nextSlot * SECTOR, (sectors + ahead) * SECTOR);
    }
    return this.#nextSlot;
  }

  zero(start: number, sectors: number, release: boolean): void {
    const map = this.map;
    const freed: [slot: number, sectors: number][] = [];
    for (let done = 0; done < sectors; ) {
      map.seek(start + done, Math.min(sectors - done, PIECE_SECTORS_MAX));
      const { sectors: count, slot } = map;
      if (release && slot !== 0) freed.push([slot, count]);
      if (!map.zeroed) {
        this.#log(start + done, count, 0);
        map.assign(slot, true);
      }
      done += count;
    }
    // A hole reads as zeros, so it may reach the disk before or after its entry.
    freed.sort((a, b) => a[0] - b[0]);
    for (let i = 0; i < freed.length; ) {
      const [first] = freed[i];
      let end = first;
      while (i < freed.length && freed[i][0] === end) end += freed[i++][1];
      this.data.release(first * SECTOR, (end - first) * SECTOR);
    }
  }

  /** Stores a range anew as one extent. `content` holds what lies below, and this layer's own is laid over it. */
  relocate(start: number, content: Uint8Array): void {
    const map = this.map;
    const sectors = content.length / SECTOR;
    for (let done = 0; done < sectors; done += map.sectors) {
      map.seek(start + done, sectors - done);
      if (map.zeroed) content.fill(0, done * SECTOR, (done + map.sectors) * SECTOR);
      else if (map.mapped) this.data.readSync(map.slot * SECTOR, map.sectors * SECTOR, content, done * SECTOR);
    }
    this.journal.settle();
    const slot = this.#freshSlot(start, sectors);
    this.#dataDirty = true;
    this.data.write(slot * SECTOR, content.length, content, 0);
    this.#log(start, sectors, slot, Number.POSITIVE_INFINITY);
    map.set(start, sectors, slot, false);
    this.#nextSlot = slot + sectors;
  }

  /** The parts of a range of which this layer says nothing. */
  *gaps(start: number, sectors: number, limit: number): Generator<{ start: number; sectors: number }> {
    for (let done = 0; done < sectors; ) {
      this.map.seek(start + done, Math.min(sectors - done, limit));
      const piece = { start: start + done, sectors: this.map.sectors };
      if (!this.map.mapped) yield piece;
      done += piece.sectors;
    }
  }

  #log(start: number, sectors: number, slot: number, extentsMax = EXTENTS_MAX): void {
    if (this.map.count >= extentsMax) throw this.#full(`${EXTENTS_MAX} separate ranges`);
    if (this.journal.count > 2 * this.map.count + LOG_SLACK_ENTRIES)
      this.#replaceJournal(encodeEntries(this.map.extents()));
    this.journal.append(start, sectors, slot);
  }

  #replaceJournal(entries: Uint8Array): void {
    this.journal.replace(entries);
    this.#indexedEntries = 0;
    this.#journalRewrites++;
  }

  #full(limit: string): OverlaybdError {
    return new OverlaybdError(
      "OVERLAYBD_LIMIT",
      `${this.data.name} has reached its limit of ${limit}. Take a snapshot.`,
    );
  }

  resize(size: number): void {
    const header = { ...this.#header, size };
    this.#dataDirty = true;
    try {
      this.data.write(0, SECTOR, encodeHeader(header), 0);
    } catch (error) {
      // It may have arrived regardless, and would show at the next opening.
      this.data.write(0, SECTOR, encodeHeader(this.#header), 0);
      throw error;
    }
    this.#header = header;
  }

  /** REQUIRES: the last flush has ended. */
  beginFlush(): PendingFlush {
    if (this.#indexedEntries > LOG_SLACK_ENTRIES) this.#replaceJournal(this.journal.entriesFrom(this.#indexedEntries));
    const header = this.#header;
    const journaled = this.journal.count;
    const journalRewrites = this.#journalRewrites;
    const added = journaled - this.#indexedEntries;
    const bloated = this.#index.count + added > 2 * this.map.count + LOG_SLACK_ENTRIES;
    const changed = added > 0 || this.#index.unsynced;
    const rewrite = header !== this.#indexedHeader || (changed && (bloated || !this.#index.appendable));
    const entries = rewrite ? encodeEntries(this.map.extents()) : this.journal.entriesFrom(this.#indexedEntries);
    return {
      syncData: async () => {
        if (!this.#dataDirty) return;
        this.#dataDirty = false;
        await this.data.sync();
      },
      syncIndex: async () => {
        if (rewrite) await this.#index.rewrite(header, entries);
        else if (changed) await this.#index.append(entries);
        this.#indexedHeader = header;
        if (journalRewrites === this.#journalRewrites) this.#indexedEntries = journaled;
      },
    };
  }

  /** Makes the data file a sealed layer, and gives its trailer. If that or `publish` fails, writing can go on. */
  seal(parentUuid: string | undefined, publish: () => void): Header {
    const indexPosition = this.#nextSlot * SECTOR;
    const buffer = Buffer.allocUnsafeSlow(Math.min(this.map.count, PART_EXTENTS_MAX) * ENTRY_BYTES);
    let entries = 0;
    try {
      for (const part of this.map.parts()) {
        putEntries(part, entryWords(buffer));
        this.data.write(indexPosition + entries * ENTRY_BYTES, (part.length / WORDS) * ENTRY_BYTES, buffer, 0);
        entries += part.length / WORDS;
      }
      const flags = Flag.data | Flag.sealed | Flag.hybrid;
      const trailer = { flags, indexPosition, entries, size: this.size, uuid: this.uuid, parentUuid };
      const trailerPosition = indexPosition + Math.ceil((entries * ENTRY_BYTES) / SECTOR) * SECTOR;
      this.data.write(trailerPosition, HEADER_BYTES, encodeHeader(trailer), 0);
      // Beyond this lie the space set aside, and what a failed write left.
      this.data.truncate(trailerPosition + HEADER_BYTES);
      publish();
      return trailer;
    } catch (error) {
      this.data.truncate(indexPosition);
      throw error;
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await using _journal = this.journal;
    await using _index = this.#index;
    await using _data = this.references.first;
  }
}
