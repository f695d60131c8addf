// Makes a generation's three files, and opens them again after any kind of stop.
import { corrupt, OverlaybdError } from "../errors.ts";
import { ExtentMap } from "../extents/extent-map.ts";
import type { FileSystem, WritableFile } from "../io/file-system.ts";
import { SECTOR } from "../limits.ts";
import { encodeEntries } from "../lsmt/entries.ts";
import { encodeHeader, FIRST_DATA_SECTOR, Flag, HEADER_BYTES, readHeader } from "../lsmt/header.ts";
import { readLogHeader, replayLog } from "../lsmt/log.ts";
import { Generation } from "./generation.ts";
import { encodeIndexHeader, IndexFile } from "./index-file.ts";
import { applyJournal, Journal } from "./journal.ts";
import { generationUuid, type Part, partPath, UPPER_TAG } from "./names.ts";

export interface Place {
  readonly files: FileSystem;
  readonly directory: string;
}

export async function removeGeneration({ files, directory }: Place, number: number): Promise<void> {
  // Without its journal, a generation that was never flushed no longer counts.
  for (const part of ["journal", "index", "data", "flushed", "failed"] as const)
    await files.remove(partPath(directory, number, part));
}

export async function createGeneration(place: Place, number: number, size: number): Promise<Generation> {
  const { files } = place;
  const path = (part: Part): string => partPath(place.directory, number, part);
  const flags = Flag.header | Flag.data | Flag.hybrid;
  const header = { flags, indexPosition: 0, entries: 0, size, uuid: generationUuid(number), userTag: UPPER_TAG };
  await using undo = new AsyncDisposableStack();
  undo.defer(() => removeGeneration(place, number));
  const data = undo.use(files.create(path("data")));
  data.write(0, HEADER_BYTES, encodeHeader(header), 0);
  const index = undo.use(files.create(path("index")));
  index.write(0, HEADER_BYTES, encodeIndexHeader(header), 0);
  // The journal comes last, so it vouches for the other two.
  const journal = await Journal.create(files, path("journal"));
  undo.move();
  return new Generation({
    number,
    header,
    data,
    journal,
    index: new IndexFile(files, path("index"), index, true),
    map: new ExtentMap(),
  });
}

/** Gives `undefined` for a generation that no flush covered and that this boot did not write. */
export async function openGeneration(
  place: Place,
  number: number,
  flushed: boolean,
  signal?: AbortSignal,
): Promise<Generation | undefined> {
  const { files } = place;
  const path = (part: Part): string => partPath(place.directory, number, part);
  await using undo = new AsyncDisposableStack();
  const surviving = undo.use(await Journal.open(files, path("journal")));
  if (!surviving && !flushed) return undefined;
  const open = async (part: Part): Promise<WritableFile> =>
    undo.use(await files.open(path(part))) ?? Promise.reject(corrupt(path(part), 0, "it is missing"));
  const data = await open("data");
  const index = await open("index");
  const header = await readHeader(data, signal);
  if (header.userTag !== UPPER_TAG) {
    throw new OverlaybdError("OVERLAYBD_UNSUPPORTED", `${data.name} was made by another program or a later release.`);
  }
  if ((await readLogHeader(index, signal)).uuid !== header.uuid)
    throw corrupt(index.name, 56, "it is another layer's index");

  const map = new ExtentMap();
  let dataSectors = FIRST_DATA_SECTOR;
  await replayLog(
    index,
    HEADER_BYTES,
    (start, sectors, slot) => {
      if (slot !== 0) dataSectors = Math.max(dataSectors, slot + sectors);
      if (dataSectors * SECTOR > data.size) throw corrupt(data.name, data.size, "it ends before data that was flushed");
      map.set(start, sectors, slot, slot === 0);
    },
    signal,
  );
  if (surviving && !(await applyJournal((visit) => surviving.replay(visit, signal), data, map)))
    surviving.replace(encodeEntries(map.extents()));
  // After a power loss, what lies beyond belongs to no entry. A file with a second name is a layer, and never changes.
  if (!surviving && data.links() === 1) data.truncate(dataSectors * SECTOR);
  const journal = surviving ?? (await Journal.create(files, path("journal")));
  undo.move();
  const parts = { number, header, data, journal, map, index: new IndexFile(files, path("index"), index, false) };
  return new Generation(parts);
}
