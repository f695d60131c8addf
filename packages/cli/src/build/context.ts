// The build's files, and the archives that COPY steps send of them.
import { createHash, type Hash } from "node:crypto";
import { createReadStream, type Stats } from "node:fs";
import { lstat, open, readdir, readFile, readlink, realpath } from "node:fs/promises";
import { join, posix, relative } from "node:path";
import { pipeline } from "node:stream/promises";
import dockerignore from "@balena/dockerignore";
import { decompressed } from "@varve/oci-lazy/client";
import { pack } from "tar-stream";
import { CliError } from "../errors.ts";
import { globSource } from "./words.ts";

const TAR_BLOCK = 512;

/** What an archive has at `name`: a file of the context's, or a text. */
export type Item = { readonly name: string } & (
  | { readonly file: string; readonly stats: Stats }
  | { readonly text: string }
);

export interface Archive {
  /** Equal for equal names, modes and contents, whatever their times. */
  readonly key: string;
  /** Whether it may be. */
  readonly isCompressed?: boolean;
  bytes(): AsyncIterable<Uint8Array>;
}

async function ifThere<T>(work: Promise<T>): Promise<T | undefined> {
  try {
    return await work;
  } catch (error) {
    if (["ENOENT", "ENOTDIR"].includes((error as NodeJS.ErrnoException).code ?? "")) return undefined;
    throw error;
  }
}

export class Context {
  readonly #root: string;
  readonly #ignores: (path: string) => boolean;
  /** The fixed beginnings of the patterns that bring files back, for which ignored directories must be entered. */
  readonly #exceptions: readonly string[];

  private constructor(root: string, patterns: readonly string[]) {
    const rules = (dockerignore as unknown as typeof dockerignore.default)({ ignorecase: false });
    // It would read these as a regular expression's.
    rules.add(patterns.map((pattern) => pattern.replace(/\\.|[+(){}|]/g, (it) => (it.length > 1 ? it : `\\${it}`))));
    this.#root = root;
    this.#ignores = (path) => path !== "" && rules.ignores(path);
    this.#exceptions = patterns
      .filter((pattern) => pattern.startsWith("!"))
      .map((pattern) => posix.join("/", pattern.slice(1).trim()).split(/[*?[\\]/)[0]);
  }

  /** A Dockerfile's own ignore file wins over the context's. */
  static async open(directory: string, dockerfile: string): Promise<Context> {
    const root = await realpath(directory);
    const own = await ifThere(readFile(`${dockerfile}.dockerignore`));
    const bytes = own ?? (await ifThere(readFile(join(root, ".dockerignore")))) ?? Buffer.alloc(0);
    // Ignoring nothing could send secrets.
    if (bytes.includes(0)) throw new CliError(".dockerignore is not UTF-8 text. Save it as UTF-8.");
    const lines = new TextDecoder().decode(bytes).split(/[\r\n]+/);
    return new Context(
      root,
      lines.map((line) => line.trim()),
    );
  }

  /** The items of each file or directory that `source` names. The first of each is that file or directory itself. */
  async find(source: string): Promise<Item[][]> {
    const found: Item[][] = [];
    for (const path of await this.#matches(source)) {
      // A link that is named is followed, and those inside a directory are not.
      const file = await ifThere(realpath(join(this.#root, path)));
      if (file === undefined) continue;
      const real = relative(this.#root, file);
      if (real.split("/")[0] === "..") throw new CliError(`${path} is a link that leads out of the context.`);
      if (real !== path && this.#ignores(path)) continue;
      const items = await this.#walk(real, posix.basename(path) || "context");
      if (items.length > 0) found.push(items);
    }
    if (found.length > 0 || /[*?[]/.test(source)) return found;
    throw new CliError(`${source} is not in the context ${this.#root}, or .dockerignore leaves it out.`);
  }

  async #matches(source: string): Promise<string[]> {
    let paths = [""];
    for (const part of posix.resolve("/", source).split("/").filter(Boolean)) {
      const pattern = /[*?[]/.test(part) && new RegExp(`^${globSource(part)}$`, "s");
      const next: string[] = [];
      for (const path of paths) {
        const names = pattern && (await ifThere(readdir(join(this.#root, path))))?.filter((name) => pattern.test(name));
        for (const name of pattern ? (names || []).sort() : [part]) next.push(posix.join(path, name));
      }
      paths = next;
    }
    return paths;
  }

  async #walk(path: string, name: string, items: Item[] = []): Promise<Item[]> {
    const isIgnored = this.#ignores(path);
    const mayHoldMore = (start: string): boolean => start.startsWith(`/${path}/`) || `/${path}/`.startsWith(start);
    if (isIgnored && !this.#exceptions.some(mayHoldMore)) return items;
    const file = join(this.#root, path);
    const stats = await lstat(file);
    if (!stats.isDirectory() && !stats.isFile() && !stats.isSymbolicLink()) return items;
    const count = items.push({ name, file, stats });
    for (const child of stats.isDirectory() ? (await readdir(file)).sort() : [])
      await this.#walk(posix.join(path, child), `${name}/${child}`, items);
    if (isIgnored && items.length === count) items.pop();
    return items;
  }
}

async function describe(item: Item, hash: Hash): Promise<Parameters<ReturnType<typeof pack>["entry"]>[0]> {
  const { name } = item;
  const own = async (file: string, stats: Stats): Promise<object> => {
    const mode = stats.mode & 0o7777;
    if (stats.isSymbolicLink()) return { type: "symlink", mode, linkname: await readlink(file) };
    return stats.isDirectory() ? { type: "directory", mode } : { mode, size: stats.size };
  };
  const header =
    "text" in item ? { mode: 0o644, size: Buffer.byteLength(item.text) } : await own(item.file, item.stats);
  hash.update(JSON.stringify([name, header]));
  return { name, ...header, mtime: "text" in item ? new Date() : item.stats.mtime };
}

async function* contentOf(item: Item, hash: Hash): AsyncGenerator<Buffer> {
  const chunks = "text" in item ? [Buffer.from(item.text)] : item.stats.isFile() ? createReadStream(item.file) : [];
  for await (const chunk of chunks) {
    hash.update(chunk);
    yield chunk;
  }
}

async function keyOf(items: readonly Item[]): Promise<string> {
  const hash = createHash("sha256");
  for (const item of items) {
    await describe(item, hash);
    for await (const _ of contentOf(item, hash));
  }
  return hash.digest("hex");
}

/** The server would keep the new bytes under the old key. */
const changed = (): CliError => new CliError("The context changed while it was being sent. Build again.");

export async function archiveOf(items: readonly Item[]): Promise<Archive> {
  const key = await keyOf(items);
  const fill = async (tar: ReturnType<typeof pack>): Promise<void> => {
    const hash = createHash("sha256");
    for (const item of items) {
      const header = await describe(item, hash);
      if (header.size === undefined) tar.entry(header);
      else await pipeline(contentOf(item, hash), tar.entry(header));
    }
    if (hash.digest("hex") !== key) throw changed();
    tar.finalize();
  };
  const bytes = (): AsyncIterable<Uint8Array> => {
    const tar = pack();
    fill(tar).catch((error) => tar.destroy(error));
    return tar as AsyncIterable<Uint8Array>;
  };
  return { key, bytes };
}

/** Gives the file itself if it is a tar archive, which ADD unpacks. Docker too goes by its content. */
export async function asTarArchive(item: Item): Promise<Archive | undefined> {
  if (!("file" in item && item.stats.isFile())) return undefined;
  let head = Buffer.alloc(0);
  await using file = await open(item.file);
  try {
    for await (const chunk of decompressed(file.createReadStream({ autoClose: false }), item.name)) {
      head = Buffer.concat([head, chunk]);
      if (head.length >= TAR_BLOCK) break;
    }
  } catch (error) {
    if ((error as { code?: string }).code === "IMAGE_UNSUPPORTED") throw error;
  }
  if (head.toString("latin1", 257, 262) !== "ustar") return undefined;
  const key = await keyOf([item]);
  async function* bytes(): AsyncGenerator<Buffer> {
    const hash = createHash("sha256");
    await describe(item, hash);
    yield* contentOf(item, hash);
    if (hash.digest("hex") !== key) throw changed();
  }
  return { key: `unpacked-${key}`, isCompressed: true, bytes };
}
