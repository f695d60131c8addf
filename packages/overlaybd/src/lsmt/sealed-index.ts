import type { ByteSource } from "../byte-source.ts";
import { corrupt, OverlaybdError } from "../errors.ts";
import { ExtentBuilder, type Extents, ZEROED } from "../extents/extents.ts";
import { readBytes } from "../io/sources.ts";
import { DEVICE_BYTES_MAX, FILE_SECTORS_MAX, LAYER_ENTRIES_MAX, SECTOR } from "../limits.ts";
import { nextTurn } from "../tasks.ts";
import { turboOciRefusal } from "../turbo-oci.ts";
import {
  ENTRY_BYTES,
  ENTRY_WORDS,
  entryLength,
  entrySlot,
  entryStart,
  entryTag,
  entryWords,
  isPadding,
  isZeroedEntry,
} from "./entries.ts";
import { decodeHeader, FIRST_DATA_SECTOR, Flag, HEADER_BYTES, type Header } from "./header.ts";

const ENTRIES_PER_READ = 64 * 1024;
/** A committed index is padded to a multiple of this. */
export const INDEX_PAGE_ENTRIES = 256;

export async function readTrailer(stream: ByteSource, signal?: AbortSignal): Promise<Header> {
  const position = stream.size - HEADER_BYTES;
  if (position < HEADER_BYTES) throw corrupt(stream.name, stream.size, "it ends before its LSMT trailer");
  const trailer = decodeHeader(await readBytes(stream, position, HEADER_BYTES, signal), stream.name, position);
  const { flags, entries, indexPosition } = trailer;
  if ((flags & 7) !== (Flag.data | Flag.sealed)) throw corrupt(stream.name, position + 28, "its trailer is not sealed");
  if (entries > LAYER_ENTRIES_MAX) {
    throw corrupt(
      stream.name,
      position + 40,
      `it claims ${entries} entries, and a layer has at most ${LAYER_ENTRIES_MAX}`,
    );
  }
  if (indexPosition < HEADER_BYTES || indexPosition + entries * ENTRY_BYTES > position) {
    throw corrupt(stream.name, position + 32, "its index does not lie between its header and its trailer");
  }
  if (indexPosition > FILE_SECTORS_MAX * SECTOR) {
    throw new OverlaybdError("OVERLAYBD_LIMIT", `${stream.name} holds more than 2 TiB of data. Commit it first.`);
  }
  return trailer;
}

class IndexDecoder {
  readonly output: ExtentBuilder;
  readonly #name: string;
  readonly #trailer: Header;
  #end = 0;
  #firstTag: number | undefined;

  constructor(name: string, trailer: Header) {
    this.output = new ExtentBuilder(trailer.entries);
    this.#name = name;
    this.#trailer = trailer;
  }

  decode(words: Uint32Array, firstEntry: number): void {
    const dataEnd = Math.floor(this.#trailer.indexPosition / SECTOR);
    const padded = this.#trailer.entries % INDEX_PAGE_ENTRIES === 0;
    for (let at = 0; at < words.length; at += ENTRY_WORDS) {
      if (isPadding(words, at)) continue;
      const entry = firstEntry + at / ENTRY_WORDS;
      const start = entryStart(words, at);
      const length = entryLength(words, at);
      const slot = entrySlot(words, at);
      const zeroed = isZeroedEntry(words, at);
      // Flattened layers have tags too, but their indexes are padded.
      this.#firstTag ??= entryTag(words, at);
      if (!padded && entryTag(words, at) !== this.#firstTag) throw turboOciRefusal(this.#name);
      if (start < this.#end) throw this.#damage(entry, "is out of order");
      if (start + length > DEVICE_BYTES_MAX / SECTOR) throw this.#damage(entry, "lies beyond 2 TiB");
      if (slot < FIRST_DATA_SECTOR || slot + (zeroed ? 0 : length) > dataEnd) {
        throw this.#damage(entry, "points outside the layer's data");
      }
      this.#end = start + length;
      if (length > 0) this.output.push(start, zeroed ? 0 : slot, zeroed ? length | ZEROED : length);
    }
  }

  #damage(entry: number, problem: string): OverlaybdError {
    return corrupt(this.#name, this.#trailer.indexPosition + entry * ENTRY_BYTES, `index entry ${entry} ${problem}`);
  }
}

export async function readSealedIndex(stream: ByteSource, trailer: Header, signal?: AbortSignal): Promise<Extents> {
  const decoder = new IndexDecoder(stream.name, trailer);
  for (let first = 0; first < trailer.entries; first += ENTRIES_PER_READ) {
    if (first > 0) await nextTurn(signal);
    const length = Math.min(ENTRIES_PER_READ, trailer.entries - first) * ENTRY_BYTES;
    decoder.decode(
      entryWords(await readBytes(stream, trailer.indexPosition + first * ENTRY_BYTES, length, signal)),
      first,
    );
  }
  return decoder.output.finish();
}
