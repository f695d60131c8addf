// The Sandboxes that are made from a template, for a pool or for a claim.
import { hash } from "node:crypto";
import { conditionOf, isTrue, Problem } from "../control/conditions.ts";
import { type Manager, SETTLE_MS } from "../control/manager.ts";
import {
  controllerOf,
  type Kind,
  keyOf,
  type NamespacedObject,
  type OwnerReference,
  type Strings,
} from "../control/objects.ts";
import {
  ANNOTATIONS,
  type Blueprint,
  FINALIZER,
  LABELS,
  nameHash,
  POOL,
  SANDBOX,
  type Sandbox,
  type SandboxTemplate,
  type SandboxWarmPool,
  TEMPLATE,
} from "../kinds.ts";
import { networkOf } from "../pod/network.ts";
import { podOf } from "../pod/spec.ts";

/** Gives the Sandboxes that an object controls. */
export type Owned = (owner: NamespacedObject) => Sandbox[];

export function indexByOwner(manager: Manager): Owned {
  // With the namespace, since anyone can write another's UID into an owner reference.
  const find = manager.watch(SANDBOX).index((it) => `${it.metadata.namespace}/${controllerOf(it)?.uid}`);
  return ({ metadata: { namespace, uid } }) => find(`${namespace}/${uid}`);
}

/** Gives the pools of a template, by its key. */
export const indexByTemplate = (manager: Manager): ((template: string) => SandboxWarmPool[]) =>
  manager.watch(POOL).index(({ metadata, spec }) => keyOf({ ...metadata, ...spec.sandboxTemplateRef }));

/** Brings an object of `kind` back whenever a Sandbox changes that it controls, or did. */
export function followMembers(manager: Manager, kind: Kind): void {
  manager.watch(SANDBOX).onChange((...states) => {
    for (const sandbox of states) {
      const owner = sandbox && controllerOf(sandbox);
      if (owner?.kind === kind.kind) manager.enqueue(kind, { ...sandbox?.metadata, name: owner.name }, SETTLE_MS);
    }
  });
}

export const isLive = ({ metadata }: Sandbox): boolean => !metadata.deletionTimestamp;

export const isReady = (sandbox: Sandbox): boolean => isTrue(sandbox, "Ready");

export const isOnItsWay = (sandbox: Sandbox): boolean =>
  (conditionOf(sandbox, "Ready")?.reason ?? "DependenciesNotReady") === "DependenciesNotReady";

export const byAge = (a: Sandbox, b: Sandbox): number =>
  Date.parse(a.metadata.creationTimestamp) - Date.parse(b.metadata.creationTimestamp);

export function templateOf(manager: Manager, { metadata: { namespace }, spec }: SandboxWarmPool): SandboxTemplate {
  const { name } = spec.sandboxTemplateRef;
  const template = manager.watch(TEMPLATE).get({ namespace, name });
  if (template) return template;
  throw new Problem("TemplateNotFound", `The SandboxTemplate "${name}" was not found.`, { retry: false });
}

export const blueprintOf = ({ spec: { podTemplate, volumeClaimTemplates, service } }: SandboxTemplate): Blueprint => ({
  podTemplate,
  volumeClaimTemplates,
  service,
});

/** A template has no status, so those that use it say what is wrong with it. */
export function checkTemplate(template: SandboxTemplate): void {
  try {
    podOf(template.spec);
    networkOf(template.spec);
  } catch (error) {
    if (!(error instanceof Problem)) throw error;
    throw new Problem(error.reason, `The SandboxTemplate "${template.metadata.name}": ${error.message}`, error);
  }
}

/** Differs when a member has gone stale. Of the pod's metadata only Varve's own annotations change a machine. */
export function revisionOf(template: SandboxTemplate): string {
  const { podTemplate, ...rest } = blueprintOf(template);
  const ours = Object.entries(podTemplate.metadata?.annotations ?? {}).filter(([key]) => key.startsWith("varve.dev/"));
  return hash("sha256", JSON.stringify([template.metadata.name, podTemplate.spec, ours, rest])).slice(0, 16);
}

export const mustBeReplaced = ({ metadata }: Sandbox, { spec }: SandboxWarmPool, revision: string): boolean =>
  metadata.annotations?.[ANNOTATIONS.template] !== spec.sandboxTemplateRef.name ||
  (spec.updateStrategy?.type === "Recreate" && metadata.labels?.[LABELS.templateContent] !== revision);

/** All of a new Sandbox's metadata but its name. It has the finalizer from the start, which saves a write. */
export function metadataFor(
  template: SandboxTemplate,
  owner: OwnerReference,
  labels: Strings,
  annotations?: Strings,
): object {
  const { name } = template.metadata;
  return {
    labels: { ...labels, [LABELS.templateName]: nameHash(name), [LABELS.templateContent]: revisionOf(template) },
    annotations: { ...annotations, [ANNOTATIONS.template]: name },
    ownerReferences: [owner],
    finalizers: [FINALIZER],
  };
}
