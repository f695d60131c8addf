// What all Kubernetes objects have in common.

export type Strings = Readonly<Record<string, string>>;

export interface OwnerReference {
  readonly apiVersion: string;
  readonly kind: string;
  readonly name: string;
  readonly uid: string;
  readonly controller?: boolean;
  readonly blockOwnerDeletion?: boolean;
}

export interface Metadata {
  readonly name: string;
  /** Absent from a cluster-wide object. */
  readonly namespace?: string;
  readonly uid: string;
  readonly resourceVersion: string;
  readonly generation?: number;
  readonly creationTimestamp: string;
  readonly deletionTimestamp?: string;
  readonly labels?: Strings;
  readonly annotations?: Strings;
  readonly finalizers?: readonly string[];
  readonly ownerReferences?: readonly OwnerReference[];
}

export interface Condition {
  readonly type: string;
  readonly status: "True" | "False" | "Unknown";
  readonly reason: string;
  readonly message: string;
  readonly lastTransitionTime?: string;
  readonly observedGeneration?: number;
}

export interface Status {
  readonly conditions?: readonly Condition[];
}

export interface KubeObject {
  readonly metadata: Metadata;
  readonly status?: Status;
}

export interface NamespacedObject extends KubeObject {
  readonly metadata: Metadata & { readonly namespace: string };
}

export interface Kind<Item extends KubeObject = KubeObject> {
  readonly apiVersion: string;
  readonly kind: string;
  readonly plural: string;
  /** Never set: it only carries the type. */
  readonly item?: Item;
}

export interface Address {
  readonly namespace?: string;
  readonly name?: string;
}

export const keyOf = ({ namespace = "", name }: Address): string => `${namespace}/${name}`;

export function pathOf({ apiVersion, plural }: Kind, { namespace, name }: Address = {}): string {
  const root = `${apiVersion.includes("/") ? "/apis" : "/api"}/${apiVersion}`;
  const scope = namespace ? `/namespaces/${encodeURIComponent(namespace)}` : "";
  return `${root}${scope}/${plural}${name === undefined ? "" : `/${encodeURIComponent(name)}`}`;
}

export const controllerOf = ({ metadata }: KubeObject): OwnerReference | undefined =>
  metadata.ownerReferences?.find(({ controller }) => controller);

export function ownedBy({ apiVersion, kind }: Kind, { metadata: { name, uid } }: KubeObject): OwnerReference {
  return { apiVersion, kind, name, uid, controller: true, blockOwnerDeletion: true };
}
