// The sandbox chooses every name here, and must not get to write outside the destination.
import { randomUUID } from "node:crypto";
import { createWriteStream } from "node:fs";
import { chmod, lstat, mkdir, rename, rm, stat, symlink } from "node:fs/promises";
import { dirname, join, posix, sep } from "node:path";
import { pipeline } from "node:stream/promises";
import { NodeKind } from "@varve/e2b-api/envd-client";
import { CliError } from "../errors.ts";
import type { Session } from "./session.ts";
import { transferAll, warnOfSkipped } from "./transfers.ts";

/** No setuid or setgid: here the file belongs to another user than it did there. */
const MODE_BITS = 0o777;

interface Node {
  readonly path: string;
  readonly kind: number;
}

/** Each node must be named once, and lie in a directory that came before it. */
export function checkTree(nodes: readonly Node[]): void {
  const kinds = new Map<string, number>();
  for (const { path, kind } of nodes) {
    const parts = path.split("/");
    // On Windows a backslash divides a path too.
    const isPlain = parts.every((part) => !["", ".", ".."].includes(part) && !part.includes(sep));
    const isInside = isPlain && kinds.get(parts.slice(0, -1).join("/")) === NodeKind.DIRECTORY;
    if (kinds.has(path) || (kinds.size === 0 ? path !== "" : !isInside)) {
      throw new CliError(`The sandbox lists ${JSON.stringify(path)} twice or out of place. Nothing was downloaded.`);
    }
    kinds.set(path, kind);
  }
}

/** Gives the directories that are there already. */
async function checkDestination(root: string, nodes: readonly Node[], force: boolean): Promise<Set<Node>> {
  const existing = new Set<Node>();
  for (const node of nodes) {
    const local = join(root, node.path);
    const status = await lstat(local).catch(() => undefined);
    if (!status) continue;
    if (status.isDirectory() !== (node.kind === NodeKind.DIRECTORY)) {
      throw new CliError(`${local} is in the way, and only one of the two is a directory. Move it first.`);
    }
    if (status.isDirectory()) existing.add(node);
    else if (!force) throw new CliError(`${local} exists. Add --force to replace it.`);
  }
  return existing;
}

/** What was at the path stays until its replacement is whole. */
async function replace(path: string, make: (scratch: string) => Promise<void>): Promise<void> {
  const scratch = join(dirname(path), `.varve-${randomUUID()}`);
  try {
    await make(scratch);
    await rename(scratch, path);
  } finally {
    await rm(scratch, { force: true });
  }
}

export async function download({ envd }: Session, source: string, destination: string, force: boolean): Promise<void> {
  const tree = await envd.tree.walk({ path: source });
  checkTree(tree.nodes);
  const isInto = destination.endsWith("/") || (await stat(destination).catch(() => undefined))?.isDirectory();
  const name = /(^|\/)\.\.?\/*$/.test(source) ? "." : posix.basename(posix.resolve("/", tree.root));
  const root = isInto ? join(destination, name) : destination;
  const ofKind = (kind: number): typeof tree.nodes => tree.nodes.filter((node) => node.kind === kind);
  for (const { path } of ofKind(NodeKind.OTHER)) warnOfSkipped(posix.join(tree.root, path));
  const wanted = tree.nodes.filter(({ kind }) => kind !== NodeKind.OTHER);
  const existing = await checkDestination(root, wanted, force);
  const directories = ofKind(NodeKind.DIRECTORY).filter((node) => !existing.has(node));

  await mkdir(dirname(root), { recursive: true });
  for (const { path } of directories) await mkdir(join(root, path), { mode: 0o700 });
  await transferAll("Downloading", ofKind(NodeKind.FILE), ({ path, mode }, onChunk) =>
    replace(join(root, path), async (scratch) => {
      const content = await envd.download(posix.join(tree.root, path));
      await pipeline(content.pause().on("data", onChunk), createWriteStream(scratch, { flags: "wx", mode: 0o600 }));
      await chmod(scratch, mode & MODE_BITS);
    }),
  );
  // Links come after all that is written, and modes that may forbid writing come last.
  for (const { path, target } of ofKind(NodeKind.SYMLINK))
    await replace(join(root, path), (link) => symlink(target, link));
  for (const { path, mode } of directories.toReversed()) await chmod(join(root, path), mode & MODE_BITS);
}
