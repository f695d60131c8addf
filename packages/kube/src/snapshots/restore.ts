import { annotationOf, claimOf, followAnnotation } from "../annotations.ts";
import type { Context, Hooks } from "../context.ts";
import { isTrue, Problem } from "../control/conditions.ts";
import { SNAPSHOT } from "./kinds.ts";

const ANNOTATION = "varve.dev/snapshot";

/** Starts what has the annotation from that SandboxSnapshot. */
export function restoreHooks(context: Context): Omit<Hooks, "prepare"> {
  followAnnotation(context, ANNOTATION, SNAPSHOT);
  return {
    async startFrom(sandbox) {
      const name = claimOf(context, sandbox)?.metadata.annotations?.[ANNOTATION] ?? annotationOf(sandbox, ANNOTATION);
      if (name === undefined) return undefined;
      const snapshot = context.manager.watch(SNAPSHOT).get({ namespace: sandbox.metadata.namespace, name });
      if (!snapshot || snapshot.metadata.deletionTimestamp)
        throw new Problem("SnapshotNotFound", `${ANNOTATION}: this namespace has no SandboxSnapshot "${name}".`);
      if (isTrue(snapshot, "Ready")) return snapshot.status?.snapshotID;
      throw new Problem("SnapshotNotReady", `${ANNOTATION}: the SandboxSnapshot "${name}" is not ready.`);
    },
    coldStart({ metadata }) {
      const name = metadata.annotations?.[ANNOTATION];
      return name === undefined ? undefined : { [ANNOTATION]: name };
    },
  };
}
