import { posix } from "node:path";
import { Problem } from "../control/conditions.ts";
import type { Mount } from "../varve/volumes.ts";

export interface VolumeSetSpec {
  readonly mounts: readonly {
    readonly mountPath: string;
    readonly volume?: string;
    readonly subPath?: string;
    readonly readOnly?: boolean;
  }[];
  readonly claimPolicy?: "AnyPath" | "FixedPaths" | "Disallowed";
}

/** A claim's entry takes the place of the template's at the same path. */
export function wantedMounts(template: VolumeSetSpec | undefined, claim: VolumeSetSpec | undefined): Mount[] {
  const byPath = new Map(template?.mounts.map((entry) => [entry.mountPath, entry]));
  const policy = template?.claimPolicy ?? "AnyPath";
  for (const entry of claim?.mounts ?? []) {
    if (policy === "Disallowed" || (policy === "FixedPaths" && !byPath.has(entry.mountPath))) {
      const message = `A claim may not mount at ${entry.mountPath}: the claimPolicy of its template's set is ${policy}.`;
      throw new Problem("MountNotAllowed", message);
    }
    byPath.set(entry.mountPath, entry);
  }
  return [...byPath.values()].flatMap(({ volume: name, mountPath: path, subPath, readOnly }) =>
    name === undefined ? [] : { name, path, subPath, readOnly },
  );
}

const isSame = (a: Mount, b: Mount): boolean =>
  a.path === b.path && a.name === b.name && a.subPath === b.subPath && !a.readOnly === !b.readOnly;
const isInside = (inner: Mount, outer: Mount): boolean => inner.path.startsWith(`${outer.path}/`);

/** The container's files are written after the mounts, and a Secret must not end up in a volume that outlives it. */
export function checkNothingCovered(mounts: readonly Mount[], containerPaths: readonly string[]): void {
  for (const { path } of mounts) {
    const covered = containerPaths.find((other) => posix.normalize(`${other}/`).startsWith(`${path}/`));
    if (covered) throw new Problem("MountNotAllowed", `A volume at ${path} would cover the container's ${covered}.`);
  }
}

/** Those that lie inside another, the deepest first. */
export const innerOf = (mounts: readonly Mount[]): Mount[] =>
  mounts.filter((one) => mounts.some((other) => isInside(one, other))).sort((a, b) => b.path.length - a.path.length);

/** The steps from `present` to `wanted`, in an order that Varve takes. What need not move stays, with its open files. */
export function planMounts(present: readonly Mount[], wanted: readonly Mount[]): { unmount: Mount[]; mount: Mount[] } {
  let kept = present.filter((one) => wanted.some((other) => isSame(one, other)));
  for (;;) {
    const unmount = present.filter((one) => !kept.includes(one));
    const mount = wanted.filter((one) => !kept.some((other) => isSame(one, other)));
    // A volume's first mount decides whether the sandbox may write it.
    const barsWriting = ({ name }: Mount): boolean =>
      mount.some((other) => other.name === name && !other.readOnly) &&
      present.every((other) => other.name !== name || other.readOnly);
    const staying = kept.filter((one) => !barsWriting(one) && ![...unmount, ...mount].some((it) => isInside(one, it)));
    if (staying.length === kept.length)
      return { unmount: unmount.sort((a, b) => b.path.length - a.path.length), mount: inOrder(mount) };
    kept = staying;
  }
}

/** Outer mounts first, and among those that are free to go, a volume's writable ones before its others. */
function inOrder(mounts: readonly Mount[]): Mount[] {
  const free = mounts.filter((one) => !mounts.some((other) => isInside(one, other)));
  const mayGo = ({ name, readOnly }: Mount): boolean =>
    !readOnly || !mounts.some((other) => other.name === name && !other.readOnly);
  const next = free.find(mayGo) ?? free.at(0);
  return next ? [next, ...inOrder(mounts.filter((one) => one !== next))] : [];
}
