import { dirname, join, resolve } from "node:path";
import { alignedBuffer } from "@varve/native";
import { OverlaybdError } from "../errors.ts";
import { LENGTH_MASK, WORDS, ZEROED } from "../extents/extents.ts";
import type { FileSystem } from "../io/file-system.ts";
import { localFileSystem } from "../io/local-file-system.ts";
import type { Layer } from "../layer.ts";
import { SECTOR } from "../limits.ts";
import { readHeader } from "../lsmt/header.ts";
import { nextTurn } from "../tasks.ts";
import type { Generation } from "./generation.ts";
import { openGeneration, type Place } from "./generation-files.ts";
import { Journal } from "./journal.ts";
import { generationOf, parseListing, partPath } from "./names.ts";

const COPY_SECTORS = 2048;

/** Opens the generations that still count, oldest first, for `owner` to close. The files of the rest are removed. */
export async function findGenerations(
  place: Place,
  owner: AsyncDisposableStack,
  signal?: AbortSignal,
): Promise<{ flushed: number; generations: Generation[] }> {
  const { flushed, files } = parseListing(await place.files.list(place.directory));
  const numbers = new Set(files.map(({ generation }) => generation).sort((a, b) => a - b));
  const generations: Generation[] = [];
  for (const number of numbers) {
    const generation = number < flushed ? undefined : await openGeneration(place, number, number === flushed, signal);
    if (generation) generations.push(owner.use(generation));
  }
  const stale = files.filter((file) => file.partial || !generations.some(({ number }) => number === file.generation));
  // A process that was killed may have left the last marker unsynced, and the older files must outlast that.
  if (stale.length > 0) await place.files.syncDirectory(place.directory);
  for (const { name } of stale) await place.files.remove(join(place.directory, name));
  return { flushed, generations };
}

/** Copies into `target` whatever `older` says and `target` does not. */
export async function absorb(target: Generation, older: Generation, signal?: AbortSignal): Promise<void> {
  const extents = await older.map.extentsInTurns();
  const buffer = alignedBuffer(COPY_SECTORS * SECTOR);
  let sectorsThisTurn = 0;
  for (let at = 0; at < extents.length; at += WORDS) {
    for (const { start, sectors } of target.gaps(extents[at], extents[at + 2] & LENGTH_MASK, COPY_SECTORS)) {
      const from = (extents[at + 1] + start - extents[at]) * SECTOR;
      if (extents[at + 2] & ZEROED) target.zero(start, sectors, false);
      else {
        if (!older.data.tryRead(from, sectors * SECTOR, buffer, 0))
          await older.data.read(from, sectors * SECTOR, buffer, 0);
        target.write(start * SECTOR, sectors * SECTOR, buffer, 0);
        sectorsThisTurn += sectors;
      }
      if (sectorsThisTurn < COPY_SECTORS) continue;
      sectorsThisTurn = 0;
      await nextTurn(signal);
    }
  }
}

/** After a failed sync, makes the next opener act as after a power loss. Give the newest generation first. */
export async function revokeJournals({ files, directory }: Place, numbers: readonly number[]): Promise<void> {
  for (const number of numbers) {
    const journal = partPath(directory, number, "journal");
    try {
      files.rename(journal, partPath(directory, number, "failed"));
    } catch {
      await files.remove(journal).catch(() => {});
    }
  }
}

/** Whether a generation's journal was revoked in this boot, so that the cache may show what the disk lacks. */
export async function hasFailed({ files, directory }: Place, number: number): Promise<boolean> {
  await using journal = await Journal.open(files, partPath(directory, number, "failed"));
  return journal !== undefined;
}

/** Such a layer reads well from the cache and its next sync succeeds, though it may be torn on the disk. */
export async function refuseFailedSnapshots(place: Place, lowers: readonly Layer[]): Promise<void> {
  const { files, directory } = place;
  const sealed = lowers.filter(({ kind }) => kind === "sealed");
  if (sealed.length === 0) return;
  const listing = parseListing(await files.list(directory));
  for (const { generation, name } of listing.files) {
    if (!name.endsWith(".failed") || generation < listing.flushed || !(await hasFailed(place, generation))) continue;
    await using data = await files.open(partPath(directory, generation, "data"));
    const header = data && (await readHeader(data).catch(unlessDamaged));
    const layer = header && sealed.find(({ uuid }) => uuid === header.uuid);
    if (!layer) continue;
    throw new OverlaybdError(
      "OVERLAYBD_IO",
      `A sync failed before ${layer.name} was durable. Open ${directory} without it: the upper has every flushed write.`,
    );
  }
}

export async function snapshotSurvivedOn(files: FileSystem, directory: string, path: string): Promise<boolean> {
  await using file = await files.open(path);
  const header = file && (await readHeader(file).catch(unlessDamaged));
  const number = generationOf(header?.uuid);
  if (!file || !Number.isInteger(number)) return false;
  const place = { files, directory };
  const listing = parseListing(await files.list(directory));
  if (number < listing.flushed) return true;
  await using journal = await Journal.open(files, partPath(directory, number, "journal"));
  if (!journal || (await hasFailed(place, number))) return false;
  // The caller will record the answer, which must then hold after a power loss too.
  try {
    await file.sync();
  } catch (error) {
    const numbers = new Set(listing.files.map(({ generation }) => generation).sort((a, b) => b - a));
    await revokeJournals(
      place,
      [...numbers].filter((other) => other >= number),
    );
    throw error;
  }
  await files.syncDirectory(dirname(path));
  return true;
}

function unlessDamaged(error: unknown): undefined {
  if (error instanceof OverlaybdError && error.code === "OVERLAYBD_CORRUPT") return undefined;
  throw error;
}

/**
 * After a crash or a failed sync, and before the upper is opened again, says whether `snapshot(path)` left a whole layer.
 * If it did, the layer is now durable: put it on the lowers. If not, delete whatever is at `path`: the upper still holds
 * every write that had to survive.
 */
export function snapshotSurvived(upper: string, path: string): Promise<boolean> {
  return snapshotSurvivedOn(localFileSystem, resolve(upper), resolve(path));
}
