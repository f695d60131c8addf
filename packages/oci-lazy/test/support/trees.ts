import { existsSync, mkdirSync, readFileSync } from "node:fs";
import { expect } from "vitest";
import { exportImage, writeOciLayout } from "../../src/index.ts";
import { scratch } from "./files.ts";
import { lacks, run } from "./programs.ts";
import { type Entry, tar } from "./tar.ts";

// Lists, with NULs between fields: each path's status, then device numbers, then contents, then attributes.
const DESCRIBE = String.raw`
cd "$1"
find . -path ./lost+found -prune -o -printf '%p\0%y %m %U:%G\0%T@\0%i\0%n\0%s\0%l\0' >"$2.status"
find . \( -type b -o -type c \) -exec stat --printf '%t:%T  %n\0' {} + >"$2.extra"
find . -type f -size -2000000k -exec md5sum --zero {} + >>"$2.extra"
getfattr --recursive --physical --no-dereference --dump --match=- --encoding=hex . >"$2.attributes"
`;

export function cannotMount(): boolean {
  return lacks("root", "/dev/loop-control", "e2fsck", "getfattr", "umoci");
}

/** A line for each fact about a tree, in a form that does not depend on the file system that holds it. */
function readDescription(prefix: string): string[] {
  const read = (name: string): string => readFileSync(`${prefix}.${name}`, "latin1");
  const fields = read("status").split("\0");
  const rows = Array.from({ length: Math.floor(fields.length / 7) }, (_, at) => fields.slice(7 * at, 7 * at + 7));
  const byInode = Map.groupBy(rows, (row) => row[3]);
  const status = rows.map(([path, owner, time, inode, links, size, target]) => {
    // A directory that no entry names has the time of its unpacking, and with umoci so has the root.
    const isUndated = path === "." || Number(time) === 0 || Math.abs(Number(time) - Date.now() / 1000) < 3600;
    if (owner.startsWith("d")) return `${path} ${owner} ${isUndated ? "undated" : time}`;
    const names = byInode.get(inode)?.map(([name]) => name);
    return `${path} ${owner} ${time} size ${size} links ${links} ${names?.sort()[0]} ${target}`;
  });
  const attributes = read("attributes")
    .split("\n\n")
    .filter(Boolean)
    .map((block) => block.split("\n").sort().join(" "));
  return [...status, ...read("extra").split("\0").filter(Boolean), ...attributes].sort();
}

/** Runs a script with the disk mounted by this machine's kernel at `$1`, in a namespace that ends with it. */
export async function withMounted(disk: string, options: string, script: string, ...args: string[]): Promise<string> {
  const root = `${disk}.root`;
  if (!existsSync(root)) mkdirSync(root);
  const mounted = `mount -o loop,${options} "$0" "$1"\n(${script})\numount "$1"`;
  return run("unshare", ["--mount", "sh", "-ec", mounted, disk, root, ...args]);
}

/** Checks a disk with e2fsck, and describes its tree. */
export async function describeDisk(disk: string): Promise<string[]> {
  expect(await run("e2fsck", ["-fn", disk])).not.toMatch(/\? no|Fix|WARNING/);
  await withMounted(disk, "ro", DESCRIBE, disk);
  return readDescription(disk);
}

export async function describeDirectory(directory: string): Promise<string[]> {
  const prefix = scratch()("tree");
  await run("sh", ["-ec", DESCRIBE, "sh", directory, prefix]);
  return readDescription(prefix);
}

export async function describeImage(source: string): Promise<string[]> {
  const disk = scratch()("disk.raw");
  await exportImage(source, disk);
  return describeDisk(disk);
}

/** `image` is `DIR:TAG`. */
export async function describeUnpacked(image: string): Promise<string[]> {
  const bundle = scratch()("bundle");
  await run("umoci", ["unpack", "--image", image, bundle]);
  return describeDirectory(`${bundle}/rootfs`);
}

/** Gives the directory of a new layout, whose one image has the tag `test`. */
export async function layoutOf(...layers: (Entry[] | Buffer)[]): Promise<string> {
  const directory = scratch()("layout");
  await writeOciLayout(directory, {
    tag: "test",
    layers: layers.map((layer) => [Array.isArray(layer) ? tar(layer) : layer]),
  });
  return directory;
}
