import { codeOf, messageOf } from "@varve/native/portable";
import { ImageError } from "../errors.ts";
import { type FileTypeName, ROOT_INODE, TYPE_MASK, TYPE_MODES } from "../ext4/geometry.ts";
import { type Device, type Status, Volume } from "../ext4/volume.ts";
import type { DiffRequest } from "../jobs/protocol.ts";
import type { Aspect, FileChange } from "./change.ts";
import { ContentComparer } from "./content.ts";

const BATCH_SIZE = 256;
/** Linux lets a tree be deeper than any one path to it may be long. */
const PATH_SIZE_MAX = 64 * 1024;
const TYPE_NAMES = new Map(Object.entries(TYPE_MODES).map(([name, mode]) => [mode, name as FileTypeName]));

/** One of the two file systems. */
class Side {
  readonly volume: Volume;
  readonly #visited = new Set<number>();

  constructor(device: Device, which: string) {
    try {
      this.volume = Volume.openReadOnly(device);
    } catch (error) {
      if (!codeOf(error)?.startsWith("EXT4_")) throw error;
      throw new ImageError("IMAGE_INVALID", `the ${which} holds no sound ext4 file system: ${messageOf(error)}`);
    }
  }

  node(inode: number | undefined): Node | undefined {
    if (inode === undefined) return undefined;
    const status = this.volume.status(inode);
    const type = TYPE_NAMES.get(status.mode & TYPE_MASK);
    if (!type || (inode === ROOT_INODE && type !== "directory")) {
      throw new ImageError("IMAGE_INVALID", `the file system is damaged: inode ${inode} has a wrong type`);
    }
    return { ...status, inode, type };
  }

  children(node: Node | undefined): Map<string, number> {
    if (node?.type !== "directory") return new Map();
    if (this.#visited.has(node.inode)) {
      throw new ImageError("IMAGE_INVALID", `the file system is damaged: directory ${node.inode} has two names`);
    }
    this.#visited.add(node.inode);
    return new Map(this.volume.entries(node.inode).map(({ name, inode }) => [name, inode]));
  }
}

type Node = Status & { readonly inode: number; readonly type: FileTypeName };

/** Walks two file systems side by side, depth first and by name, and gives their differences in batches. */
export function* compareDevices(request: DiffRequest, first: Device, second: Device): Generator<FileChange[]> {
  const sides = [new Side(first, "first disk"), new Side(second, "second disk")] as const;
  const contents = new ContentComparer(sides[0].volume, sides[1].volume, request.differing);
  const pending: [path: string, before?: number, after?: number][] = [["", ROOT_INODE, ROOT_INODE]];
  let batch: FileChange[] = [];
  for (let next = pending.pop(); next; next = pending.pop()) {
    const [path] = next;
    if (path.length > PATH_SIZE_MAX) throw new ImageError("IMAGE_LIMIT", `a path is over ${PATH_SIZE_MAX} bytes long`);
    const [before, after] = [sides[0].node(next[1]), sides[1].node(next[2])];
    const aspects = before && after ? differences(before, after, sides, contents) : [];
    const node = after ?? before;
    if (node && (!before || !after || aspects.length > 0)) {
      const change = before ? (after ? "changed" : "removed") : "added";
      batch.push({
        path: shown(path || "/"),
        change,
        type: node.type,
        size: node.type === "file" ? node.size : 0,
        aspects,
      });
    }
    const [older, newer] = [sides[0].children(before), sides[1].children(after)];
    for (const name of [...new Set([...older.keys(), ...newer.keys()])].sort().reverse()) {
      pending.push([`${path}/${name}`, older.get(name), newer.get(name)]);
    }
    if (batch.length < BATCH_SIZE) continue;
    yield batch;
    batch = [];
  }
  yield batch;
}

function differences(before: Node, after: Node, sides: readonly [Side, Side], contents: ContentComparer): Aspect[] {
  if (before.type !== after.type) return ["type"];
  const [older, newer] = sides.map(({ volume }) => volume);
  const attributes = (volume: Volume, { inode }: Node): string => JSON.stringify([...volume.attributes(inode)].sort());
  const sameContent = (): boolean => {
    if (after.type === "file")
      return before.size === after.size && contents.equal(before.inode, after.inode, after.size);
    if (after.type === "symlink") return older.linkTarget(before.inode) === newer.linkTarget(after.inode);
    return (after.type !== "character" && after.type !== "block") || before.body === after.body;
  };
  const same: Record<Exclude<Aspect, "type">, boolean> = {
    content: sameContent(),
    mode: before.mode === after.mode,
    owner: before.uid === after.uid && before.gid === after.gid,
    attributes: attributes(older, before) === attributes(newer, after),
    // A directory's time only echoes the changes under it.
    time: after.type === "directory" || (before.seconds === after.seconds && before.nanoseconds === after.nanoseconds),
  };
  return Object.entries(same).flatMap(([aspect, isSame]) => (isSame ? [] : [aspect as Aspect]));
}

function shown(path: string): string {
  const bytes = Buffer.from(path, "latin1");
  const text = bytes.toString();
  if (Buffer.from(text).equals(bytes)) return text;
  return path.replace(/[\x80-\xff]/g, (byte) => `\\x${byte.charCodeAt(0).toString(16)}`);
}
