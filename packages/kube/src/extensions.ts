// The kinds of Varve's own group, varve.dev.
import { VolumeSets } from "./claim-volumes/volume-sets.ts";
import type { Context, Hooks } from "./context.ts";
import { reconcileImageCaches } from "./image-cache/reconciler.ts";
import { reconcileSnapshots } from "./snapshots/reconciler.ts";
import { restoreHooks } from "./snapshots/restore.ts";

export function extensions(context: Context): Hooks {
  reconcileSnapshots(context);
  reconcileImageCaches(context);
  const volumeSets = new VolumeSets(context);
  return { ...restoreHooks(context), prepare: (sandbox, sandboxId) => volumeSets.apply(sandbox, sandboxId) };
}
