import { readdir } from "node:fs/promises";
import { ifExists } from "@varve/native/portable";

export async function namesIn(directory: string): Promise<string[]> {
  return (await ifExists(readdir(directory))) ?? [];
}
