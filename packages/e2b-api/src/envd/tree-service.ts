import { posix } from "node:path";
import type { MessageInitShape } from "@bufbuild/protobuf";
import type { FileEntry } from "@varve/runtime";
import { invalid, type Service, visit } from "./call.ts";
import { NodeKind, type NodeSchema, type Tree } from "./gen/tree_pb.ts";

const MODE_BITS = 0o7777;
const KINDS = { file: NodeKind.FILE, directory: NodeKind.DIRECTORY, symlink: NodeKind.SYMLINK, other: NodeKind.OTHER };

function nodeOf(
  path: string,
  entry: Pick<FileEntry, "kind" | "mode" | "size" | "link">,
): MessageInitShape<typeof NodeSchema> {
  const { kind, mode, size, link } = entry;
  return { path, kind: KINDS[kind], mode: mode & MODE_BITS, target: link?.text, size: BigInt(size) };
}

export const treeService: Service<typeof Tree> = {
  async walk({ path }, call) {
    const { guest, user } = await visit(call);
    const root = user.resolvePath(path);
    const entry = await guest.files.stat(root);
    const top = entry.link?.status ?? entry;
    const below = top.kind === "directory" ? await guest.files.list(root, Infinity, { signal: call.signal }) : [];
    return { root, nodes: [nodeOf("", top), ...below.map((child) => nodeOf(posix.relative(root, child.path), child))] };
  },

  async apply({ root, nodes }, call) {
    const { guest, user } = await visit(call);
    for (const node of nodes) {
      call.signal.throwIfAborted();
      const path = posix.join(user.resolvePath(root), node.path);
      if (node.kind === NodeKind.SYMLINK) {
        await guest.files.makeLink(path, node.target, user.account);
      } else if (node.kind === NodeKind.FILE) {
        await guest.files.setMode(path, node.mode & MODE_BITS);
      } else if (node.kind === NodeKind.DIRECTORY) {
        // One that was there keeps its mode, as it does with cp.
        if (await guest.files.makeDirectory(path, user.account)) await guest.files.setMode(path, node.mode & MODE_BITS);
      } else {
        throw invalid(`The kind of '${node.path}' must be a file, a directory or a link.`);
      }
    }
    return {};
  },
};
