import { posix } from "node:path";
import { ImageError } from "../errors.ts";
import { TarReader } from "./reader.ts";

const MEMBERS_MAX = 2 ** 20;
const LINK_DEPTH_MAX = 16;

export interface Member {
  readonly position: number;
  readonly size: number;
}

/** Finds the files of an archive that can be read at any offset, from its headers alone. */
export class TarMembers {
  readonly #members = new Map<string, Member | string>();

  constructor(size: number, readAt: (position: number, target: Uint8Array) => void) {
    let position = 0;
    const skip = (length: number): number => {
      const count = Math.min(length, size - position);
      position += count;
      return count;
    };
    const reader = new TarReader({
      skip,
      read(target, offset, length) {
        readAt(position, target.subarray(offset, offset + Math.min(length, size - position)));
        return skip(length);
      },
    });
    for (let entry = reader.next(), count = 0; entry; entry = reader.next()) {
      if (++count > MEMBERS_MAX) throw new ImageError("IMAGE_LIMIT", `it has over the limit of ${MEMBERS_MAX} members`);
      const path = posix.resolve("/", entry.path);
      if (entry.type === "file") this.#members.set(path, { position, size: reader.remaining });
      if (entry.type === "hardlink") this.#members.set(path, posix.resolve("/", entry.linkPath));
      if (entry.type === "symlink") this.#members.set(path, posix.resolve(path, "..", entry.linkPath));
    }
  }

  /** Follows links, with which `docker save` stores a repeated layer once. */
  find(name: string): Member | undefined {
    let member = this.#members.get(posix.resolve("/", Buffer.from(name).toString("latin1")));
    for (let depth = 0; typeof member === "string" && depth < LINK_DEPTH_MAX; depth++)
      member = this.#members.get(member);
    return typeof member === "string" ? undefined : member;
  }
}
