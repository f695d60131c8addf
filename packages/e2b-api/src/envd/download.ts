// GET /files
import { posix } from "node:path";
import type { Guest } from "@varve/runtime";
import { hasCode, SandboxHttpError } from "./errors.ts";
import { type Exchange, headerOf, sendBody } from "./http.ts";

/** Several ranges, or one that makes no sense, get the whole file, as HTTP allows. */
export function parseRange(
  header: string | undefined,
  size: number,
): { start: number; end: number } | "outside" | undefined {
  const [, first, last] = /^bytes=(\d*)-(\d*)$/i.exec(header?.trim() ?? "") ?? [];
  if (!first && !last) return undefined;
  if (first && last && Number(last) < Number(first)) return undefined;
  const start = first ? Number(first) : Math.max(0, size - Number(last));
  const end = first && last ? Math.min(size, Number(last) + 1) : size;
  return start < end ? { start, end } : "outside";
}

const escaped = (name: string): string =>
  encodeURIComponent(name.toWellFormed()).replace(/['()*]/g, (mark) => `%${mark.charCodeAt(0).toString(16)}`);

export async function download(exchange: Exchange, guest: Guest, path: string): Promise<void> {
  const { request, response } = exchange;
  await using file = await guest.files.open(path).catch((error) => {
    throw hasCode(error, "ENOENT", "ENOTDIR") ? new SandboxHttpError(404, `path '${path}' does not exist`) : error;
  });
  const { size } = file;
  const modified = file.status.modifiedAt.toUTCString();
  const isSameFile = (headerOf(request, "if-range") ?? modified) === modified;
  const range = size !== undefined && isSameFile ? parseRange(request.headers.range, size) : undefined;
  if (range === "outside") {
    response.setHeader("content-range", `bytes */${size}`);
    throw new SandboxHttpError(416, `The range is outside ${path}, which has ${size} bytes.`);
  }
  response.writeHead(range ? 206 : 200, {
    // Never a type that a browser would run: this origin is also the API's.
    "content-type": "application/octet-stream",
    "x-content-type-options": "nosniff",
    "content-disposition": `attachment; filename*=UTF-8''${escaped(posix.basename(path))}`,
    "last-modified": modified,
    "cache-control": "no-cache",
    ...(size !== undefined && { "accept-ranges": "bytes", "content-length": range ? range.end - range.start : size }),
    ...(range && { "content-range": `bytes ${range.start}-${range.end - 1}/${size}` }),
  });
  if (request.method === "HEAD") response.end();
  else await sendBody(exchange, file.read(range?.start, range?.end));
}
