import { createReadStream, type Stats } from "node:fs";
import { lstat, readdir, readlink, stat } from "node:fs/promises";
import { basename, join, posix } from "node:path";
import { Code, FileType, NodeKind } from "@varve/e2b-api/envd-client";
import { CliError } from "../errors.ts";
import { hasConnectCode, type Session } from "./session.ts";
import { transferAll, warnOfSkipped } from "./transfers.ts";

const NODES_PER_CALL = 1000;

interface Node {
  /** Relative to the source. */
  readonly path: string;
  readonly kind: (typeof NodeKind)[keyof typeof NodeKind];
  readonly mode: number;
  readonly size: bigint;
  readonly target?: string;
}

/** Parents first. */
async function* walk(source: string, path: string, status: Stats): AsyncGenerator<Node> {
  const [local, node] = [join(source, path), { path, mode: status.mode & 0o7777, size: BigInt(status.size) }];
  if (status.isFile()) yield { ...node, kind: NodeKind.FILE };
  else if (status.isSymbolicLink()) yield { ...node, kind: NodeKind.SYMLINK, target: await readlink(local) };
  else if (!status.isDirectory()) warnOfSkipped(local);
  else {
    yield { ...node, kind: NodeKind.DIRECTORY };
    for (const name of await readdir(local)) yield* walk(source, join(path, name), await lstat(join(local, name)));
  }
}

/** As with cp, a destination that is a directory is copied into. */
async function rootOf({ envd }: Session, source: string, destination: string): Promise<string> {
  const name = basename(source) === ".." ? "." : basename(source);
  try {
    const { entry } = await envd.filesystem.stat({ path: destination });
    if (entry?.type === FileType.DIRECTORY) return posix.join(entry.path, name);
  } catch (error) {
    if (!hasConnectCode(error, Code.NotFound)) throw error;
  }
  return destination.endsWith("/") ? posix.join(destination, name) : destination;
}

export async function upload(session: Session, source: string, destination: string): Promise<void> {
  const { envd } = session;
  const status = await stat(source).catch((cause) => {
    throw new CliError(`Cannot read ${source} (${cause.code}). Name a file or a directory on this machine.`, { cause });
  });
  if (!status.isFile() && !status.isDirectory()) throw new CliError(`${source} is neither a file nor a directory.`);
  const nodes = await Array.fromAsync(walk(source, "", status));
  const root = await rootOf(session, source, destination);
  const ofKind = (kind: Node["kind"]): Node[] => nodes.filter((node) => node.kind === kind);
  const apply = async (some: Node[]): Promise<void> => {
    for (let start = 0; start < some.length; start += NODES_PER_CALL) {
      await envd.tree.apply({ root, nodes: some.slice(start, start + NODES_PER_CALL) });
    }
  };

  await apply(ofKind(NodeKind.DIRECTORY));
  await transferAll("Uploading", ofKind(NodeKind.FILE), ({ path }, onChunk) =>
    envd.upload(posix.join(root, path), createReadStream(join(source, path)).pause().on("data", onChunk)),
  );
  await apply([...ofKind(NodeKind.FILE), ...ofKind(NodeKind.SYMLINK)]);
}
