import { randomUUID } from "node:crypto";
import { posix } from "node:path";
import { Batch, buffer, type Call, type Results, structure, terminated } from "../guest/batch.ts";
import type { Channel } from "../guest/channel.ts";
import {
  makeDirectoriesBelow,
  makeDirectoryIn,
  O_PATH,
  openBelow,
  type Permissions,
  setPermissions,
} from "../guest/confined.ts";
import {
  closeDescriptor,
  ENTRIES_MAX,
  joinName,
  readDirectory,
  removeTree,
  tooManyEntries,
} from "../guest/directories.ts";
import { GuestError, systemError } from "../guest/errors.ts";
import { FileReader } from "../guest/file-reader.ts";
import { blocksOf } from "../guest/file-writer.ts";
import { AT, ERRNO, type FileKind, O, PATH_MAX, parseStat, STAT_BYTES, SYS } from "../guest/linux.ts";
import { type GuestDrive, openDrive } from "../guest/mounts.ts";
import { Pipeline } from "../guest/transfer.ts";

const STAT_TIMES = { accessed: 72, modified: 88, changed: 104 };
const DIRECTORY = { uid: 1000, gid: 1000, mode: 0o755 };
const FILE = { ...DIRECTORY, mode: 0o644 };
const UNCHANGED = -1;
/** Of a listing's paths and link targets, each of which a guest can make 4 KiB long. */
const LISTING_TEXT_MAX = 64 << 20;

export interface VolumeEntry extends Permissions {
  readonly name: string;
  readonly path: string;
  readonly kind: FileKind;
  readonly size: number;
  readonly accessedAt: Date;
  readonly modifiedAt: Date;
  readonly changedAt: Date;
  readonly target?: string;
}

export interface CreateOptions extends Partial<Permissions> {
  /** Makes missing parents, and accepts a directory or replaces a file that is there. */
  readonly force?: boolean;
}

const withDefaults = (given: Partial<Permissions>, defaults: Permissions): Permissions => ({
  uid: given.uid ?? defaults.uid,
  gid: given.gid ?? defaults.gid,
  mode: given.mode ?? defaults.mode,
});

/** The path by which the agent reaches one of its descriptors. */
const pathOf = (fd: number): string => `/proc/self/fd/${fd}`;

/** Plans a look at `name` in a directory, or with no name at the descriptor itself. It follows no link. */
function planEntry(
  batch: Batch,
  fd: Call | number,
  name: Buffer,
  path: string,
): (results: Results) => VolumeEntry | undefined {
  const flags = AT.SYMLINK_NOFOLLOW | AT.EMPTY_PATH;
  const options = { tolerate: ERRNO.ENOENT, subject: path };
  const stat = batch.call(SYS.newfstatat, [fd, terminated(name), structure(STAT_BYTES), flags], options);
  const link = batch.call(SYS.readlinkat, [fd, terminated(name), ...buffer(PATH_MAX)], { tolerate: "any" });
  return (results) => {
    if (!results.succeeded(stat)) return undefined;
    const bytes = results.output(stat);
    // Each time has the layout of the one that `parseStat` reads.
    const timeAt = (at: number): Date =>
      parseStat(Buffer.concat([bytes.subarray(0, STAT_TIMES.modified), bytes.subarray(at)], STAT_BYTES)).modifiedAt;
    const { mode, ...status } = parseStat(bytes);
    const times = { accessedAt: timeAt(STAT_TIMES.accessed), changedAt: timeAt(STAT_TIMES.changed) };
    const target = results.succeeded(link) ? results.output(link).toString() : undefined;
    return { ...status, ...times, mode: mode & 0o7777, name: posix.basename(path) || "/", path, target };
  };
}

/**
 * A volume's files, through the agent of a guest that has it. Every path is resolved by the guest's kernel below a
 * private mount of the volume alone. Paths are absolute and plain, and a change is on the host's disk when it returns.
 */
export class VolumeFiles implements AsyncDisposable {
  readonly #channel: Channel;
  readonly #root: number;
  readonly #open = new AsyncDisposableStack();

  private constructor(channel: Channel, root: number) {
    this.#channel = channel;
    this.#root = this.#open.adopt(root, (fd) => closeDescriptor(channel, fd));
  }

  static async open(channel: Channel, drive: GuestDrive): Promise<VolumeFiles> {
    const batch = new Batch();
    const root = openDrive(batch, drive, { opens: "for-session" });
    return new VolumeFiles(channel, (await channel.run(batch)).value(root));
  }

  async stat(path: string): Promise<VolumeEntry> {
    const entry = await this.#find(path);
    if (!entry) throw systemError(ERRNO.ENOENT, path);
    return entry;
  }

  /** Parents first. It enters no link. */
  async list(path: string, depth: number): Promise<VolumeEntry[]> {
    const entries: VolumeEntry[] = [];
    let textBytes = 0;
    const queue: { directory: Buffer; level: number }[] = [{ directory: Buffer.from(path), level: 1 }];
    for (const { directory, level } of queue) {
      const flags = O_PATH | O.DIRECTORY | (level > 1 ? O.NOFOLLOW : 0);
      using opened = await this.#descriptor(directory, flags).catch((error) => {
        // The guest may be changing the tree meanwhile.
        if (level > 1 && ["ENOENT", "ENOTDIR"].includes(error.code)) return undefined;
        throw error;
      });
      if (!opened) continue;
      const children = await readDirectory(this.#channel, Buffer.from(pathOf(opened.fd)));
      if (entries.length + children.length > ENTRIES_MAX) throw tooManyEntries(path);
      await this.#channel.runEach(children, (batch, { name }) => {
        const child = joinName(directory, name);
        const read = planEntry(batch, opened.fd, name, child.toString());
        return (results) => {
          const entry = read(results);
          textBytes += child.length + (entry?.target?.length ?? 0);
          if (textBytes > LISTING_TEXT_MAX) throw tooManyEntries(path);
          if (entry) entries.push(entry);
          if (entry?.kind === "directory" && level < depth) queue.push({ directory: child, level: level + 1 });
        };
      });
    }
    return entries;
  }

  /** The reader lasts as long as this object. */
  async read(path: string): Promise<FileReader> {
    using file = await this.#descriptor(path, O_PATH);
    const batch = new Batch();
    const read = planEntry(batch, file.fd, Buffer.alloc(0), path);
    // Opening a device node would reach the guest's device.
    const kind = read(await this.#channel.run(batch))?.kind;
    if (kind !== "file") throw new GuestError("BAD_ARGUMENT", `${path} is not a regular file.`);
    return this.#open.use(await FileReader.open(this.#channel, pathOf(file.fd)));
  }

  /** The path changes only once all of the content is there. A link at the path is replaced, and not followed. */
  async write(path: string, content: AsyncIterable<Uint8Array>, options: CreateOptions): Promise<VolumeEntry> {
    const before = await this.#find(path);
    if (before?.kind === "directory") throw systemError(ERRNO.EISDIR, path);
    if (before && !options.force) throw new GuestError("EEXIST", `${path} exists. Write it with force to replace it.`);
    const subject = { subject: path };
    const opening = new Batch();
    const folder = this.#planParent(opening, path, options, "for-session");
    const unnamed = opening.call(SYS.openat, [folder, ".", O.TMPFILE | O.WRONLY | O.CLOEXEC, 0o600], {
      ...subject,
      opens: "for-session",
    });
    const opened = await this.#channel.run(opening);
    using parent = this.#closing(opened.value(folder));
    using file = this.#closing(opened.value(unnamed));
    await this.#fill(file.fd, content, path);

    const batch = new Batch();
    const name = posix.basename(path);
    const first = options.force ? `.upload-${randomUUID()}` : name;
    setPermissions(batch, file.fd, withDefaults(options, before?.kind === "file" ? before : FILE), path);
    batch.call(SYS.fsync, [file.fd], subject);
    batch.call(SYS.linkat, [file.fd, "", parent.fd, first, AT.EMPTY_PATH], subject);
    const renamed =
      first === name
        ? undefined
        : batch.call(SYS.renameat, [parent.fd, first, parent.fd, name], { ...subject, tolerate: "any" });
    if (renamed) batch.call(SYS.unlinkat, [parent.fd, first, 0], { tolerate: "any" });
    batch.call(SYS.fsync, [parent.fd], subject);
    const read = planEntry(batch, file.fd, Buffer.alloc(0), path);
    const results = await this.#channel.run(batch);
    if (renamed) results.value(renamed);
    return read(results) ?? this.stat(path);
  }

  async makeDirectory(path: string, options: CreateOptions): Promise<VolumeEntry> {
    const before = await this.#find(path);
    if (before?.kind === "directory" && options.force) return before;
    if (before) throw systemError(ERRNO.EEXIST, path);
    const batch = new Batch();
    const parent = this.#planParent(batch, path, options, "for-batch");
    const tolerate = options.force ? ERRNO.EEXIST : undefined;
    makeDirectoryIn(batch, parent, posix.basename(path), withDefaults(options, DIRECTORY), { subject: path, tolerate });
    batch.call(SYS.fsync, [parent], { subject: path });
    await this.#channel.run(batch);
    return this.stat(path);
  }

  /** It follows a link, as `chmod` does. */
  async setPermissions(path: string, { uid, gid, mode }: Partial<Permissions>): Promise<VolumeEntry> {
    const batch = new Batch();
    const subject = { subject: path };
    const fd = openBelow(batch, this.#root, path, O_PATH, subject);
    if (uid !== undefined || gid !== undefined) {
      batch.call(SYS.fchownat, [fd, "", uid ?? UNCHANGED, gid ?? UNCHANGED, AT.EMPTY_PATH], subject);
    }
    if (mode !== undefined) batch.call(SYS.fchmodat2, [fd, "", mode, AT.EMPTY_PATH], subject);
    batch.call(SYS.syncfs, [openBelow(batch, this.#root, "/", O.DIRECTORY, subject)], subject);
    await this.#channel.run(batch);
    return this.stat(path);
  }

  /** A directory goes with all that is in it. */
  async remove(path: string): Promise<void> {
    if (path === "/") throw new GuestError("BAD_ARGUMENT", "A volume's root cannot be removed. Delete the volume.");
    await this.stat(path);
    using parent = await this.#descriptor(posix.dirname(path), O.DIRECTORY);
    await removeTree(this.#channel, `${pathOf(parent.fd)}/${posix.basename(path)}`);
    const batch = new Batch();
    batch.call(SYS.fsync, [parent.fd], { subject: path });
    await this.#channel.run(batch);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#open.disposeAsync();
  }

  async #find(path: string): Promise<VolumeEntry | undefined> {
    const batch = new Batch();
    const fd = openBelow(batch, this.#root, path, O_PATH | O.NOFOLLOW, { subject: path, tolerate: ERRNO.ENOENT });
    const read = planEntry(batch, fd, Buffer.alloc(0), path);
    return read(await this.#channel.run(batch));
  }

  #planParent(
    batch: Batch,
    path: string,
    { force, uid, gid }: CreateOptions,
    opens: "for-batch" | "for-session",
  ): Call {
    const parent = posix.dirname(path);
    if (force) makeDirectoriesBelow(batch, this.#root, parent, withDefaults({ uid, gid }, DIRECTORY));
    return openBelow(batch, this.#root, parent, O.DIRECTORY, { subject: parent, opens });
  }

  async #fill(fd: number, content: AsyncIterable<Uint8Array>, path: string): Promise<void> {
    const writes = new Pipeline<void>();
    const write = async (block: Buffer, position: number): Promise<void> => {
      const batch = new Batch();
      const call = batch.call(SYS.pwrite, [fd, block, block.length, position], { subject: path });
      if ((await this.#channel.run(batch)).value(call) !== block.length) throw systemError(ERRNO.ENOSPC, path);
    };
    try {
      let size = 0;
      for await (const block of blocksOf(content)) {
        writes.add(write(block, size));
        size += block.length;
        if (writes.isFull) await writes.shift();
      }
      for (let last = writes.shift(); last; last = writes.shift()) await last;
    } finally {
      await writes.settle();
    }
  }

  async #descriptor(path: string | Buffer, flags: number): Promise<Disposable & { readonly fd: number }> {
    const batch = new Batch();
    const text = typeof path === "string" ? path : terminated(path);
    const fd = openBelow(batch, this.#root, text, flags, { subject: `${path}`, opens: "for-session" });
    return this.#closing((await this.#channel.run(batch)).value(fd));
  }

  #closing(fd: number): Disposable & { readonly fd: number } {
    return { fd, [Symbol.dispose]: () => closeDescriptor(this.#channel, fd) };
  }
}
