// Nothing at the path changes until all of the new content is in the guest and has room there. An existing file then
// keeps its inode, as with any other write: its mode, its links and its readers all stay.
import { randomUUID } from "node:crypto";
import { posix } from "node:path";
import { type Argument, Batch, buffer, type Call, type Results, structure } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { closeDescriptor, makeDirectories, type Owner } from "./directories.ts";
import { attributeNames } from "./entries.ts";
import { GuestError, systemError } from "./errors.ts";
import { AT, ERRNO, longs, O, O_SAFE, parseStat, STAT_BYTES, SYS } from "./linux.ts";
import { BLOCK_BYTES, BLOCKS_IN_FLIGHT, Pipeline } from "./transfer.ts";

const FILE_MODE = 0o644;
const FALLOC_FL_KEEP_SIZE = 1;
const COPY_BYTES_MAX = 1 << 30;
const ATTRIBUTE_LIST_BYTES = 8192;
/** Sets only the time of modification, which watchers see as a write. */
const TOUCH = longs(0, 2 ** 30 - 2, 0, 2 ** 30 - 1);

export interface WriteOptions {
  /** For the file and for the directories that are made for it. */
  readonly owner: Owner;
  /** Replaces all the extended attributes whose names start with the prefix. */
  readonly attributes?: { readonly prefix: string; readonly values: ReadonlyMap<string, string> };
}

/** Each chunk has been copied by the time that the next is asked for. */
export type Content = AsyncIterable<Uint8Array> | Iterable<Uint8Array>;

/**
 * Every block but the last is full, and the last is not. Their buffers take turns, so fewer than `BLOCKS_IN_FLIGHT` may
 * be in use when the next is asked for.
 */
export async function* blocksOf(content: Content): AsyncGenerator<Buffer> {
  const buffers: Buffer[] = [];
  let block: Buffer = Buffer.allocUnsafe(0);
  let filled = 0;
  for await (let chunk of content) {
    while (chunk.length > 0) {
      const part = chunk.subarray(0, BLOCK_BYTES - filled);
      chunk = chunk.subarray(part.length);
      // A small file needs no whole block.
      if (filled + part.length > block.length) {
        const larger = Buffer.allocUnsafe(filled === 0 && buffers.length === 0 ? part.length : BLOCK_BYTES);
        block.copy(larger, 0, 0, filled);
        block = larger;
      }
      block.set(part, filled);
      filled += part.length;
      if (filled < BLOCK_BYTES) continue;
      yield block;
      block = (buffers.push(block) === BLOCKS_IN_FLIGHT && buffers.shift()) || Buffer.allocUnsafe(0);
      filled = 0;
    }
  }
  yield block.subarray(0, filled);
}

class FileWriter {
  readonly #channel: Channel;
  readonly #path: string;
  readonly #options: WriteOptions;
  readonly #about: { subject: string };

  constructor(channel: Channel, path: string, options: WriteOptions) {
    this.#channel = channel;
    this.#path = path;
    this.#options = options;
    this.#about = { subject: path };
  }

  async write(content: Content): Promise<void> {
    const writes = new Pipeline<void>();
    let staged: number | undefined;
    let size = 0;
    try {
      for await (const block of blocksOf(content)) {
        if (size === 0 && block.length < BLOCK_BYTES) {
          return await this.#overwrite(block.length, (batch, fd) => [this.#planWrite(batch, fd, block, 0)]);
        }
        staged ??= await this.#openStage();
        writes.add(this.#stage(staged, block, size));
        size += block.length;
        if (writes.isFull) await writes.shift();
      }
      for (let write = writes.shift(); write; write = writes.shift()) await write;
      if (staged !== undefined) await this.#publish(staged, size);
    } finally {
      await writes.settle();
      if (staged !== undefined) closeDescriptor(this.#channel, staged);
    }
  }

  /** A file with no name, so that nothing is left behind however the upload ends. */
  async #openStage(): Promise<number> {
    const directory = posix.dirname(this.#path);
    const keep = { ...this.#about, opens: "for-session" } as const;
    const batch = new Batch();
    makeDirectories(batch, directory, this.#options.owner);
    const existing = batch.call(SYS.stat, [this.#path, structure(STAT_BYTES)], {
      ...this.#about,
      tolerate: ERRNO.ENOENT,
    });
    const flags = O.RDWR | O.CLOEXEC;
    const fd = batch.call(SYS.open, [directory, flags | O.TMPFILE, FILE_MODE], { ...keep, tolerate: ERRNO.EOPNOTSUPP });
    const results = await this.#channel.run(batch);
    if (results.succeeded(existing) && parseStat(results.output(existing)).kind === "directory") {
      if (results.succeeded(fd)) closeDescriptor(this.#channel, results.value(fd));
      throw systemError(ERRNO.EISDIR, this.#path);
    }
    if (results.succeeded(fd)) return results.value(fd);

    const fallback = new Batch();
    const path = posix.join(directory, `.upload-${randomUUID()}`);
    const named = fallback.call(SYS.open, [path, flags | O.CREAT | O.EXCL, 0o600], keep);
    fallback.call(SYS.unlink, [path], this.#about);
    return (await this.#channel.run(fallback)).value(named);
  }

  #planWrite(batch: Batch, fd: Argument, block: Buffer, offset: number): Call {
    return batch.call(SYS.pwrite, [fd, block, block.length, offset], this.#about);
  }

  async #stage(fd: number, block: Buffer, offset: number): Promise<void> {
    const batch = new Batch();
    const write = this.#planWrite(batch, fd, block, offset);
    this.#checkWhole(await this.#channel.run(batch), [write], block.length);
  }

  async #publish(staged: number, size: number): Promise<void> {
    const batch = new Batch();
    const link = batch.call(SYS.linkat, [staged, "", AT.FDCWD, this.#path, AT.EMPTY_PATH], { tolerate: "any" });
    // These go by name, or watchers would hear of a file that has none. Each depends on the link's result, zero.
    const { uid, gid } = this.#options.owner;
    batch.call(SYS.fchownat, [link, this.#path, uid, gid, AT.SYMLINK_NOFOLLOW], { tolerate: "any" });
    this.#planAttributes(batch, link);
    batch.call(SYS.utimensat, [link, this.#path, TOUCH, 0], { tolerate: "any" });
    if ((await this.#channel.run(batch)).succeeded(link)) return;
    await this.#overwrite(size, (copy, fd) =>
      Array.from({ length: Math.ceil(size / COPY_BYTES_MAX) }, () =>
        copy.call(SYS.sendfile, [fd, staged, 0, COPY_BYTES_MAX], this.#about),
      ),
    );
  }

  /** One batch, which the agent finishes even if this host dies. */
  async #overwrite(size: number, planWrites: (batch: Batch, fd: Call) => Call[]): Promise<void> {
    const batch = new Batch();
    makeDirectories(batch, posix.dirname(this.#path), this.#options.owner);
    const flags = O_SAFE | O.WRONLY | O.CREAT;
    const fd = batch.call(SYS.open, [this.#path, flags, FILE_MODE], { ...this.#about, opens: "for-batch" });
    const before = batch.call(SYS.fstat, [fd, structure(STAT_BYTES)], this.#about);
    // Some file systems have no owners to set.
    batch.call(SYS.fchown, [fd, this.#options.owner.uid, this.#options.owner.gid], { tolerate: "any" });
    const reserving = { ...this.#about, tolerate: ERRNO.EOPNOTSUPP };
    const reserve = batch.call(SYS.fallocate, [fd, FALLOC_FL_KEEP_SIZE, 0, Math.max(size, 1)], reserving);
    const writes = planWrites(batch, fd);
    batch.call(SYS.ftruncate, [fd, size], this.#about);
    const old = batch.call(SYS.flistxattr, [fd, ...buffer(ATTRIBUTE_LIST_BYTES)], { tolerate: "any" });
    const results = await this.#channel.attempt(batch);

    const status = results.succeeded(before) ? parseStat(results.output(before)) : undefined;
    if (results.errno(fd) === ERRNO.ENXIO || (status && status.kind !== "file")) {
      throw new GuestError("BAD_ARGUMENT", `${this.#path} is not a regular file. Write to it with a command.`);
    }
    if (status && results.errno(reserve) === ERRNO.ENOSPC) {
      // Gives back what was reserved before the disk ran out.
      await this.#amend((undo, file) => undo.call(SYS.ftruncate, [file, status.size], this.#about));
    }
    this.#checkWhole(results.check(), writes, size);

    const { attributes } = this.#options;
    const stale = attributes && results.succeeded(old) ? attributeNames(results.output(old), attributes.prefix) : [];
    if (stale.length === 0 && !attributes?.values.size) return;
    await this.#amend((amendment, file) => {
      for (const name of stale) amendment.call(SYS.fremovexattr, [file, name], { tolerate: "any" });
      this.#planAttributes(amendment);
    });
  }

  async #amend(plan: (batch: Batch, fd: Call) => void): Promise<void> {
    const batch = new Batch();
    plan(batch, batch.call(SYS.open, [this.#path, O_SAFE | O.WRONLY], { ...this.#about, opens: "for-batch" }));
    await this.#channel.run(batch);
  }

  #planAttributes(batch: Batch, flags: Argument = 0): void {
    const { prefix = "", values = [] } = this.#options.attributes ?? {};
    for (const [name, text] of values) {
      const value = Buffer.from(text);
      batch.call(SYS.setxattr, [this.#path, prefix + name, value, value.length, flags], {
        subject: `Metadata of ${this.#path}`,
      });
    }
  }

  #checkWhole(results: Results, writes: readonly Call[], size: number): void {
    if (writes.reduce((sum, write) => sum + results.value(write), 0) !== size)
      throw systemError(ERRNO.ENOSPC, this.#path);
  }
}

export function writeFile(channel: Channel, path: string, content: Content, options: WriteOptions): Promise<void> {
  return new FileWriter(channel, path, options).write(content);
}
