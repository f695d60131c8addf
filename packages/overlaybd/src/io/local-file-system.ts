import { constants, linkSync, openSync, readFileSync, renameSync } from "node:fs";
import { mkdir, open, readdir, unlink } from "node:fs/promises";
import { dirname } from "node:path";
import { tryLock } from "@varve/native";
import { codeOf } from "@varve/native/portable";
import { attempt, attemptSync, OverlaybdError } from "../errors.ts";
import type { FileSystem } from "./file-system.ts";
import { LocalFile } from "./local-file.ts";

const DIRECTORY_FLAGS = constants.O_RDONLY | constants.O_DIRECTORY;
const BOOT_ID_PATH = "/proc/sys/kernel/random/boot_id";

async function unlessMissing<T>(work: Promise<T>): Promise<T | undefined> {
  try {
    return await work;
  } catch (error) {
    if (error instanceof Error && codeOf(error.cause) === "ENOENT") return undefined;
    throw error;
  }
}

/** Gives the directories that it made. Node's recursive form never returns for a path under /proc. */
async function makeDirectories(path: string, parents?: string[]): Promise<string[]> {
  try {
    await mkdir(path);
    return [...(parents ?? []), path];
  } catch (error) {
    if (codeOf(error) === "EEXIST") return parents ?? [];
    if (codeOf(error) !== "ENOENT" || parents) throw error;
    return makeDirectories(path, await makeDirectories(dirname(path)));
  }
}

let bootId: string | undefined;

export const localFileSystem: FileSystem = {
  get bootId() {
    bootId ??= attemptSync(`read ${BOOT_ID_PATH}`, () => readFileSync(BOOT_ID_PATH, "latin1").trim());
    return bootId;
  },

  async lockDirectory(path) {
    const created = await attempt(`make the directory ${path}`, makeDirectories(path));
    await using undo = new AsyncDisposableStack();
    const directory = undo.use(await attempt(`open ${path}`, open(path, DIRECTORY_FLAGS)));
    if (!attemptSync(`lock ${path}`, () => tryLock(directory.fd))) {
      throw new OverlaybdError("OVERLAYBD_BUSY", `The upper ${path} is in use. Close the disk that has it open.`);
    }
    return Object.assign(undo.move(), { created });
  },

  list: (directory) => attempt(`list ${directory}`, readdir(directory)),

  open: (path) => unlessMissing(LocalFile.open(path, "r+")),

  create: (path) => attemptSync(`create ${path}`, () => new LocalFile(path, openSync(path, "w+", 0o600), 0)),

  link: (existing, path) => attemptSync(`link ${existing} to ${path}`, () => linkSync(existing, path)),

  rename: (from, to) => attemptSync(`rename ${from} to ${to}`, () => renameSync(from, to)),

  remove: (path) => unlessMissing(attempt(`remove ${path}`, unlink(path))),

  async syncDirectory(path) {
    await using directory = await unlessMissing(attempt(`open ${path}`, open(path, DIRECTORY_FLAGS)));
    if (directory) await attempt(`sync ${path}`, directory.sync());
  },
};
