import { leadingRun } from "@varve/native";
import { ImageError } from "../errors.ts";
import { ext4, type Handle } from "./binding.ts";
import { BLOCK_SIZE, GROUP_BLOCKS, GROUP_INODES, GROUPS_MAX, ROOT_INODE, TYPE_MODES } from "./geometry.ts";
import type { ScratchDevice } from "./scratch-device.ts";
import { LONG_SYMLINK_SIZE, transfers, Volume } from "./volume.ts";

/** Covers what libext2fs allocates by itself in one step: extent trees, directory indexes, attributes. */
const SPARE_BLOCKS = 1024;
/** A finished file system leaves at least this share of its blocks and inodes to the sandbox. */
const FREE_SHARE_MIN = 0.25;
const WINDOW_SIZE = 2 ** 20;
const SECONDS_MIN = -(2 ** 31);
const SECONDS_MAX = 2 ** 34 - 2 ** 31 - 1;
const NO_BODY = new Uint8Array(0);

export interface Metadata {
  /** With the bits of the type. */
  readonly mode: number;
  readonly uid: number;
  readonly gid: number;
  readonly seconds: number;
  readonly nanoseconds: number;
}

export interface FileContent {
  readonly size: number;
  /** Ascending pairs of an offset and a length, whose bytes `read` gives end to end. */
  readonly regions: readonly number[];
  read(target: Uint8Array, offset: number, length: number): void;
}

/** Changes a file system that this class made. It doubles whenever it runs out of blocks or inodes. */
export class WritableVolume extends Volume {
  readonly #device: ScratchDevice;
  readonly #window = Buffer.allocUnsafe(WINDOW_SIZE);

  private constructor(handle: Handle, device: ScratchDevice) {
    super(handle);
    this.#device = device;
  }

  static format(device: ScratchDevice, groups: number, uuid: Uint8Array): WritableVolume {
    const handle = ext4.format(...transfers(device), groups, uuid);
    ext4.create(handle, ROOT_INODE, TYPE_MODES.directory | 0o755);
    ext4.startDirectory(handle, ROOT_INODE, ROOT_INODE);
    return new WritableVolume(handle, device);
  }

  static open(device: ScratchDevice): WritableVolume {
    return new WritableVolume(ext4.open(...transfers(device), 1), device);
  }

  /** Gives an empty inode with one link. A directory needs `startDirectory` before it takes entries. */
  create(metadata: Metadata): number {
    this.#reserve(0);
    const [inode] = ext4.create(this.handle, 0, metadata.mode);
    this.setMetadata(inode, metadata);
    return inode;
  }

  destroy(inode: number): void {
    ext4.destroy(this.handle, inode);
  }

  setMetadata(inode: number, { mode, uid, gid, seconds, nanoseconds }: Metadata): void {
    const clamped = Math.min(Math.max(seconds, SECONDS_MIN), SECONDS_MAX);
    ext4.setMetadata(this.handle, inode, mode, uid, gid, clamped, nanoseconds);
  }

  setLinks(inode: number, links: number): void {
    ext4.setLinks(this.handle, inode, links);
  }

  setAttribute(inode: number, name: string, value: string): void {
    ext4.setAttribute(this.handle, inode, name, Buffer.from(value, "latin1"));
  }

  clearAttributes(inode: number): void {
    for (const name of this.attributes(inode).keys()) ext4.removeAttribute(this.handle, inode, name);
  }

  setDeviceNumber(inode: number, major: number, minor: number): void {
    // Small numbers go in the first word, in the old encoding, and others in the second.
    const body = Buffer.alloc(8);
    if (major < 256 && minor < 256) body.writeUInt32LE((major << 8) | minor, 0);
    else body.writeInt32LE((minor & 0xff) | (major << 8) | ((minor & ~0xff) << 12), 4);
    ext4.setContent(this.handle, inode, 0, body);
  }

  setLinkTarget(inode: number, target: string): void {
    const bytes = Buffer.from(target, "latin1");
    const isLong = bytes.length >= LONG_SYMLINK_SIZE;
    if (isLong) this.#store(inode, 0, bytes.copy(this.#window));
    ext4.setContent(this.handle, inode, bytes.length, isLong ? NO_BODY : bytes);
  }

  /** Fills a new file. Blocks of zeros become holes, since most tools write a sparse file out in full. */
  setContent(inode: number, content: FileContent): void {
    const { regions } = content;
    let start = 0;
    let filled = 0;
    for (let at = 0; at < regions.length; at += 2) {
      for (let next = regions[at], end = next + regions[at + 1]; next < end; ) {
        if (next - start >= Math.min(WINDOW_SIZE, filled + BLOCK_SIZE)) {
          this.#store(inode, start, filled);
          start = next - (next % BLOCK_SIZE);
          filled = 0;
        }
        const count = Math.min(end, start + WINDOW_SIZE) - next;
        this.#window.fill(0, filled, next - start);
        content.read(this.#window, next - start, count);
        next += count;
        filled = next - start;
      }
    }
    this.#store(inode, start, filled);
    if (content.size > 0) ext4.setContent(this.handle, inode, content.size, NO_BODY);
  }

  startDirectory(directory: number, parent: number): void {
    this.#reserve(0);
    ext4.startDirectory(this.handle, directory, parent);
  }

  addEntry(directory: number, name: string, inode: number, type: number): void {
    this.#reserve(0);
    ext4.addEntry(this.handle, directory, name, inode, type);
  }

  /** Removes the entries at these places in the list that `entries` gives. */
  removeEntries(directory: number, places: readonly number[]): void {
    const flags = new Uint8Array(places.reduce((last, place) => Math.max(last, place), 0) + 1);
    for (const place of places) flags[place] = 1;
    ext4.removeEntries(this.handle, directory, flags);
  }

  /** Grows to at least `groupsMin`, writes everything out, and gives the size in bytes. */
  finish(groupsMin: number): number {
    const [, blocks, freeBlocks, freeInodes] = ext4.usage(this.handle);
    const groups = blocks / GROUP_BLOCKS;
    const usedGroups = groups - Math.min(freeBlocks / GROUP_BLOCKS, freeInodes / GROUP_INODES);
    const roomy = usedGroups > groups * (1 - FREE_SHARE_MIN) ? Math.min(2 * groups, GROUPS_MAX) : groups;
    const final = Math.max(roomy, groupsMin);
    if (final > groups) ext4.grow(this.handle, final);
    ext4.close(this.handle);
    return final * GROUP_BLOCKS * BLOCK_SIZE;
  }

  /** Stores the window's first bytes as the file's from `position` on. */
  #store(inode: number, position: number, length: number): void {
    const window = this.#window;
    const end = Math.ceil(length / BLOCK_SIZE) * BLOCK_SIZE;
    window.fill(0, length, end);
    for (let offset = 0; offset < end; ) {
      const run = leadingRun(window, offset, end - offset, BLOCK_SIZE);
      if (run < 0) {
        offset -= run;
        continue;
      }
      this.#reserve(run / BLOCK_SIZE);
      const [block, count] = ext4.append(this.handle, inode, (position + offset) / BLOCK_SIZE, run / BLOCK_SIZE);
      this.#device.writeBlocks(block, count, window, offset);
      offset += count * BLOCK_SIZE;
    }
  }

  #reserve(count: number): void {
    const [, blocks, freeBlocks, freeInodes] = ext4.usage(this.handle);
    if (freeBlocks >= count + SPARE_BLOCKS && freeInodes > 0) return;
    const groups = blocks / GROUP_BLOCKS;
    if (groups === GROUPS_MAX) throw new ImageError("IMAGE_LIMIT", "the file system would pass the limit of 2 TiB");
    ext4.grow(this.handle, Math.min(2 * groups, GROUPS_MAX));
  }
}
