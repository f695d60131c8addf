// Changes under a directory, from an inotify queue in the guest.
import { posix } from "node:path";
import { Batch } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { closeDescriptor, readDirectory } from "./directories.ts";
import { GuestError, isSystemError, protocolError, systemError } from "./errors.ts";
import { ERRNO, O, SYS } from "./linux.ts";
import { duplicate } from "./spawn.ts";
import { GuestStream } from "./stream.ts";

const IN = {
  MODIFY: 0x2,
  ATTRIB: 0x4,
  MOVED_FROM: 0x40,
  MOVED_TO: 0x80,
  CREATE: 0x100,
  DELETE: 0x200,
  DELETE_SELF: 0x400,
  MOVE_SELF: 0x800,
  Q_OVERFLOW: 0x4000,
  IGNORED: 0x8000,
  ONLYDIR: 0x1000000,
  DONT_FOLLOW: 0x2000000,
  EXCL_UNLINK: 0x4000000,
  ISDIR: 0x40000000,
};
const TYPES = [
  [IN.CREATE | IN.MOVED_TO, "create"],
  [IN.MODIFY, "write"],
  [IN.DELETE | IN.DELETE_SELF, "remove"],
  [IN.MOVED_FROM | IN.MOVE_SELF, "rename"],
  [IN.ATTRIB, "chmod"],
] as const;
const MASK = TYPES.reduce((mask, [bits]) => mask | bits, IN.ONLYDIR | IN.EXCL_UNLINK);
const EVENT_BYTES = 16;
const NAME_BYTES_MAX = 256;
const DIRECTORIES_MAX = 65536;
const DIRECTORY_NAME_BYTES_MAX = 32 << 20;

/** A move is a `rename` of the old name and then a `create` of the new. */
export interface FileChange {
  readonly type: (typeof TYPES)[number][1];
  /** Relative to the watched directory, which itself is `.`. */
  readonly name: string;
}

export class Watch implements AsyncIterable<FileChange>, Disposable {
  readonly #channel: Channel;
  readonly #root: string;
  readonly #recursive: boolean;
  readonly #stream: GuestStream;
  /** Relative names, by watch descriptor. */
  readonly #directories = new Map<number, string>();
  #nameBytes = 0;
  #fd = -1;
  #lastRequest: Promise<unknown> = Promise.resolve();
  #disposed = false;

  private constructor(channel: Channel, root: string, recursive: boolean) {
    this.#channel = channel;
    this.#root = root;
    this.#recursive = recursive;
    this.#stream = new GuestStream(channel, { subject: root });
  }

  /** Resolves once no change can be missed. */
  static async start(channel: Channel, root: string, recursive: boolean): Promise<Watch> {
    using cleanup = new DisposableStack();
    const watch = cleanup.use(new Watch(channel, root, recursive));
    const batch = new Batch();
    const options = { opens: "for-session", subject: "A new watcher" } as const;
    const fd = batch.call(SYS.inotify_init1, [O.CLOEXEC | O.NONBLOCK], options);
    const first = batch.call(SYS.inotify_add_watch, [fd, root, MASK], { subject: root });
    watch.#stream.attach(batch, duplicate(batch, fd));
    const results = await channel.run(batch);
    watch.#fd = results.value(fd);
    watch.#directories.set(results.value(first), ".");
    if (recursive) await Array.fromAsync(watch.#descend("."), () => {});
    cleanup.move();
    return watch;
  }

  /** Ends when it is disposed of, or when the directory is gone. */
  async *[Symbol.asyncIterator](): AsyncGenerator<FileChange> {
    try {
      let bytes: Buffer = Buffer.alloc(0);
      for await (const chunk of this.#stream) {
        bytes = Buffer.concat([bytes, chunk]);
        while (bytes.length >= EVENT_BYTES && !this.#disposed) {
          const end = EVENT_BYTES + bytes.readUInt32LE(12);
          if (end > EVENT_BYTES + NAME_BYTES_MAX) throw protocolError("a change to a name that no file can have");
          if (end > bytes.length) break;
          const [name] = bytes.toString("utf8", EVENT_BYTES, end).split("\0", 1);
          yield* this.#interpret(bytes.readInt32LE(0), bytes.readUInt32LE(4), name);
          bytes = bytes.subarray(end);
          if (this.#directories.size === 0) return;
        }
      }
    } catch (error) {
      if (!this.#disposed) throw error;
    } finally {
      this[Symbol.dispose]();
    }
  }

  [Symbol.dispose](): void {
    if (this.#disposed) return;
    this.#disposed = true;
    this.#stream.destroy();
    const close = (): void => closeDescriptor(this.#channel, this.#fd);
    if (this.#fd >= 0) this.#lastRequest.then(close, close);
  }

  async *#interpret(descriptor: number, mask: number, childName: string): AsyncGenerator<FileChange> {
    if (mask & IN.Q_OVERFLOW) {
      throw new GuestError(
        "LIMIT_EXCEEDED",
        `Changes in ${this.#root} came faster than they were read. Watch it anew.`,
      );
    }
    const directory = this.#directories.get(descriptor);
    if (mask & IN.IGNORED) this.#drop(descriptor);
    // A directory's parent reports the same change.
    if (directory === undefined || (childName === "" && directory !== ".")) return;
    const name = posix.join(directory, childName);
    const followsTree = this.#recursive && mask & IN.ISDIR;
    if (followsTree && mask & IN.MOVED_FROM) await this.#unwatch(name);
    const isWatched = followsTree && mask & (IN.CREATE | IN.MOVED_TO) && (await this.#add([name])).length > 0;
    for (const [bits, type] of TYPES) if (mask & bits) yield { type, name };
    if (!isWatched) return;
    // What was made in a new directory before it could be watched would otherwise never be reported.
    for await (const found of this.#descend(name)) if (mask & IN.CREATE) yield { type: "create", name: found };
  }

  /** Watches all below a watched directory, and yields each name there. */
  async *#descend(directory: string): AsyncGenerator<string> {
    const children = await readDirectory(this.#channel, Buffer.from(posix.join(this.#root, directory))).catch(
      (error) => {
        if (!isSystemError(error)) throw error;
        return [];
      },
    );
    const nameOf = ({ name }: { name: Buffer }): string => posix.join(directory, `${name}`);
    const added = await this.#add(children.filter(({ kind }) => !kind || kind === "directory").map(nameOf));
    for (const child of children) yield nameOf(child);
    for (const name of added) yield* this.#descend(name);
  }

  /** Returns those that are directories and were not watched yet. */
  async #add(names: readonly string[]): Promise<string[]> {
    const added: string[] = [];
    if (this.#disposed) return added;
    this.#lastRequest = this.#channel.runEach(names, (batch, name) => {
      const path = posix.join(this.#root, name);
      const call = batch.call(SYS.inotify_add_watch, [this.#fd, path, MASK | IN.DONT_FOLLOW], { tolerate: "any" });
      return (results) => {
        const isFull = this.#directories.size >= DIRECTORIES_MAX || this.#nameBytes > DIRECTORY_NAME_BYTES_MAX;
        if (isFull || results.errno(call) === ERRNO.ENOSPC) {
          throw new GuestError(
            "LIMIT_EXCEEDED",
            `${this.#root} has too many directories to watch. Watch a part of it.`,
          );
        }
        if (results.errno(call) === ERRNO.ENOMEM) throw systemError(ERRNO.ENOMEM, path);
        if (!results.succeeded(call) || this.#directories.has(results.value(call))) return;
        this.#directories.set(results.value(call), name);
        this.#nameBytes += name.length;
        added.push(name);
      };
    });
    await this.#lastRequest;
    return added;
  }

  async #unwatch(moved: string): Promise<void> {
    if (this.#disposed) return;
    const within = [...this.#directories].filter(([, name]) => name === moved || name.startsWith(`${moved}/`));
    this.#lastRequest = this.#channel.runEach(within, (batch, [descriptor]) => {
      batch.call(SYS.inotify_rm_watch, [this.#fd, descriptor], { tolerate: "any" });
      return () => this.#drop(descriptor);
    });
    await this.#lastRequest;
  }

  #drop(descriptor: number): void {
    this.#nameBytes -= this.#directories.get(descriptor)?.length ?? 0;
    this.#directories.delete(descriptor);
  }
}
