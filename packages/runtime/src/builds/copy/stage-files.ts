// Reads an earlier stage's files through its own guest, so that the host never interprets its file system.
import { posix } from "node:path";
import { codeOf } from "@varve/native/portable";
import { Batch, buffer, structure } from "../../guest/batch.ts";
import { readDirectory } from "../../guest/directories.ts";
import type { Guest } from "../../guest/index.ts";
import {
  AT,
  type FileStatus,
  O,
  O_SAFE,
  OPEN_TREE_CLONE,
  PATH_MAX,
  parseStat,
  STAT_BYTES,
  SYS,
} from "../../guest/linux.ts";
import { Budget, cannotCopy, type Entry, shown } from "./entry.ts";
import { hasWildcard, wildcardPattern } from "./wildcards.ts";

const SMALL_FILE_BYTES = 128 << 10;
const FILES_AT_ONCE = 128;

interface Found {
  readonly path: string;
  readonly status: FileStatus;
  /** Of a file that has several names. */
  readonly inode?: bigint;
  /** A small file's bytes, or a link's text. */
  data?: Buffer;
}

class StageFiles {
  readonly #guest: Guest;
  /** The disk alone, without /proc and the other mounts. */
  readonly #root: string;
  readonly #budget = new Budget();
  readonly #firstNames = new Map<bigint, string>();

  constructor(guest: Guest, root: string) {
    this.#guest = guest;
    this.#root = root;
  }

  async matches(source: string): Promise<string[]> {
    let paths = ["/"];
    for (const part of posix.resolve("/", source).split("/").filter(Boolean)) {
      const pattern = hasWildcard(part) ? wildcardPattern(part) : undefined;
      const next: string[] = [];
      for (const path of paths) {
        for (const name of pattern ? (await this.#namesIfAny(path)).filter(pattern.test) : [part]) {
          this.#budget.spend(0);
          next.push(posix.join(path, name));
        }
      }
      paths = next;
    }
    return paths;
  }

  /** Gives false if there is nothing at `source`. A link there is followed, and those below it are not. */
  async *copy(source: string): AsyncGenerator<Entry, boolean> {
    const [found] = await this.#describe([source], SYS.stat);
    if (found) yield* this.#walk(found, source);
    return found !== undefined;
  }

  async *#walk(found: Found, source: string): AsyncGenerator<Entry> {
    const { path: origin, status, inode, data } = found;
    const { kind, uid, gid, size, modifiedAt } = status;
    const common = { origin, path: posix.relative(source, origin), mode: status.mode & 0o7777, uid, gid, modifiedAt };
    const first = inode === undefined ? undefined : this.#firstNames.get(inode);
    if (inode !== undefined && first === undefined) this.#firstNames.set(inode, origin);
    this.#budget.spend(kind === "file" && first === undefined ? size : 0);
    if (first !== undefined) yield { ...common, type: "hardlink", target: first };
    else if (kind === "symlink") yield { ...common, type: kind, target: String(data) };
    else if (kind === "file") yield { ...common, type: kind, size, content: data ? [data] : this.#read(origin, size) };
    if (kind !== "directory") return;
    yield { ...common, type: kind };
    const paths = (await this.#names(origin)).map((name) => posix.join(origin, name));
    for (let start = 0; start < paths.length; start += FILES_AT_ONCE) {
      const some = paths.slice(start, start + FILES_AT_ONCE);
      const children = await this.#describe(some, SYS.lstat);
      if (children.length < some.length) throw cannotCopy(`${shown(origin)} has a name that is too long or not UTF-8.`);
      for (const child of children) yield* this.#walk(child, source);
    }
  }

  async *#read(path: string, size: number): AsyncGenerator<Buffer> {
    await using file = await this.#guest.files.open(this.#root + path);
    yield* file.read(0, size);
  }

  /** Leaves out what is missing. */
  async #describe(paths: readonly string[], statCall: number): Promise<Found[]> {
    const { channel } = this.#guest;
    const all: Found[] = [];
    await channel.runEach(paths, (batch, path) => {
      const stat = batch.call(statCall, [this.#root + path, structure(STAT_BYTES)], { tolerate: "any" });
      return (results) => {
        if (!results.succeeded(stat)) return;
        const bytes = results.output(stat);
        const status = parseStat(bytes);
        const hasOtherNames = status.kind === "file" && bytes.readBigUInt64LE(16) > 1n && statCall === SYS.lstat;
        all.push({ path, status, inode: hasOtherNames ? bytes.readBigUInt64LE(8) : undefined });
      };
    });
    await channel.runEach(all, (batch, found) => {
      const { kind, size } = found.status;
      if (kind !== "symlink" && (kind !== "file" || size > SMALL_FILE_BYTES)) return undefined;
      const [path, options] = [this.#root + found.path, { subject: found.path }];
      const fd = kind === "file" && batch.call(SYS.open, [path, O_SAFE], { ...options, opens: "for-batch" });
      const read = fd
        ? batch.call(SYS.read, [fd, ...buffer(size + 1)], options)
        : batch.call(SYS.readlink, [path, ...buffer(PATH_MAX)], options);
      return (results) => {
        found.data = results.output(read);
      };
    });
    return all;
  }

  async #names(directory: string): Promise<string[]> {
    const children = await readDirectory(this.#guest.channel, Buffer.from(this.#root + directory));
    return children.map((child) => child.name.toString());
  }

  #namesIfAny(directory: string): Promise<string[]> {
    return this.#names(directory).catch((error) => {
      if (codeOf(error) === "ENOENT" || codeOf(error) === "ENOTDIR") return [];
      throw error;
    });
  }
}

export async function* stageEntries(guest: Guest, sources: readonly string[]): AsyncGenerator<Entry> {
  const opening = new Batch();
  const tree = opening.call(SYS.open_tree, [AT.FDCWD, "/", OPEN_TREE_CLONE | O.CLOEXEC], { opens: "for-session" });
  const files = new StageFiles(guest, `/proc/1/fd/${(await guest.channel.run(opening)).value(tree)}`);
  for (const source of sources) {
    let exists = false;
    for (const path of await files.matches(source)) exists = (yield* files.copy(path)) || exists;
    if (!exists && !hasWildcard(source)) throw cannotCopy(`The stage that it copies from has no ${shown(source)}.`);
  }
}
