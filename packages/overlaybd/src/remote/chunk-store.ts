import { constants } from "node:fs";
import { type FileHandle, mkdir, open } from "node:fs/promises";
import { join } from "node:path";
import { crc32c, tryLock, writeFully } from "@varve/native";
import { RemoteError } from "./errors.ts";
import { EvictionOrder, PROBATION, PROTECTED, type Segment } from "./eviction.ts";
import { CHUNK_SIZE, KEY_WORDS, NONE, REUSED, SlotTable, USED } from "./slot-table.ts";

// A slot's record in the index file: the blob's key and the chunk's number, then these.
const CHUNK_AT = 4 * KEY_WORDS;
const CHECKSUM_AT = 20;
const SEQUENCE_AT = 24;
/** 0 for a free slot. */
const SEGMENT_AT = 28;
const RECORD_SIZE = 32;

// The limit also covers what the host's file system spends on the directory and on mapping the two files.
const SLOT_COST = CHUNK_SIZE + RECORD_SIZE + 32;
const FIXED_COST = 32 * 1024;
const LIMIT_MIN = 2 ** 20;
const LIMIT_MAX = 2 ** 41;

/**
 * The cache on disk: a file of equal slots, and an index with a record for each. Neither can outgrow the limit.
 *
 * Nothing is synced. A record's checksum covers the chunk's identity and bytes, and a chunk from an earlier run is
 * checked before its first use, so any mix of lost and torn writes costs only those chunks.
 */
export class ChunkStore implements AsyncDisposable {
  readonly table: SlotTable;
  readonly slotCount: number;
  /** All that `put` was given. */
  receivedBytes = 0;
  readonly #chunks: FileHandle;
  readonly #index: FileHandle;
  readonly #order: EvictionOrder;
  readonly #record = Buffer.alloc(RECORD_SIZE);
  readonly #free: number[] = [];
  /** Slots from here on have never been used. */
  #frontier = 0;
  #sequence = 0;

  private constructor(chunks: FileHandle, index: FileHandle, slotCount: number) {
    this.#chunks = chunks;
    this.#index = index;
    this.slotCount = slotCount;
    this.table = SlotTable.create(slotCount);
    this.#order = new EvictionOrder(this.table, slotCount);
  }

  static async open(directory: string, limitBytes: number): Promise<ChunkStore> {
    if (!(limitBytes >= LIMIT_MIN && limitBytes <= LIMIT_MAX)) {
      throw new RemoteError("CACHE_LIMIT", `The cache's limit must be from 1 MiB to 2 TiB, not ${limitBytes} bytes.`);
    }
    const slotCount = Math.floor((limitBytes - FIXED_COST) / SLOT_COST);
    await mkdir(directory, { recursive: true, mode: 0o700 });
    await using undo = new AsyncDisposableStack();
    const openFile = async (name: string): Promise<FileHandle> =>
      undo.use(await open(join(directory, name), constants.O_RDWR | constants.O_CREAT, 0o600));
    const index = await openFile("index.v1");
    if (!tryLock(index.fd)) {
      throw new RemoteError("CACHE_IN_USE", `Another process uses the cache in ${directory}. Give each its own.`);
    }
    const chunks = await openFile("chunks.v1");
    if ((await index.stat()).size > slotCount * RECORD_SIZE) await index.truncate(slotCount * RECORD_SIZE);
    if ((await chunks.stat()).size > slotCount * CHUNK_SIZE) await chunks.truncate(slotCount * CHUNK_SIZE);
    const store = new ChunkStore(chunks, index, slotCount);
    store.#load(await store.#readIndex());
    undo.move();
    return store;
  }

  /** Of the file of slots. */
  get fd(): number {
    return this.#chunks.fd;
  }

  get usedBytes(): number {
    return this.#order.size * SLOT_COST;
  }

  /** How many chunks each blob has here, by its `blobMark`. */
  census(): Map<number, number> {
    const counts = new Map<number, number>();
    for (const [slot] of this.#order) {
      const mark = this.table.blobMarkOf(slot);
      counts.set(mark, (counts.get(mark) ?? 0) + 1);
    }
    return counts;
  }

  /** Keeps a chunk, in place of the coldest if need be. It throws if the disk takes nothing. */
  put(key: Int32Array, chunk: number, bytes: Uint8Array, flags: number, protect: boolean): void {
    this.receivedBytes += bytes.length;
    if (this.table.find(key, chunk) !== NONE) return;
    const returning = this.#order.wasEvictedLately(this.table.fingerprint(key, chunk));
    const segment = protect || returning ? PROTECTED : PROBATION;
    const record = this.#record;
    for (let word = 0; word < KEY_WORDS; word++) record.writeInt32LE(key[word], 4 * word);
    record.writeUInt32LE(chunk, CHUNK_AT);
    record.writeUInt32LE(checksum(record, bytes), CHECKSUM_AT);
    record.writeUInt32LE(this.#sequence++ >>> 0, SEQUENCE_AT);
    record[SEGMENT_AT] = segment;

    let slot = this.#free.pop() ?? (this.#frontier < this.slotCount ? this.#frontier++ : this.#evict());
    try {
      this.#write(slot, bytes);
    } catch (error) {
      // On a full disk, the slots that already have their blocks still serve.
      this.#free.push(slot);
      slot = this.#evict();
      if (slot === NONE) throw error;
      try {
        this.#write(slot, bytes);
      } catch (error) {
        this.#free.push(slot);
        throw error;
      }
    }
    // Older protected chunks get a second chance, and would push out one that had none.
    this.table.insert(slot, key, chunk, protect ? flags | REUSED : flags);
    this.table.setReadable(slot, true);
    this.#order.add(slot, segment);
  }

  /** Reads a whole chunk and checks it, which makes one from an earlier run readable. A bad one is dropped. */
  async verified(key: Int32Array, chunk: number, length: number): Promise<Uint8Array | undefined> {
    const slot = this.table.find(key, chunk);
    if (slot === NONE) return undefined;
    const bytes = Buffer.allocUnsafe(length);
    const record = Buffer.alloc(RECORD_SIZE);
    const whole = await Promise.all([
      this.#chunks.read(bytes, 0, length, slot * CHUNK_SIZE),
      this.#index.read(record, 0, RECORD_SIZE, slot * RECORD_SIZE),
    ]).then(
      ([{ bytesRead }]) => bytesRead === length,
      () => false,
    );
    if (this.table.find(key, chunk) !== slot) return undefined;
    const named =
      record.readInt32LE(CHUNK_AT) === chunk && key.every((word, at) => record.readInt32LE(4 * at) === word);
    if (whole && named && checksum(record, bytes) === record.readUInt32LE(CHECKSUM_AT)) {
      this.table.setReadable(slot, true);
      return bytes;
    }
    this.drop(key, chunk);
    return undefined;
  }

  drop(key: Int32Array, chunk: number): void {
    const slot = this.table.find(key, chunk);
    if (slot === NONE) return;
    this.table.remove(slot);
    this.#order.remove(slot);
    this.#free.push(slot);
    try {
      writeFully(this.#index.fd, slot * RECORD_SIZE, RECORD_SIZE, this.#record.fill(0), 0);
    } catch {
      // After a restart the chunk is found again, and whatever found it bad does so again.
    }
  }

  /** Moves a chunk that is present to the warm end of the protected segment. */
  protect(slot: number): void {
    this.table.setFlags(slot, this.table.flags(slot) | REUSED);
    this.#order.remove(slot);
    this.#order.add(slot, PROTECTED);
  }

  /** Saves the order of eviction. After a crash, the order in which chunks arrived stands in for it. */
  async [Symbol.asyncDispose](): Promise<void> {
    await using _index = this.#index;
    await using _chunks = this.#chunks;
    // Other threads must stop trusting the descriptor before its number can be given to another file.
    this.table.close(this.#frontier);
    const records = await this.#readIndex();
    let sequence = 0;
    for (const [slot, segment] of this.#order) {
      if ((slot + 1) * RECORD_SIZE > records.length) continue;
      records.writeUInt32LE(sequence++, slot * RECORD_SIZE + SEQUENCE_AT);
      records[slot * RECORD_SIZE + SEGMENT_AT] = segment;
    }
    // The order is a hint, and not worth failing a shutdown on a full disk.
    await this.#index.write(records, 0, records.length, 0).catch(() => undefined);
  }

  #write(slot: number, bytes: Uint8Array): void {
    writeFully(this.#chunks.fd, slot * CHUNK_SIZE, bytes.length, bytes, 0);
    writeFully(this.#index.fd, slot * RECORD_SIZE, RECORD_SIZE, this.#record, 0);
  }

  #evict(): number {
    const slot = this.#order.victim();
    if (slot === NONE) return NONE;
    this.table.remove(slot);
    this.#order.remove(slot);
    return slot;
  }

  async #readIndex(): Promise<Buffer> {
    const records = Buffer.alloc((await this.#index.stat()).size);
    await this.#index.read(records, 0, records.length, 0);
    return records;
  }

  #load(records: Buffer): void {
    this.#frontier = Math.floor(records.length / RECORD_SIZE);
    const bySequence = new BigUint64Array(this.#frontier);
    for (let slot = 0; slot < this.#frontier; slot++) {
      bySequence[slot] = (BigInt(records.readUInt32LE(slot * RECORD_SIZE + SEQUENCE_AT)) << 32n) | BigInt(slot);
    }
    const key = new Int32Array(KEY_WORDS);
    for (const packed of bySequence.sort()) {
      const slot = Number(packed & 0xffffffffn);
      const at = slot * RECORD_SIZE;
      for (let word = 0; word < KEY_WORDS; word++) key[word] = records.readInt32LE(at + 4 * word);
      const chunk = records.readInt32LE(at + CHUNK_AT);
      const segment = records[at + SEGMENT_AT];
      if (isSegment(segment) && this.table.find(key, chunk) === NONE) {
        this.table.insert(slot, key, chunk, segment === PROTECTED ? USED : 0);
        this.#order.add(slot, segment);
        this.#sequence = records.readUInt32LE(at + SEQUENCE_AT) + 1;
      } else {
        this.#free.push(slot);
      }
    }
  }
}

function isSegment(value: number): value is Segment {
  return value === PROBATION || value === PROTECTED;
}

function checksum(record: Uint8Array, bytes: Uint8Array): number {
  return crc32c(crc32c(0xffffffff, record, 0, CHECKSUM_AT), bytes);
}
