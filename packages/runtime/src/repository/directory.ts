import { statfsSync } from "node:fs";
import { copyFile, link, mkdir, readdir, readFile, rename, rm, rmdir, stat, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { codeOf, ifExists, messageOf, syncPath } from "@varve/native/portable";
import type { LayerLocation } from "@varve/oci-lazy";
import { RuntimeError, storageFull } from "../errors.ts";
import { namesIn } from "../host/files.ts";
import { newId } from "../ids.ts";
import type { ObjectStore, StoredObject } from "./objects.ts";

const INCOMING = "incoming";
/** The magic numbers of NFS, SMB2, CIFS, Ceph, Lustre, GPFS, BeeGFS, GFS2 and OCFS2. */
const NETWORK_FILE_SYSTEMS = [
  0x6969, 0xfe534d42, 0xff534d42, 0xc36400, 0xbd00bd0, 0x47504653, 0x19830326, 0x1161970, 0x7461636f,
];

/** Objects as files, which are written under `incoming/` and then renamed or linked into place. */
export class DirectoryStore implements ObjectStore {
  readonly description: string;
  readonly offNode: boolean;
  readonly #root: string;
  readonly #writer: string;

  private constructor(root: string, writer: string) {
    this.#root = root;
    this.#writer = writer;
    this.description = root;
    this.offNode = NETWORK_FILE_SYSTEMS.includes(statfsSync(root).type >>> 0);
  }

  /** One process at a time has the name `writer`, so what it had begun is removed now. Others' waits for `removeAbandoned`. */
  static async open(root: string, writer: string): Promise<DirectoryStore> {
    const incoming = join(root, INCOMING);
    await mkdir(incoming, { recursive: true, mode: 0o700 }).catch((error) => fail(root, error));
    const begun = (await namesIn(incoming)).filter((name) => name.startsWith(`${writer}.`));
    await Promise.allSettled(begun.map((name) => rm(join(incoming, name))));
    return new DirectoryStore(root, writer);
  }

  get(key: string): Promise<Buffer | undefined> {
    return this.#guard(ifExists(readFile(join(this.#root, key))));
  }

  async has(key: string): Promise<boolean> {
    return (await this.#guard(ifExists(stat(join(this.#root, key))))) !== undefined;
  }

  async put(key: string, bytes: Uint8Array): Promise<void> {
    await this.#guard(this.#write(key, (path) => writeFile(path, bytes, { mode: 0o600 }), rename, true));
  }

  putIfAbsent(key: string, bytes: Uint8Array, { durable = true } = {}): Promise<boolean> {
    return this.#guard(this.#write(key, (path) => writeFile(path, bytes, { mode: 0o600 }), link, durable));
  }

  async putFile(key: string, source: string): Promise<void> {
    const fill = (path: string): Promise<void> => link(source, path).catch(() => copyFile(source, path));
    await this.#guard(this.#write(key, fill, rename, true));
  }

  async delete(key: string): Promise<void> {
    const path = join(this.#root, key);
    await this.#guard(rm(path, { force: true }).then(() => ifExists(syncPath(dirname(path)))));
    // Each name and each paused sandbox has a folder, which should not outlast it.
    if (key.split("/").length > 2) await rmdir(dirname(path)).catch(() => {});
  }

  list(folder: string): Promise<StoredObject[]> {
    return this.#guard(this.#walk(folder, []));
  }

  async removeAbandoned(time: number): Promise<void> {
    for (const name of await namesIn(join(this.#root, INCOMING))) {
      const path = join(this.#root, INCOMING, name);
      // A link keeps its file's modification time, but renews this one.
      if (((await ifExists(stat(path)))?.ctimeMs ?? time) < time) await rm(path, { force: true });
    }
  }

  locate(key: string): LayerLocation {
    return { type: "file", path: join(this.#root, key) };
  }

  [Symbol.dispose](): void {}

  async #walk(folder: string, found: StoredObject[], seen = new Set<string>()): Promise<StoredObject[]> {
    let hasChanged = false;
    for (const entry of (await ifExists(readdir(join(this.#root, folder), { withFileTypes: true }))) ?? []) {
      const key = folder + entry.name;
      if (seen.has(key)) continue;
      seen.add(key);
      if (entry.isDirectory()) await this.#walk(`${key}/`, found);
      const status = entry.isFile() ? await ifExists(stat(join(this.#root, key))) : undefined;
      if (status) found.push({ key, size: status.size, modifiedAt: status.mtimeMs });
      else hasChanged ||= entry.isFile();
    }
    // An object that has just gone may have a successor, and the listing must show one of the two.
    return hasChanged ? this.#walk(folder, found, seen) : found;
  }

  async #write(
    key: string,
    fill: (path: string) => Promise<void>,
    place: (from: string, to: string) => Promise<void>,
    durable: boolean,
  ): Promise<boolean> {
    const path = join(this.#root, key);
    const incoming = join(this.#root, INCOMING, `${this.#writer}.${newId()}`);
    await using cleanup = new AsyncDisposableStack();
    cleanup.defer(() => rm(incoming, { force: true }));
    await fill(incoming);
    if (durable) await syncPath(incoming);
    // A deletion may remove the empty folder just after it is made.
    for (let attempt = 1; ; attempt++) {
      try {
        await place(incoming, path);
        break;
      } catch (error) {
        if (codeOf(error) === "EEXIST") return false;
        if (codeOf(error) !== "ENOENT" || attempt === 10) throw error;
        await mkdir(dirname(path), { recursive: true, mode: 0o700 });
      }
    }
    for (let folder = dirname(path); durable && folder.length >= this.#root.length; folder = dirname(folder)) {
      await ifExists(syncPath(folder));
    }
    return true;
  }

  #guard<T>(operation: Promise<T>): Promise<T> {
    return operation.catch((error) => fail(this.#root, error));
  }
}

function fail(root: string, cause: unknown): never {
  throw (
    storageFull(cause, root) ??
    new RuntimeError("REPOSITORY_FAILED", `The repository ${root} cannot be used: ${messageOf(cause)}`, { cause })
  );
}
