import { ImageError } from "../errors.ts";
import { FileType, ROOT_INODE, TYPE_MODES } from "../ext4/geometry.ts";
import type { WritableVolume } from "../ext4/writable-volume.ts";

/** Counts the entries of a layer and of the directories that it visits, which are all held in memory. */
const ENTRIES_MAX = 8_000_000;
/** As in Linux. */
const SYMLINK_DEPTH_MAX = 40;
const NAME_SIZE_MAX = 255;
const LINKS_MAX = 65_000;
const NOT_STORED = -1;

export interface Entry {
  readonly inode: number;
  readonly type: number;
  /** This layer added it, or something under it. Whiteouts hide only what lower layers made. */
  fresh: boolean;
  /** Its place among its directory's entries on disk. */
  readonly place: number;
  contents?: Directory;
}

export interface Directory {
  readonly entry: Entry;
  readonly parent: Directory | undefined;
  readonly entries: Map<string, Entry>;
  readonly removedPlaces: number[];
  /** It has no block yet. */
  readonly isNew: boolean;
  /** Nothing under it comes from a lower layer. */
  onlyFresh: boolean;
}

/**
 * The names of a file system while one layer is applied. No path leads out of it, because it has nothing but inodes.
 *
 * Directories are changed in memory and written once, by `flush`. That keeps large ones from costing quadratic time,
 * and puts a layer's directory blocks side by side, where a lazy reader fetches them together.
 */
export class Tree {
  readonly root: Directory;
  readonly #volume: WritableVolume;
  readonly #changed = new Set<Directory>();
  #entryCount = 0;

  constructor(volume: WritableVolume) {
    this.#volume = volume;
    this.root = this.#enter({ inode: ROOT_INODE, type: FileType.directory, fresh: true, place: 0 }, undefined);
  }

  /** The directory at a path, through any symbolic links, if there is one. */
  findDirectory(path: readonly string[]): Directory | undefined {
    const { directory, missing } = this.#walk(path);
    return missing.length === 0 ? directory : undefined;
  }

  /** The same, but it makes directories where there is nothing, or something else. */
  makeDirectory(path: readonly string[]): Directory {
    let { directory, missing } = this.#walk(path);
    for (const name of missing) directory = this.addDirectory(directory, name, 0o755);
    return directory;
  }

  addDirectory(parent: Directory, name: string, permissions: number): Directory {
    this.remove(parent, name);
    const metadata = { mode: TYPE_MODES.directory | permissions, uid: 0, gid: 0, seconds: 0, nanoseconds: 0 };
    const entry = this.add(parent, name, this.#volume.create(metadata), FileType.directory);
    entry.contents = { entry, parent, entries: new Map(), removedPlaces: [], isNew: true, onlyFresh: true };
    this.#changed.add(entry.contents);
    return entry.contents;
  }

  /** Gives a name that is free to an inode whose count of links includes it. */
  add(parent: Directory, name: string, inode: number, type: number): Entry {
    if (name.length > NAME_SIZE_MAX) throw limit(`a name is longer than the limit of ${NAME_SIZE_MAX} bytes`);
    this.#count(1);
    const entry = { inode, type, fresh: true, place: NOT_STORED };
    parent.entries.set(name, entry);
    this.#changed.add(parent);
    this.keep(parent, entry);
    return entry;
  }

  link(parent: Directory, name: string, target: Entry): void {
    if (parent.entries.get(name)?.inode === target.inode) {
      this.keep(parent, parent.entries.get(name) as Entry);
      return;
    }
    const { links } = this.#volume.status(target.inode);
    if (links >= LINKS_MAX) throw limit(`a file has more than the limit of ${LINKS_MAX} hard links`);
    // First, because the target may lie under what the link replaces.
    this.#volume.setLinks(target.inode, links + 1);
    this.remove(parent, name);
    this.add(parent, name, target.inode, target.type);
  }

  /** Counts an entry, and the directories above it, as this layer's. */
  keep(parent: Directory, entry: Entry): void {
    entry.fresh = true;
    for (let above: Directory | undefined = parent; above && !above.entry.fresh; above = above.parent) {
      above.entry.fresh = true;
    }
  }

  /** Removes a name, if it is there, with all that is under it. */
  remove(parent: Directory, name: string): void {
    const removed = parent.entries.get(name);
    if (!removed) return;
    parent.entries.delete(name);
    if (removed.place !== NOT_STORED) parent.removedPlaces.push(removed.place);
    this.#changed.add(parent);
    const doomed: Pick<Entry, "inode" | "type" | "contents">[] = [removed];
    for (let entry = doomed.pop(); entry; entry = doomed.pop()) {
      const { inode, type, contents } = entry;
      if (contents) this.#changed.delete(contents);
      if (type === FileType.directory) {
        for (const child of contents?.entries.values() ?? this.#volume.entries(inode)) doomed.push(child);
      }
      const links = type === FileType.directory ? 1 : this.#volume.status(inode).links;
      if (links > 1) this.#volume.setLinks(inode, links - 1);
      else this.#volume.destroy(inode);
    }
  }

  /** Removes what lower layers put at a name, and keeps what this layer did. */
  whiteOut(parent: Directory, name: string): void {
    const entry = parent.entries.get(name);
    if (!entry?.fresh) this.remove(parent, name);
    else if (entry.type === FileType.directory) this.makeOpaque(this.#enter(entry, parent));
  }

  /** The same for every name in a directory. */
  makeOpaque(top: Directory): void {
    const pending = [top];
    for (let directory = pending.pop(); directory; directory = pending.pop()) {
      if (directory.onlyFresh) continue;
      directory.onlyFresh = true;
      for (const [name, entry] of directory.entries) {
        if (!entry.fresh) this.remove(directory, name);
        else if (entry.type === FileType.directory) pending.push(this.#enter(entry, directory));
      }
    }
  }

  /** Writes the changed directories. The tree is of no use afterwards. */
  flush(): void {
    for (const { entry, parent, entries, removedPlaces, isNew } of this.#changed) {
      if (isNew && parent) this.#volume.startDirectory(entry.inode, parent.entry.inode);
      if (removedPlaces.length > 0) this.#volume.removeEntries(entry.inode, removedPlaces);
      let links = 2;
      for (const [name, { inode, type, place }] of entries) {
        if (place === NOT_STORED) this.#volume.addEntry(entry.inode, name, inode, type);
        if (type === FileType.directory) links++;
      }
      // To ext4, one link on a directory means too many to count.
      this.#volume.setLinks(entry.inode, links > LINKS_MAX ? 1 : links);
    }
  }

  /** Goes as far along a path as there are directories, and gives the names that are left. */
  #walk(path: readonly string[]): { directory: Directory; missing: string[] } {
    const ahead = path.toReversed();
    const missing: string[] = [];
    let directory = this.root;
    let links = 0;
    for (let name = ahead.pop(); name !== undefined; name = ahead.pop()) {
      if (name === "" || name === ".") continue;
      const entry = missing.length === 0 ? directory.entries.get(name) : undefined;
      if (name === "..") {
        if (missing.pop() === undefined) directory = directory.parent ?? directory;
      } else if (entry?.type === FileType.directory) {
        directory = this.#enter(entry, directory);
      } else if (entry?.type === FileType.symlink) {
        if (++links > SYMLINK_DEPTH_MAX) throw limit(`its path goes through over ${SYMLINK_DEPTH_MAX} symbolic links`);
        const target = this.#volume.linkTarget(entry.inode);
        if (target.startsWith("/")) directory = this.root;
        ahead.push(...target.split("/").reverse());
      } else {
        missing.push(name);
      }
    }
    return { directory, missing };
  }

  #enter(entry: Entry, parent: Directory | undefined): Directory {
    if (entry.contents) return entry.contents;
    const stored = this.#volume.entries(entry.inode);
    this.#count(stored.length);
    const entries = new Map(stored.map(({ name, inode, type }, place) => [name, { inode, type, fresh: false, place }]));
    entry.contents = { entry, parent, entries, removedPlaces: [], isNew: false, onlyFresh: false };
    return entry.contents;
  }

  #count(entries: number): void {
    this.#entryCount += entries;
    if (this.#entryCount > ENTRIES_MAX) throw limit(`the layer touches more than the limit of ${ENTRIES_MAX} entries`);
  }
}

export function limit(what: string): ImageError {
  return new ImageError("IMAGE_LIMIT", what);
}
