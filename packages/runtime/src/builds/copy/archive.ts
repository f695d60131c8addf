// An uploaded archive is hostile. It is only ever read as a stream, and nothing of it is made on the host.
import { posix } from "node:path";
import { pipeline } from "node:stream/promises";
import { codeOf, messageOf } from "@varve/native/portable";
import { decompressed } from "@varve/oci-lazy";
import { extract, type Header } from "tar-stream";
import { Budget, cannotCopy, type Entry, shown } from "./entry.ts";

const PATH_BYTES_MAX = 4095;
/** For the names of links, which are remembered. */
const LINK_CHARACTERS_MAX = 64 * 2 ** 20;

/** The root is the empty path. */
const tidy = (path: string): string => posix.resolve("/", path).slice(1);

function checkedPath(name: string): string {
  if (Buffer.byteLength(name) > PATH_BYTES_MAX) throw cannotCopy(`The archive's path ${shown(name)} is too long.`);
  if (name.split("/").includes("..")) throw cannotCopy(`The archive's path ${shown(name)} leads out of it.`);
  return tidy(name);
}

/** The path itself, and then each directory above it, down to the root. */
function* upwards(path: string): Generator<string> {
  for (let end = path.length; end > 0; end = path.lastIndexOf("/", end - 1)) yield path.slice(0, end);
  yield "";
}

async function* contentOf(member: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
  try {
    yield* member;
  } catch (error) {
    throw explained(error);
  }
}

function entryOf(header: Header, origin: string, path: string, content: AsyncIterable<Uint8Array>): Entry | undefined {
  const { type, mode = 0o644, uid = 0, gid = 0, size = 0, linkname, mtime } = header;
  const modifiedAt = mtime && mtime.getTime() >= 0 ? mtime : new Date(0);
  const common = { origin, path, mode: mode & 0o7777, uid: uid >>> 0, gid: gid >>> 0, modifiedAt };
  if (type === "directory") return { ...common, type };
  if (type === "file" || type === "contiguous-file") return { ...common, type: "file", size, content };
  if (type === "symlink") return { ...common, type, target: linkname ?? "" };
  if (type === "link") return { ...common, type: "hardlink", target: checkedPath(linkname ?? "") };
  if (type === "fifo" || type === "character-device" || type === "block-device") return undefined;
  throw cannotCopy(`${shown(origin)} is of a kind that cannot be copied, such as a sparse file.`);
}

/** Gives what lies at or below `sources` in a tar archive, which may be compressed. Devices and pipes are left out. */
export async function* archiveEntries(
  bytes: AsyncIterable<Uint8Array>,
  sources: readonly string[],
): AsyncGenerator<Entry> {
  const roots = new Set(sources.map(tidy));
  const unseen = roots.difference(new Set([""]));
  const budget = new Budget();
  const links = new Set<string>();
  let linkCharacters = 0;
  const tar = extract();
  // Its failure reaches the loop below.
  const feeding = pipeline(decompressed(bytes, "The archive"), tar).catch(() => {});
  try {
    for await (const member of tar) {
      const { header } = member;
      if (!Number.isSafeInteger(header.size) || header.size < 0) throw new Error("an entry has no valid size");
      budget.spend(header.size);
      const origin = checkedPath(header.name);
      if (links.size > 0 && upwards(origin).some((above) => above !== origin && links.has(above)))
        throw cannotCopy(`The archive puts ${shown(origin)} behind a link of its own.`);
      if (header.type === "symlink") {
        links.add(origin);
        linkCharacters += origin.length;
        if (linkCharacters > LINK_CHARACTERS_MAX) throw cannotCopy("The archive has too many links. Split it.");
      }
      const root = upwards(origin).find((above) => roots.has(above));
      const content = contentOf(member as AsyncIterable<Uint8Array>);
      const entry =
        root === undefined ? undefined : entryOf(header, origin, posix.relative(`/${root}`, `/${origin}`), content);
      unseen.delete(root ?? "");
      if (entry) yield entry;
      member.resume();
    }
  } catch (error) {
    throw explained(error);
  } finally {
    tar.destroy();
    await feeding;
  }
  for (const root of unseen) throw cannotCopy(`The uploaded files have nothing at ${shown(root)}.`);
}

/** The parser's own errors have no code. */
function explained(error: unknown): unknown {
  return codeOf(error) ? error : cannotCopy(`The uploaded files are not a valid tar archive: ${messageOf(error)}`);
}
