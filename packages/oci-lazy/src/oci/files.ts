import { randomUUID } from "node:crypto";
import { rename, rm, writeFile } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { syncPath } from "@varve/native/portable";

/** A name beside `path` to build a file under. Whatever still has that name at the end is removed. */
export function draftOf(path: string): { path: string } & AsyncDisposable {
  const draft = join(dirname(path), `.${basename(path).slice(0, 100)}.${randomUUID()}.partial`);
  return { path: draft, [Symbol.asyncDispose]: () => rm(draft, { force: true }) };
}

/** Gives a finished file its name, so that after a crash the name means the whole file or nothing. */
export async function renameDurably(from: string, to: string): Promise<void> {
  await syncPath(from);
  await rename(from, to);
  await syncPath(dirname(to));
}

export async function writeDurably(path: string, text: string): Promise<void> {
  await using draft = draftOf(path);
  await writeFile(draft.path, text);
  await renameDurably(draft.path, path);
}
