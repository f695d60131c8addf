import { Problem } from "../control/conditions.ts";
import type { KubeClient } from "../control/kube-client.ts";
import type { Kind, KubeObject, Strings } from "../control/objects.ts";

interface Source extends KubeObject {
  readonly data?: Strings;
  readonly binaryData?: Strings;
}

const KINDS = {
  Secret: { apiVersion: "v1", kind: "Secret", plural: "secrets" },
  ConfigMap: { apiVersion: "v1", kind: "ConfigMap", plural: "configmaps" },
} satisfies Record<string, Kind<Source>>;

export type SourceKind = keyof typeof KINDS;
type Entries = ReadonlyMap<string, Buffer>;

export const badConfig = (message: string): Problem => new Problem("CreateContainerConfigError", message);

/** A namespace's Secrets and ConfigMaps, each read once. It serves one start, so that no secret is kept. */
export class Sources {
  readonly #kube: KubeClient;
  readonly #namespace: string;
  readonly #read = new Map<string, Source | undefined>();

  constructor(kube: KubeClient, namespace: string) {
    this.#kube = kube;
    this.#namespace = namespace;
  }

  async entries(kind: SourceKind, { name, optional }: { name: string; optional?: boolean }): Promise<Entries> {
    const key = `${kind}/${name}`;
    if (!this.#read.has(key))
      this.#read.set(key, await this.#kube.get<Source>(KINDS[kind], { namespace: this.#namespace, name }));
    const source = this.#read.get(key);
    if (!source && !optional) throw badConfig(`The ${kind} "${name}" was not found.`);
    const decoded = (values: Strings = {}, encoding: BufferEncoding = "base64") =>
      Object.entries(values).map(([entry, value]) => [entry, Buffer.from(value, encoding)] as const);
    return new Map([...decoded(source?.data, kind === "Secret" ? "base64" : "utf8"), ...decoded(source?.binaryData)]);
  }

  async value(kind: SourceKind, from: { name: string; key: string; optional?: boolean }): Promise<Buffer | undefined> {
    const value = (await this.entries(kind, from)).get(from.key);
    if (!value && !from.optional) throw badConfig(`The ${kind} "${from.name}" has no key "${from.key}".`);
    return value;
  }
}
