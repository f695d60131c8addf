import { readFile } from "node:fs/promises";
import { ifExists } from "@varve/native/portable";
import type { z } from "zod";
import { RuntimeError } from "../errors.ts";

export function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

/** A file that was cut short counts as missing: what it describes was never finished, or went down with the host. */
export async function readRecord<T>(path: string, schema: z.ZodType<T>): Promise<T | undefined> {
  const value = parseJson((await ifExists(readFile(path, "utf8"))) ?? "");
  if (value === undefined) return undefined;
  const { data } = schema.safeParse(value);
  if (data) return data;
  throw new RuntimeError("UNKNOWN_FORMAT", `${path} is damaged, or from a later release of Varve. Use that release.`);
}
