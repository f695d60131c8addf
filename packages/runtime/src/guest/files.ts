import { posix } from "node:path";
import { Batch, structure } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { makeDirectories, type Owner, removeTree } from "./directories.ts";
import { type DescribeOptions, Describer, type FileEntry } from "./entries.ts";
import { GuestError } from "./errors.ts";
import { FileReader } from "./file-reader.ts";
import { type Content, type WriteOptions, writeFile } from "./file-writer.ts";
import { ERRNO, PATH_MAX, STAT_BYTES, STATFS_BYTES, SYS } from "./linux.ts";
import { Watch } from "./watch.ts";

/** NFS, SMB, CIFS, SMB2 and FUSE. */
const NETWORK_FILE_SYSTEMS = new Set([0x6969, 0x517b, 0xff534d42, 0xfe534d42, 0x65735546]);

function checked(path: string): string {
  if (Buffer.byteLength(path) >= PATH_MAX)
    throw new GuestError("ENAMETOOLONG", `A path may have ${PATH_MAX - 1} bytes.`);
  if (path.includes("\0")) throw new GuestError("BAD_ARGUMENT", "A path cannot hold NUL.");
  return posix.resolve("/", path);
}

/** The guest's files, as root sees them. Paths are absolute. */
export class Files {
  readonly #channel: Channel;

  constructor(channel: Channel) {
    this.#channel = channel;
  }

  async stat(path: string, options: DescribeOptions = {}): Promise<FileEntry> {
    return new Describer(this.#channel, options).one(checked(path));
  }

  /** Depth first and by name, to `depth` levels. Only a link at the root is followed. */
  async list(path: string, depth: number, options: DescribeOptions = {}): Promise<FileEntry[]> {
    return new Describer(this.#channel, options).tree(checked(path), depth);
  }

  async open(path: string): Promise<FileReader> {
    return FileReader.open(this.#channel, checked(path));
  }

  /** Makes missing directories. If `content` throws or the disk is full, what was at the path is left as it was. */
  async write(path: string, content: Content, options: WriteOptions): Promise<void> {
    await writeFile(this.#channel, checked(path), content, options);
  }

  /** Makes missing parents too. False means that something is there already. */
  async makeDirectory(path: string, owner: Owner): Promise<boolean> {
    const batch = new Batch();
    const made = makeDirectories(batch, checked(path), owner);
    return (await this.#channel.run(batch)).succeeded(made);
  }

  /** Replaces a file or link that is at the path. */
  async makeLink(path: string, text: string, owner: Owner): Promise<void> {
    const batch = new Batch();
    makeDirectories(batch, posix.dirname(checked(path)), owner);
    batch.call(SYS.unlink, [checked(path)], { subject: path, tolerate: ERRNO.ENOENT });
    batch.call(SYS.symlink, [text, checked(path)], { subject: path });
    batch.call(SYS.lchown, [checked(path), owner.uid, owner.gid], { tolerate: "any" });
    await this.#channel.run(batch);
  }

  async setMode(path: string, mode: number): Promise<void> {
    const batch = new Batch();
    batch.call(SYS.chmod, [checked(path), mode], { subject: path });
    await this.#channel.run(batch);
  }

  /** Makes the missing parents of `destination`, for `owner`. */
  async move(source: string, destination: string, owner: Owner): Promise<void> {
    const batch = new Batch();
    batch.call(SYS.lstat, [checked(source), structure(STAT_BYTES)], { subject: source });
    makeDirectories(batch, posix.dirname(checked(destination)), owner);
    batch.call(SYS.rename, [checked(source), checked(destination)], { subject: `Moving ${source} to ${destination}` });
    await this.#channel.run(batch);
  }

  /** Removes a whole tree. A missing path is no error. */
  async remove(path: string, signal?: AbortSignal): Promise<void> {
    if (checked(path) === "/") throw new GuestError("BAD_ARGUMENT", "The root directory cannot be removed.");
    await removeTree(this.#channel, checked(path), signal);
  }

  async watch(path: string, options: { readonly recursive?: boolean } = {}): Promise<Watch> {
    return Watch.start(this.#channel, checked(path), options.recursive ?? false);
  }

  /** A watch sees none of the changes that other machines make on such a file system. */
  async isOnNetworkMount(path: string): Promise<boolean> {
    const batch = new Batch();
    const call = batch.call(SYS.statfs, [checked(path), structure(STATFS_BYTES)], { subject: path });
    return NETWORK_FILE_SYSTEMS.has((await this.#channel.run(batch)).output(call).readUInt32LE(0));
  }
}
