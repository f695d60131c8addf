// Finding Firecracker on the host, and fetching the official release.
import { execFile } from "node:child_process";
import { createHash } from "node:crypto";
import { createWriteStream, existsSync, realpathSync } from "node:fs";
import { basename, dirname, join, resolve } from "node:path";
import { pipeline } from "node:stream/promises";
import { promisify } from "node:util";
import { gunzipSync } from "node:zlib";
import { messageOf } from "@varve/native/portable";
import { extract } from "tar-stream";
import { RuntimeError } from "../errors.ts";
import { type CacheOptions, ensureCached } from "../host/cache.ts";

const PINNED = "1.16.1";
const SUPPORTED = "1.16";
const RELEASE_URL = `https://github.com/firecracker-microvm/firecracker/releases/download/v${PINNED}`;
const SUFFIX = `-v${PINNED}-x86_64`;
const CACHE_ENTRY = `firecracker-${PINNED}`;
const PROGRAMS = ["firecracker", "jailer"];
const ARCHIVE_BYTES_MAX = 256 << 20;
const DOWNLOAD_MS = 600_000;

export interface Installation {
  readonly firecracker: string;
  readonly jailer: string;
  readonly version: string;
}

const unfit = (message: string, cause?: unknown): RuntimeError => new RuntimeError("HOST_UNFIT", message, { cause });

async function versionOf(program: string): Promise<string> {
  const { stdout } = await promisify(execFile)(program, ["--version"]).catch((cause) => {
    throw unfit(`${program} does not run (${messageOf(cause).trim()})`, cause);
  });
  return / v(\d+\.\d+\.\S+)/.exec(stdout)?.[1] ?? "an unknown version";
}

async function inspect(path: string): Promise<Installation> {
  const jailer = join(dirname(path), basename(path).replace("firecracker", "jailer"));
  const version = await versionOf(path);
  if (!version.startsWith(`${SUPPORTED}.`)) throw unfit(`${path} is ${version}, and Varve needs ${SUPPORTED}`);
  if (jailer === path || !existsSync(jailer)) throw unfit(`${path} has no jailer beside it`);
  return { firecracker: realpathSync(path), jailer, version };
}

/** Takes the one that `VARVE_FIRECRACKER` names, or else the first that fits on the PATH or in the cache. */
export async function findFirecracker(cacheDirectory: string, env = process.env): Promise<Installation> {
  if (env.VARVE_FIRECRACKER) return inspect(resolve(env.VARVE_FIRECRACKER));
  const directories = [...(env.PATH ?? "").split(":").filter(Boolean), join(cacheDirectory, CACHE_ENTRY)];
  let failure: unknown = unfit("Firecracker is not installed");
  for (const path of directories.map((directory) => resolve(directory, "firecracker")).filter(existsSync)) {
    try {
      return await inspect(path);
    } catch (error) {
      failure = error;
    }
  }
  throw failure;
}

async function download(url: string): Promise<Buffer> {
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(DOWNLOAD_MS) });
    if (!response.ok) throw new Error(`status ${response.status}`);
    const pieces: Uint8Array[] = [];
    let bytes = 0;
    for await (const piece of response.body ?? []) {
      bytes += piece.length;
      if (bytes > ARCHIVE_BYTES_MAX) throw new Error("it is too large");
      pieces.push(piece);
    }
    return Buffer.concat(pieces);
  } catch (cause) {
    const reason = messageOf((cause as Error).cause ?? cause);
    throw unfit(`Cannot download ${url}: ${reason}. Try again, or name a copy in VARVE_FIRECRACKER.`, cause);
  }
}

/** Puts the pinned release in the cache, unless `findFirecracker` finds one already or has been told where to look. */
export async function ensureFirecracker(cache: CacheOptions, env = process.env, url = RELEASE_URL): Promise<void> {
  if (env.VARVE_FIRECRACKER || (await findFirecracker(cache.directory, env).catch(() => undefined))) return;
  await ensureCached(cache, CACHE_ENTRY, async (output) => {
    cache.report(`fetching Firecracker ${PINNED}`);
    const archiveUrl = `${url}/firecracker${SUFFIX}.tgz`;
    const [archive, checksum] = await Promise.all([archiveUrl, `${archiveUrl}.sha256.txt`].map(download));
    if (createHash("sha256").update(archive).digest("hex") !== checksum.toString().split(/\s/)[0]) {
      throw unfit(`${archiveUrl} does not have the checksum that is published with it. Try again.`);
    }
    const members = extract();
    members.end(gunzipSync(archive));
    for await (const member of members) {
      const name = PROGRAMS.find((program) => member.header.name === `release${SUFFIX}/${program}${SUFFIX}`);
      if (name) await pipeline(member, createWriteStream(join(output, name), { mode: 0o755 }));
      else member.resume();
    }
    const missing = PROGRAMS.find((name) => !existsSync(join(output, name)));
    if (missing) throw unfit(`${archiveUrl} has no ${missing}. Name a copy of Firecracker in VARVE_FIRECRACKER.`);
  });
}
