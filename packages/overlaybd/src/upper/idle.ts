// An upper's generation, read as a layer while no disk has it open.
import { access, open, realpath } from "node:fs/promises";
import { dirname } from "node:path";
import { tryLock } from "@varve/native";
import { codeOf } from "@varve/native/portable";
import type { ByteSource } from "../byte-source.ts";
import { attempt, attemptSync, OverlaybdError } from "../errors.ts";
import { openFile } from "../io/local-file.ts";
import { localFileSystem } from "../io/local-file-system.ts";
import { isOfThisBoot } from "./journal.ts";
import { partPath } from "./names.ts";

/**
 * If `dataPath` is in an upper, keeps disks out of that until `owner` is disposed of, and gives the journal if it counts.
 * The index file alone lacks every write since the last flush.
 */
export async function holdIdleUpper(dataPath: string, owner: AsyncDisposableStack): Promise<ByteSource | undefined> {
  const path = await attempt(`open ${dataPath}`, realpath(dataPath));
  const number = /\/(\d+)\.data$/.exec(path)?.[1];
  if (number === undefined) return undefined;
  const directory = dirname(path);
  const { fd } = owner.use(await attempt(`open ${directory}`, open(directory)));
  if (!attemptSync(`lock ${directory}`, () => tryLock(fd, "shared"))) {
    throw new OverlaybdError("OVERLAYBD_BUSY", `The upper ${directory} is in use. Close its disk, or take a snapshot.`);
  }
  const journalPath = partPath(directory, Number(number), "journal");
  if ((await access(journalPath).catch(codeOf)) === "ENOENT") return undefined;
  const journal = owner.use(await openFile(journalPath));
  return (await isOfThisBoot(localFileSystem, journal)) ? journal : undefined;
}
