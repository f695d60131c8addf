// How agent-sandbox's kinds name objects of Varve's own, since their schemas are not Varve's to change.
import type { Context } from "./context.ts";
import { controllerOf, type Kind, keyOf, type NamespacedObject } from "./control/objects.ts";
import { CLAIM, SANDBOX, type Sandbox, type SandboxClaim } from "./kinds.ts";

/** A Sandbox has it itself, or from its template. */
export const annotationOf = ({ metadata, spec }: Sandbox, key: string): string | undefined =>
  metadata.annotations?.[key] ?? spec.podTemplate.metadata?.annotations?.[key];

export function claimOf({ manager }: Context, sandbox: Sandbox): SandboxClaim | undefined {
  const owner = controllerOf(sandbox);
  if (owner?.kind !== CLAIM.kind) return undefined;
  const claim = manager.watch(CLAIM).get({ namespace: sandbox.metadata.namespace, name: owner.name });
  return claim?.metadata.uid === owner.uid ? claim : undefined;
}

/** When an object of `kind` changes, brings back the sandboxes and claims that name it in the annotation `key`. */
export function followAnnotation({ manager }: Context, key: string, kind: Kind<NamespacedObject>): void {
  const named = ({ metadata: { namespace } }: NamespacedObject, name: string | undefined): string | undefined =>
    name && keyOf({ namespace, name });
  const sandboxes = manager.watch(SANDBOX).index((sandbox) => named(sandbox, annotationOf(sandbox, key)));
  const claims = manager.watch(CLAIM).index((claim) => named(claim, claim.metadata.annotations?.[key]));
  manager.watch(kind).onChange((after) => {
    if (!after) return;
    for (const { metadata } of sandboxes(keyOf(after.metadata))) manager.enqueue(SANDBOX, metadata);
    for (const { metadata, status } of claims(keyOf(after.metadata))) {
      manager.enqueue(CLAIM, metadata);
      if (status?.sandbox?.name) manager.enqueue(SANDBOX, { ...metadata, name: status.sandbox.name });
    }
  });
}
