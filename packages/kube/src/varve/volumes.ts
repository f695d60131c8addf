// A Sandbox's volumeClaimTemplates, as Varve's volumes. They outlive its machines, and end with it.
import type { Sandbox } from "../kinds.ts";
import type { Pod } from "../pod/schema.ts";
import { segment, unless, type VarveClient } from "./client.ts";

const SIZE_MIB_MIN = 128;

/** As Varve's API has it. */
export interface Mount {
  readonly name: string;
  readonly path: string;
  readonly subPath?: string;
  readonly readOnly?: boolean;
}

const suffixOf = ({ metadata }: Sandbox): string => `-${metadata.uid}`;

async function volumesOf(varve: VarveClient, sandbox: Sandbox): Promise<{ volumeID: string; name: string }[]> {
  if (!sandbox.spec.volumeClaimTemplates?.length) return [];
  const all = await varve.list<{ volumeID: string; name: string }>("/volumes", {}, sandbox.metadata.namespace);
  return all.filter(({ name }) => name.endsWith(suffixOf(sandbox)));
}

/** Makes those that are missing. */
export async function provideVolumes(varve: VarveClient, sandbox: Sandbox, pod: Pod): Promise<Mount[]> {
  const existing = new Set((await volumesOf(varve, sandbox)).map(({ name }) => name));
  for (const { metadata, spec } of pod.claims) {
    const sizeMB = Math.max(SIZE_MIB_MIN, Math.ceil(spec.resources.requests.storage / 2 ** 20));
    const body = { name: metadata.name + suffixOf(sandbox), sizeMB };
    if (existing.has(body.name)) continue;
    await varve.call("POST", "/volumes", { namespace: sandbox.metadata.namespace, body }).catch(unless(409));
  }
  return pod.container.volumeMounts
    .filter(({ name }) => pod.claims.some(({ metadata }) => metadata.name === name))
    .map(({ name, mountPath: path, subPath, readOnly }) => ({
      name: name + suffixOf(sandbox),
      path,
      subPath: subPath || undefined,
      readOnly,
    }));
}

export async function deleteVolumes(varve: VarveClient, sandbox: Sandbox): Promise<void> {
  const { namespace } = sandbox.metadata;
  for (const { volumeID } of await volumesOf(varve, sandbox))
    await varve.call("DELETE", `/volumes/${segment(volumeID)}`, { namespace }).catch(unless(404));
}
