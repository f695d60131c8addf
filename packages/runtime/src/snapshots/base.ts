import { createHash } from "node:crypto";
import type { SnapshotRecord } from "../store/snapshots.ts";
import type { VmmIdentity } from "../vmm/vmm.ts";

export const BASE_TEMPLATE = "base";

/** False if someone has given the name to an image of their own. */
export function isBuiltIn(snapshot: SnapshotRecord | undefined): boolean {
  return snapshot?.recipe?.startsWith(`${BASE_TEMPLATE}:`) ?? false;
}

/** A host that cannot run the repository's `base` builds its own under this name, and leaves that one to the others. */
export function ownBaseName(vmm: VmmIdentity): string {
  return `${BASE_TEMPLATE}:${vmm.name}-${createHash("sha256").update(JSON.stringify(vmm)).digest("hex").slice(0, 8)}`;
}
