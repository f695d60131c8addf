import { codeOf, messageOf } from "@varve/native/portable";
import { ImageError } from "../errors.ts";
import { BLOCK_SIZE, FileType, TYPE_MODES } from "../ext4/geometry.ts";
import { PATH_SIZE_MAX } from "../ext4/volume.ts";
import type { Metadata, WritableVolume } from "../ext4/writable-volume.ts";
import { shownPath } from "../tar/header.ts";
import type { EntryType, TarEntry, TarReader } from "../tar/reader.ts";
import { type Directory, limit, Tree } from "./tree.ts";

const WHITEOUT = ".wh.";
const OPAQUE = ".wh..wh..opq";
const LOST_AND_FOUND = "lost+found";
const ID_MAX = 2 ** 32 - 1;
const MAJOR_MAX = 2 ** 12 - 1;
const MINOR_MAX = 2 ** 20 - 1;
const FILE_SIZE_MAX = (2 ** 32 - 1) * BLOCK_SIZE;

/** Applies a layer's entries to the file system of the layers below it. `check` sees each entry before its data. */
export function applyLayer(volume: WritableVolume, tar: TarReader, check: () => void): void {
  const tree = new Tree(volume);
  for (let entry = tar.next(); entry; entry = tar.next()) {
    check();
    try {
      applyEntry(volume, tree, tar, entry);
    } catch (error) {
      throw aboutEntry(error, entry);
    }
  }
  // e2fsck counts its absence as damage.
  if (!tree.root.entries.has(LOST_AND_FOUND)) tree.addDirectory(tree.root, LOST_AND_FOUND, 0o700);
  tree.flush();
}

function applyEntry(volume: WritableVolume, tree: Tree, tar: TarReader, entry: TarEntry): void {
  const path = splitPath(entry.path);
  const name = path.pop();
  if (name === undefined) {
    if (entry.type !== "directory") throw invalid("the root must be a directory");
    describeDirectory(volume, tree.root.entry.inode, entry);
  } else if (name.startsWith(WHITEOUT)) {
    const parent = tree.findDirectory(path);
    if (parent && name === OPAQUE) tree.makeOpaque(parent);
    else if (parent) tree.whiteOut(parent, name.slice(WHITEOUT.length));
  } else if (entry.type === "hardlink") {
    addHardLink(tree, tree.makeDirectory(path), name, entry);
  } else if (entry.type === "directory") {
    const parent = tree.makeDirectory(path);
    const present = parent.entries.get(name);
    const directory = present?.type === FileType.directory ? present : tree.addDirectory(parent, name, 0).entry;
    tree.keep(parent, directory);
    describeDirectory(volume, directory.inode, entry);
  } else {
    const parent = tree.makeDirectory(path);
    tree.remove(parent, name);
    const inode = volume.create(metadataOf(entry, entry.type));
    tree.add(parent, name, inode, FileType[entry.type]);
    fill(volume, inode, tar, entry);
    setAttributes(volume, inode, entry);
  }
}

/** As container runtimes do, it resolves `..` in the text alone, and never above the root. */
function splitPath(path: string): string[] {
  if (path.length > PATH_SIZE_MAX) throw limit(`a path is longer than the limit of ${PATH_SIZE_MAX} bytes`);
  if (path.includes("\0")) throw invalid("a path holds a NUL");
  const names: string[] = [];
  for (const name of path.split("/")) {
    if (name === "..") names.pop();
    else if (name !== "" && name !== ".") names.push(name);
  }
  return names;
}

function addHardLink(tree: Tree, parent: Directory, name: string, { linkPath }: TarEntry): void {
  const path = splitPath(linkPath);
  const targetName = path.pop() ?? "";
  const target = tree.findDirectory(path)?.entries.get(targetName);
  if (!target || target.type === FileType.directory) {
    throw invalid(`it is a hard link to ${shownPath(linkPath)}, which is no file of the image`);
  }
  tree.link(parent, name, target);
}

function describeDirectory(volume: WritableVolume, inode: number, entry: TarEntry): void {
  volume.setMetadata(inode, metadataOf(entry, "directory"));
  volume.clearAttributes(inode);
  setAttributes(volume, inode, entry);
}

function metadataOf(entry: TarEntry, type: Exclude<EntryType, "hardlink">): Metadata {
  const { uid, gid, seconds, nanoseconds } = entry;
  if (Math.min(uid, gid) < 0 || Math.max(uid, gid) > ID_MAX)
    throw invalid("its owner or group does not fit in 32 bits");
  return { mode: TYPE_MODES[type] | (type === "symlink" ? 0o777 : entry.mode), uid, gid, seconds, nanoseconds };
}

function fill(volume: WritableVolume, inode: number, tar: TarReader, entry: TarEntry): void {
  const { type, size, regions, linkPath, major, minor } = entry;
  if (type === "file") {
    if (size > FILE_SIZE_MAX) throw limit("a file is larger than ext4's limit of 16 TiB");
    volume.setContent(inode, { size, regions, read: (target, offset, length) => tar.read(target, offset, length) });
  } else if (type === "symlink") {
    if (linkPath === "" || linkPath.length > PATH_SIZE_MAX || linkPath.includes("\0")) {
      throw invalid(`a symbolic link's target must be 1 to ${PATH_SIZE_MAX} bytes, none of them NUL`);
    }
    volume.setLinkTarget(inode, linkPath);
  } else if (type !== "fifo") {
    if (Math.min(major, minor) < 0 || major > MAJOR_MAX || minor > MINOR_MAX)
      throw invalid("Linux has no such device number");
    volume.setDeviceNumber(inode, major, minor);
  }
}

function setAttributes(volume: WritableVolume, inode: number, { attributes, type }: TarEntry): void {
  for (const [name, value] of attributes) if (belongsInImage(name, type)) volume.setAttribute(inode, name, value);
}

/** Leaves out what Linux would not store, and what describes the machine that built the image. */
function belongsInImage(name: string, type: EntryType): boolean {
  if (name === "system.posix_acl_access") return type !== "symlink";
  if (name === "system.posix_acl_default") return type === "directory";
  if (name === "security.selinux" || name.startsWith("trusted.overlay.")) return false;
  if (/^user\../s.test(name)) return type === "file" || type === "directory";
  return /^(security|trusted)\../s.test(name);
}

function aboutEntry(error: unknown, { path }: TarEntry): unknown {
  const at = `at ${shownPath(path)}`;
  if (error instanceof ImageError) return new ImageError(error.code, `${at}, ${error.message}`);
  if (codeOf(error) === "EXT4_ATTRIBUTES_TOO_LARGE")
    return limit(`${at}, extended attributes pass ext4's limit of 4 KiB`);
  return codeOf(error)?.startsWith("EXT4_") ? invalid(`${at}, ext4 refuses the entry: ${messageOf(error)}`) : error;
}

function invalid(what: string): ImageError {
  return new ImageError("IMAGE_INVALID", what);
}
