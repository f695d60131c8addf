// POST /files
import type { IncomingMessage } from "node:http";
import { posix } from "node:path";
import { pipeline } from "node:stream";
import { createGunzip } from "node:zlib";
import type { Guest, GuestUser } from "@varve/runtime";
import { METADATA_PREFIX } from "./entry-info.ts";
import { SandboxHttpError } from "./errors.ts";
import { bodyOf, type Exchange, sendJson } from "./http.ts";
import { filePartsOf } from "./multipart.ts";
import { SpentChunks } from "./spent-chunks.ts";

const METADATA_HEADER = "x-metadata-";
const METADATA_LIMITS = { keyBytes: 246, totalBytes: 4096, keys: 256 };
const GUNZIP_CHUNK_BYTES = 64 << 10;

function metadataOf(request: IncomingMessage): Map<string, string> {
  const metadata = new Map<string, string>();
  let totalBytes = 0;
  for (const [name, value = ""] of Object.entries(request.headers)) {
    if (!name.startsWith(METADATA_HEADER)) continue;
    const key = name.slice(METADATA_HEADER.length);
    if (key === "" || key.length > METADATA_LIMITS.keyBytes || !/^[ -~]*$/.test(`${value}`)) {
      const rule = `a key of 1 to ${METADATA_LIMITS.keyBytes} bytes and a value in printable ASCII`;
      throw new SandboxHttpError(400, `The header ${name} must have ${rule}.`);
    }
    totalBytes += METADATA_PREFIX.length + key.length + value.length;
    metadata.set(key, `${value}`);
  }
  if (totalBytes > METADATA_LIMITS.totalBytes || metadata.size > METADATA_LIMITS.keys) {
    const limits = `${METADATA_LIMITS.keys} keys and ${METADATA_LIMITS.totalBytes} bytes`;
    throw new SandboxHttpError(400, `A file's X-Metadata headers may have ${limits} in all.`);
  }
  return metadata;
}

async function* decodedBodyOf(request: IncomingMessage, spent: SpentChunks): AsyncGenerator<Buffer> {
  const encoding = request.headers["content-encoding"]?.trim().toLowerCase() || "identity";
  if (encoding === "identity") return yield* spent.note(bodyOf(request));
  if (encoding !== "gzip")
    throw new SandboxHttpError(415, `Content-Encoding must be gzip or absent, and is ${encoding}.`);
  try {
    yield* pipeline(bodyOf(request), createGunzip({ chunkSize: GUNZIP_CHUNK_BYTES }), () => {});
  } catch (error) {
    throw error instanceof SandboxHttpError
      ? error
      : new SandboxHttpError(400, "The body is not whole and valid gzip.");
  }
}

export async function upload(exchange: Exchange, guest: Guest, user: GuestUser, queryPath: string): Promise<void> {
  const { request, response } = exchange;
  const metadata = metadataOf(request);
  const contentType = request.headers["content-type"] ?? "";
  const isMultipart = /^multipart\/form-data/i.test(contentType);
  const spent = new SpentChunks();
  await using body = decodedBodyOf(request, spent);
  const parts = isMultipart ? filePartsOf(contentType, body) : [{ filename: undefined, content: body }];

  const paths = new Set<string>();
  for await (const { filename, content } of parts) {
    const named = queryPath || filename;
    if (!named)
      throw new SandboxHttpError(400, `Name the file with the parameter path${isMultipart ? ", or a filename" : ""}.`);
    const path = user.resolvePath(named);
    if (paths.has(path)) throw new SandboxHttpError(400, `The request has ${path} twice. Only the first was written.`);
    paths.add(path);
    const attributes = { prefix: METADATA_PREFIX, values: metadata };
    await guest.files.write(path, spent.freeBehind(content), { owner: user.account, attributes });
  }
  if (paths.size === 0) throw new SandboxHttpError(400, "The multipart body has no part named 'file'.");
  const shared = { type: "file", metadata: metadata.size > 0 ? Object.fromEntries(metadata) : undefined };
  sendJson(
    response,
    200,
    Array.from(paths, (path) => ({ name: posix.basename(path), path, ...shared })),
  );
}
