// Making, reading and removing directories.
import { posix } from "node:path";
import { type Argument, Batch, buffer, type Call, terminated } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { GuestError, systemError } from "./errors.ts";
import { AT, ERRNO, type FileKind, kindOf, O, O_SAFE, SYS } from "./linux.ts";

const DIRENT = { lengthOffset: 16, typeOffset: 18, nameOffset: 19, unknownType: 0 };
const DIRENTS_BYTES = 256 << 10;
const NEW_DEPTH_MAX = 256;
const REMOVE_DEPTH_MAX = 4096;
export const ENTRIES_MAX = 200_000;

export interface Owner {
  readonly uid: number;
  readonly gid: number;
}

export const ROOT_OWNER: Owner = { uid: 0, gid: 0 };

export interface Child {
  readonly name: Buffer;
  /** Some file systems do not say. */
  readonly kind?: FileKind;
}

/** Adds the calls that make whatever is missing of `path`, and returns the one for the last part. */
export function makeDirectories(batch: Batch, path: string, owner: Owner): Call {
  const parts = path.split("/").filter(Boolean);
  if (parts.length > NEW_DEPTH_MAX) throw systemError(ERRNO.ENAMETOOLONG, path);
  const make = (directory: string): Call => {
    const made = batch.call(SYS.mkdir, [directory, 0o755], { tolerate: ERRNO.EEXIST, subject: directory });
    // Its flags are mkdir's result, so it is skipped for a directory that was there.
    if (owner.uid || owner.gid) {
      batch.call(SYS.fchownat, [AT.FDCWD, directory, owner.uid, owner.gid, made], { tolerate: "any" });
    }
    return made;
  };
  for (let count = 1; count < parts.length; count++) make(`/${parts.slice(0, count).join("/")}`);
  return make(path);
}

function parseDirents(bytes: Buffer): Child[] {
  const children: Child[] = [];
  for (let offset = 0; offset + DIRENT.nameOffset < bytes.length; ) {
    const record = bytes.subarray(offset, offset + bytes.readUInt16LE(offset + DIRENT.lengthOffset));
    const name = record.subarray(DIRENT.nameOffset, record.indexOf(0, DIRENT.nameOffset));
    if (name.length === 0 || name.length > 255 || name.includes("/")) throw systemError(ERRNO.EIO, "A directory entry");
    const type = record[DIRENT.typeOffset];
    const isDots = name.length <= 2 && name.every((byte) => byte === 0x2e);
    if (!isDots)
      children.push({ name: Buffer.from(name), kind: type === DIRENT.unknownType ? undefined : kindOf(type) });
    offset += record.length;
  }
  return children;
}

/** Frees a descriptor that was opened for the session. No call on it may be under way. */
export function closeDescriptor(channel: Channel, fd: number): void {
  const batch = new Batch();
  batch.call(SYS.close, [fd], { tolerate: "any" });
  // If the session is over, the agent has closed it.
  channel.attempt(batch).catch(() => {});
}

/** Yields the directory's descriptor with each run of its children. */
async function* scan(
  channel: Channel,
  open: readonly Argument[],
  subject: string,
): AsyncGenerator<{ fd: number; children: Child[] }> {
  let batch = new Batch();
  const opened = batch.call(SYS.openat, open, { opens: "for-session", subject });
  let fd: number | undefined;
  try {
    for (let isAtEnd = false; !isAtEnd; batch = new Batch()) {
      // The second read spares a small directory a round trip to learn that there is no more.
      const reads = [0, 1].map(() => batch.call(SYS.getdents, [fd ?? opened, ...buffer(DIRENTS_BYTES)], { subject }));
      const results = await channel.run(batch);
      fd ??= results.value(opened);
      isAtEnd = results.value(reads[1]) === 0;
      const children = reads.flatMap((read) => parseDirents(results.output(read)));
      if (!isAtEnd && children.length === 0) throw systemError(ERRNO.EIO, subject);
      yield { fd, children };
    }
  } finally {
    if (fd !== undefined) closeDescriptor(channel, fd);
  }
}

export function tooManyEntries(path: string): GuestError {
  return new GuestError("LIMIT_EXCEEDED", `${path} holds too much to list. Ask for less depth, or use a command.`);
}

/** In the order of their names' bytes. */
export async function readDirectory(channel: Channel, path: Buffer): Promise<Child[]> {
  const all: Child[] = [];
  for await (const { children } of scan(channel, [AT.FDCWD, terminated(path), O_SAFE | O.DIRECTORY], `${path}`)) {
    for (const child of children) all.push(child);
    if (all.length > ENTRIES_MAX) throw tooManyEntries(`${path}`);
  }
  return all.sort((left, right) => left.name.compare(right.name));
}

export function joinName(directory: Buffer, name: Buffer): Buffer {
  return Buffer.concat(directory.at(-1) === 0x2f ? [directory, name] : [directory, Buffer.from("/"), name]);
}

/** Works from descriptors, so that it follows no link that replaces a directory meanwhile. */
export async function removeTree(channel: Channel, path: string, signal?: AbortSignal): Promise<void> {
  const removeAll = async (parent: number, names: Buffer[], shown: string, depth: number): Promise<void> => {
    if (depth > REMOVE_DEPTH_MAX) throw systemError(ERRNO.ENAMETOOLONG, path);
    const directories: Buffer[] = [];
    await channel.runEach(names, (batch, name) => {
      signal?.throwIfAborted();
      const unlink = batch.call(SYS.unlinkat, [parent, terminated(name), 0], { tolerate: "any" });
      return (results) => {
        const errno = results.errno(unlink);
        if (errno === ERRNO.EISDIR) directories.push(name);
        else if (errno && errno !== ERRNO.ENOENT) throw systemError(errno, posix.join(shown, `${name}`));
      };
    });
    for (const name of directories) {
      const subject = depth > NEW_DEPTH_MAX ? shown : posix.join(shown, `${name}`);
      const open = [parent, terminated(name), O_SAFE | O.DIRECTORY | O.NOFOLLOW];
      for await (const { fd, children } of scan(channel, open, subject)) {
        const names = children.map((child) => child.name);
        await removeAll(fd, names, subject, depth + 1);
      }
    }
    await channel.runEach(directories, (batch, name) => {
      const options = { tolerate: ERRNO.ENOENT, subject: posix.join(shown, `${name}`) };
      batch.call(SYS.unlinkat, [parent, terminated(name), AT.REMOVEDIR], options);
      return undefined;
    });
  };
  await removeAll(AT.FDCWD, [Buffer.from(path)], "/", 0);
}
