import { openFile } from "./io/local-file.ts";
import { readBytes } from "./io/sources.ts";
import { Flag, isLsmt } from "./lsmt/header.ts";

const HEAD_BYTES = 512;

/** Tells a writable layer's index file and a `config.v1.json` from anything that should be opened as a layer. */
export async function identifyFile(path: string): Promise<"layer" | "index" | "config"> {
  await using file = await openFile(path);
  const head = await readBytes(file, 0, Math.min(file.size, HEAD_BYTES));
  if (isLsmt(head) && head.length === HEAD_BYTES) return head[28] & Flag.data ? "layer" : "index";
  return head.toString().trimStart().startsWith("{") && !head.includes(0) ? "config" : "layer";
}
