import { createHash } from "node:crypto";
import type { SnapshotRecord } from "../store/snapshots.ts";
import type { VmmIdentity } from "../vmm/vmm.ts";

export const BASE_TEMPLATE = "base";
/** Starts the recipe of every template that a server makes by itself. */
export const BUILT_IN_RECIPE = "built-in:";

/** False if someone has given the name to an image of their own. */
export function isBuiltIn(snapshot: SnapshotRecord | undefined): boolean {
  return snapshot?.recipe?.startsWith(BUILT_IN_RECIPE) ?? false;
}

/** A host that cannot run one of the repository's built-in templates builds its own under this tag. */
export function hostTag(vmm: VmmIdentity): string {
  return `${vmm.name}-${createHash("sha256").update(JSON.stringify(vmm)).digest("hex").slice(0, 8)}`;
}
