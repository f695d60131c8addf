import { posix } from "node:path";
import { Readable } from "node:stream";
import { type EnvdClient, NodeKind } from "@varve/e2b-api/envd-client";
import type { Pod } from "./schema.ts";
import { badConfig, type Sources } from "./sources.ts";

const OPEN_TO_ALL = 0o777;

export interface Mounted {
  readonly path: string;
  readonly mode: number;
  /** Without it this is a directory. */
  readonly content?: Buffer;
}

async function contentOf(
  { configMap, secret }: Pod["volumes"][number],
  sources: Sources,
): Promise<Mounted[] | undefined> {
  const from = configMap ?? (secret && { ...secret, name: secret.secretName });
  if (!from) return undefined;
  const kind = configMap ? "ConfigMap" : "Secret";
  const entries = await sources.entries(kind, from);
  const items = from.items ?? Array.from(entries.keys(), (key) => ({ key, path: key, mode: undefined }));
  return items.flatMap(({ key, path, mode = from.defaultMode }) => {
    const content = entries.get(key);
    if (!content && !from.optional) throw badConfig(`The ${kind} "${from.name}" has no key "${key}".`);
    return content ? [{ path, mode, content }] : [];
  });
}

/** What the pod's own volumes put into the guest. */
export async function filesOf({ container, volumes, claims }: Pod, sources: Sources): Promise<Mounted[]> {
  const files: Mounted[] = [];
  for (const { name, mountPath, subPath } of container.volumeMounts) {
    const volume = volumes.find((one) => one.name === name);
    if (!volume || claims.some(({ metadata }) => metadata.name === name)) continue;
    const content = await contentOf(volume, sources);
    if (!content?.some(({ path }) => path === subPath))
      files.push({ path: mountPath, mode: content ? 0o755 : OPEN_TO_ALL });
    for (const file of content ?? []) {
      const path = posix.relative(posix.join("/", subPath ?? ""), `/${file.path}`);
      if (path.split("/")[0] !== "..") files.push({ ...file, path: posix.join(mountPath, path) });
    }
  }
  return files;
}

export async function writeFiles(
  envd: EnvdClient,
  pod: Pod,
  files: readonly Mounted[],
  signal: AbortSignal,
): Promise<void> {
  const apply = (path: string, kind: NodeKind, mode: number): Promise<unknown> =>
    envd.tree.apply({ root: "/", nodes: [{ path, kind, mode }] }, { signal });
  for (const { path, mode, content } of files) {
    signal.throwIfAborted();
    if (content) await envd.upload(path, Readable.from([content]));
    await apply(path, content ? NodeKind.FILE : NodeKind.DIRECTORY, mode);
  }
  if (pod.securityContext.fsGroup === undefined) return;
  for (const { name, mountPath, readOnly } of pod.container.volumeMounts) {
    // As a file, since that sets the mode of whatever is there.
    if (!readOnly && pod.claims.some(({ metadata }) => metadata.name === name))
      await apply(mountPath, NodeKind.FILE, OPEN_TO_ALL);
  }
}
