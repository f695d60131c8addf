// Makes files in a guest with system calls alone, many to a round trip, so that an image needs no tar and no shell.
import { posix } from "node:path";
import { codeOf } from "@varve/native/portable";
import { LRUCache } from "lru-cache";
import { type Argument, Batch, type Call } from "../../guest/batch.ts";
import { makeDirectories, type Owner, ROOT_OWNER } from "../../guest/directories.ts";
import type { Guest } from "../../guest/index.ts";
import { AT, ERRNO, longs, O, O_SAFE, SYS } from "../../guest/linux.ts";
import { SYSTEM_DRIVE } from "../../host/system-drive.ts";
import { cannotCopy, type Entry, shown } from "./entry.ts";

const MOUNTED = ["/proc", "/sys", "/dev", SYSTEM_DRIVE.path];
const SMALL_FILE_BYTES = 256 << 10;
/** Of the paths that are remembered for hard links to refer to. */
const REMEMBERED_CHARACTERS_MAX = 64 * 2 ** 20;

export interface Placement {
  /** Absolute. With a slash at its end it is a directory, even if it is not there yet. */
  readonly destination: string;
  /** By default each entry keeps its own. */
  readonly owner?: Owner;
  readonly mode?: number;
}

function timesOf({ modifiedAt }: Entry): Buffer {
  const time = [Math.floor(modifiedAt.getTime() / 1000), modifiedAt.getUTCMilliseconds() * 1e6];
  return longs(...time, ...time);
}

/** A link to one counts. */
export async function isDirectory(guest: Guest, path: string): Promise<boolean> {
  try {
    const { kind, link } = await guest.files.stat(path);
    return (link?.status?.kind ?? kind) === "directory";
  } catch (error) {
    if (codeOf(error) === "ENOENT") return false;
    throw error;
  }
}

class Writer {
  readonly #guest: Guest;
  readonly #placement: Placement;
  readonly #directories = new LRUCache<string, true>({ max: 4096 });
  readonly #placed = new LRUCache<string, string>({
    maxSize: REMEMBERED_CHARACTERS_MAX,
    sizeCalculation: (path, origin) => path.length + origin.length + 64,
  });
  #batch = new Batch();
  #writes: { call: Call; bytes: number; path: string }[] = [];

  constructor(guest: Guest, placement: Placement) {
    this.#guest = guest;
    this.#placement = placement;
  }

  async write(entry: Entry, path: string): Promise<void> {
    // A whole root file system has these, and in the guest other file systems are mounted there.
    if (MOUNTED.some((mount) => `${path}/`.startsWith(`${mount}/`))) return;
    if (path === "/lib" && entry.type === "symlink") await this.#removeBareLib();
    if (this.#batch.isHalfFull) await this.flush();
    const isDestination = entry.type === "directory" && entry.path === "";
    await this.#makeDirectories(isDestination ? path : posix.dirname(path));
    // The destination's own mode and owner stay as they are.
    if (isDestination) return;
    const { uid, gid } = this.#placement.owner ?? entry;
    const mode = this.#placement.mode ?? entry.mode;
    const call = (number: number, args: Argument[], tolerate?: number): Call =>
      this.#batch.call(number, args, { subject: path, tolerate });

    if (entry.type === "directory") {
      // A link that the image has here is kept and followed, as /bin often is one.
      call(SYS.mkdir, [path, 0o755], ERRNO.EEXIST);
      call(SYS.fchownat, [AT.FDCWD, `${path}/`, uid, gid, 0]);
      call(SYS.chmod, [path, mode]);
      this.#directories.set(path, true);
      return;
    }
    if (entry.type === "hardlink" && this.#placed.get(entry.target) === path) return;
    call(SYS.unlink, [path], ERRNO.ENOENT);
    if (entry.type === "file") await this.#writeFile(entry, path);
    else if (entry.type === "symlink") call(SYS.symlink, [entry.target, path]);
    else {
      const target = this.#placed.get(entry.target);
      if (!target) throw cannotCopy(`${shown(entry.origin)} is a hard link to a file that is not copied with it.`);
      call(SYS.linkat, [AT.FDCWD, target, AT.FDCWD, path, 0]);
      return;
    }
    this.#placed.set(entry.origin, path);
    if (uid !== 0 || gid !== 0) call(SYS.lchown, [path, uid, gid]);
    // After the owner, whose change clears setuid.
    if (entry.type === "file") call(SYS.chmod, [path, mode]);
    call(SYS.utimensat, [AT.FDCWD, path, timesOf(entry), AT.SYMLINK_NOFOLLOW]);
  }

  async flush(): Promise<void> {
    const [batch, writes] = [this.#batch, this.#writes];
    if (batch.length === 0) return;
    [this.#batch, this.#writes] = [new Batch(), []];
    const results = await this.#guest.channel.run(batch);
    const short = writes.find(({ call, bytes }) => results.value(call) !== bytes);
    if (short) throw cannotCopy(`The template's disk has no room for ${shown(short.path)}. Give it a larger one.`);
  }

  async #writeFile({ size, content }: Entry & { type: "file" }, path: string): Promise<void> {
    if (size > SMALL_FILE_BYTES) {
      await this.flush();
      return this.#guest.files.write(path, content, { owner: ROOT_OWNER });
    }
    const data = Buffer.concat(await Array.fromAsync(content));
    const bytes = data.length;
    const batch = this.#batch;
    const flags = O_SAFE | O.WRONLY | O.CREAT | O.EXCL;
    const fd = batch.call(SYS.open, [path, flags, 0o600], { subject: path, opens: "for-batch" });
    if (bytes === 0) return;
    this.#writes.push({
      call: batch.call(SYS.write, [fd, data, bytes], { subject: path }),
      bytes,
      path,
    });
  }

  /** A boot makes /lib/modules in an image that has no /lib. */
  async #removeBareLib(): Promise<void> {
    await this.flush();
    const { files } = this.#guest;
    const isBare =
      (await isDirectory(this.#guest, "/lib")) && (await files.list("/lib", 1)).every(({ name }) => name === "modules");
    if (isBare) await files.remove("/lib");
  }

  async #makeDirectories(path: string): Promise<void> {
    if (this.#directories.get(path)) return;
    // A deep path takes half a batch.
    await this.flush();
    makeDirectories(this.#batch, path, this.#placement.owner ?? ROOT_OWNER);
    this.#directories.set(path, true);
  }
}

/** A source that is a directory merges its contents into the destination. Any other goes into it, or becomes it. */
export async function writeEntries(
  guest: Guest,
  entries: AsyncIterable<Entry> | Iterable<Entry>,
  placement: Placement,
): Promise<void> {
  const destination = posix.resolve(placement.destination);
  let isInto = placement.destination.endsWith("/") || (await isDirectory(guest, destination));
  let tookName = false;
  const writer = new Writer(guest, placement);
  for await (const entry of entries) {
    if (tookName) throw cannotCopy(`There are several sources, so ${shown(destination)} must end with a slash.`);
    const isLoneFile = entry.path === "" && entry.type !== "directory";
    isInto ||= !isLoneFile;
    tookName = !isInto;
    const name = isLoneFile ? posix.basename(entry.origin) : entry.path;
    await writer.write(entry, isInto ? posix.join(destination, name) : destination);
  }
  await writer.flush();
}

/** Writes a file of root's, and makes its directory. */
export function writeText(guest: Guest, path: string, text: string, mode: number): Promise<void> {
  const content = [Buffer.from(text)];
  const file = { type: "file", origin: path, path: "", mode, modifiedAt: new Date(), ...ROOT_OWNER } as const;
  return writeEntries(guest, [{ ...file, size: content[0].length, content }], { destination: path });
}
