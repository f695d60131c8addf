// What a listing says about each path.
import { posix } from "node:path";
import { buffer, structure, terminated } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { ENTRIES_MAX, joinName, readDirectory, tooManyEntries } from "./directories.ts";
import { isSystemError, systemError } from "./errors.ts";
import { ERRNO, type FileStatus, PATH_MAX, parseStat, STAT_BYTES, SYS } from "./linux.ts";
import { AGENT } from "./protocol.ts";

const ATTRIBUTE_BYTES_MAX = 4096;
/** For the paths, link targets and attributes of one listing, all of which the guest chooses. */
const TEXT_BYTES_MAX = 64 << 20;

/** Describes the path itself, even if it is a link. */
export interface FileEntry extends FileStatus {
  readonly path: string;
  readonly name: string;
  /** For a link: what it holds, where it leads in the end, and what is there if anything is. */
  readonly link?: { readonly text: string; readonly target: string; readonly status?: FileStatus };
  /** The extended attributes under the prefix that was asked for, without it. */
  readonly attributes: ReadonlyMap<string, string>;
}

export interface DescribeOptions {
  readonly attributePrefix?: string;
  readonly signal?: AbortSignal;
}

interface Draft extends FileEntry {
  link?: FileEntry["link"];
  readonly attributes: Map<string, string>;
}

export const attributeNames = (list: Buffer, prefix: string): string[] =>
  list
    .toString()
    .split("\0")
    .filter((name) => name.startsWith(prefix));

/** Describes paths in few round trips, within one budget. */
export class Describer {
  readonly #channel: Channel;
  readonly #options: DescribeOptions;
  #textBytes = 0;
  #count = 0;

  constructor(channel: Channel, options: DescribeOptions) {
    this.#channel = channel;
    this.#options = options;
  }

  async one(path: string): Promise<FileEntry> {
    const [entry] = await this.#describe([Buffer.from(path)]);
    if (typeof entry === "number") throw systemError(entry === ERRNO.ENOTDIR ? ERRNO.ENOENT : entry, path);
    return entry;
  }

  /** Depth first and by name. Only a link at the root is followed. */
  async tree(root: string, depth: number): Promise<FileEntry[]> {
    const entries: FileEntry[] = [];
    const visit = async (directory: Buffer, levels: number): Promise<void> => {
      this.#options.signal?.throwIfAborted();
      const paths = (await readDirectory(this.#channel, directory)).map(({ name }) => {
        this.#spend(directory.length + name.length, root);
        return joinName(directory, name);
      });
      this.#count += paths.length;
      if (this.#count > ENTRIES_MAX) throw tooManyEntries(root);
      for (const [index, entry] of (await this.#describe(paths)).entries()) {
        // It has been removed since the directory was read.
        if (typeof entry === "number") continue;
        entries.push(entry);
        if (entry.kind !== "directory" || levels <= 1) continue;
        await visit(paths[index], levels - 1).catch((error) => {
          if (!isSystemError(error)) throw error;
        });
      }
    };
    await visit(Buffer.from(root), depth);
    return entries;
  }

  /** Gives an entry or an errno for each. */
  async #describe(paths: readonly Buffer[]): Promise<(FileEntry | number)[]> {
    const prefix = this.#options.attributePrefix;
    const entries: (Draft | number)[] = [];
    const links: { entry: Draft; path: Buffer }[] = [];
    const attributes: { entry: Draft; path: Buffer; name: string }[] = [];
    const optional = { tolerate: "any" } as const;

    await this.#channel.runEach(paths, (batch, bytes) => {
      const path = terminated(bytes);
      const status = batch.call(SYS.lstat, [path, structure(STAT_BYTES)], optional);
      const list = prefix ? batch.call(SYS.listxattr, [path, ...buffer(2 * ATTRIBUTE_BYTES_MAX)], optional) : undefined;
      return (results) => {
        if (!results.succeeded(status)) return entries.push(results.errno(status));
        const names = { path: `${bytes}`, name: posix.basename(`${bytes}`) || "/" };
        const entry = { ...parseStat(results.output(status)), ...names, attributes: new Map() };
        if (entry.kind === "symlink") links.push({ entry, path });
        for (const name of prefix && list && results.succeeded(list)
          ? attributeNames(results.output(list), prefix)
          : []) {
          this.#spend(name.length + 256, entry.path);
          attributes.push({ entry, path, name });
        }
        return entries.push(entry);
      };
    });
    await this.#channel.runEach(links, (batch, { entry, path }) => {
      const status = batch.call(SYS.stat, [path, structure(STAT_BYTES)], optional);
      const real = batch.call(AGENT.realPath, [path, ...buffer(PATH_MAX)], optional);
      const stored = batch.call(SYS.readlink, [path, ...buffer(PATH_MAX)], optional);
      return (results) => {
        const [text, resolved] = [stored, real].map((call) =>
          results.succeeded(call) ? `${results.output(call)}` : "",
        );
        const target = resolved || posix.resolve(entry.path, "..", text);
        this.#spend(text.length + target.length, entry.path);
        entry.link = {
          text,
          target,
          status: results.succeeded(status) ? parseStat(results.output(status)) : undefined,
        };
      };
    });
    await this.#channel.runEach(attributes, (batch, { entry, path, name }) => {
      const value = batch.call(SYS.getxattr, [path, name, ...buffer(ATTRIBUTE_BYTES_MAX)], optional);
      return (results) => {
        if (!results.succeeded(value)) return;
        this.#spend(results.output(value).length, entry.path);
        entry.attributes.set(name.slice(prefix?.length), results.output(value).toString());
      };
    });
    return entries;
  }

  #spend(bytes: number, path: string): void {
    this.#textBytes += bytes;
    if (this.#textBytes > TEXT_BYTES_MAX) throw tooManyEntries(path);
  }
}
