import { readdir } from "node:fs/promises";
import { codeOf } from "@varve/native/portable";

/** Gives `undefined` in place of "no such file". */
export async function ifExists<T>(attempt: Promise<T>): Promise<T | undefined> {
  try {
    return await attempt;
  } catch (error) {
    if (codeOf(error) === "ENOENT") return undefined;
    throw error;
  }
}

export async function namesIn(directory: string): Promise<string[]> {
  return (await ifExists(readdir(directory))) ?? [];
}
