import type { Root } from "./survey.ts";

/** Which templates and converted images may go. With neither limit, none does. */
export interface ExpiryPolicy {
  /** Those not used for this long. */
  readonly unusedForMs?: number;
  /** The least recently used, while the repository's blobs add up to more than this. */
  readonly totalBytes?: number;
}

/** Chooses what expires. Snapshots, volumes and paused sandboxes never do, nor does an image that something still stands on. */
export function chooseExpired(
  roots: readonly Root[],
  sizes: ReadonlyMap<string, number>,
  policy: ExpiryPolicy,
  spared: (root: Root) => boolean,
  now: number,
): Root[] {
  const users = new Map<string, number>();
  const lastUse = new Map<string, number>();
  for (const root of roots) {
    for (const digest of new Set(root.digests)) {
      users.set(digest, (users.get(digest) ?? 0) + 1);
      const expires = root.kind === "image" || (root.kind === "template" && !spared(root));
      lastUse.set(digest, Math.max(lastUse.get(digest) ?? 0, expires ? root.usedAt : Number.POSITIVE_INFINITY));
    }
  }
  // Using a template uses its image, which therefore comes after it.
  const usedAt = (root: Root): number => (root.kind === "image" ? (lastUse.get(root.digests[0]) ?? 0) : root.usedAt);
  const candidates = roots
    .filter((root) =>
      root.kind === "template" ? !spared(root) : root.kind === "image" && Number.isFinite(usedAt(root)),
    )
    .sort((a, b) => usedAt(a) - usedAt(b) || Number(a.kind === "image") - Number(b.kind === "image"));

  let total = [...users.keys()].reduce((sum, digest) => sum + (sizes.get(digest) ?? 0), 0);
  const { unusedForMs = Number.POSITIVE_INFINITY, totalBytes = Number.POSITIVE_INFINITY } = policy;
  const expired: Root[] = [];
  for (const root of candidates) {
    if (now - usedAt(root) < unusedForMs && total <= totalBytes) break;
    expired.push(root);
    for (const digest of new Set(root.digests)) {
      const left = (users.get(digest) ?? 0) - 1;
      users.set(digest, left);
      if (left === 0) total -= sizes.get(digest) ?? 0;
    }
  }
  return expired;
}
