// Which drives and mounts a machine may have.
import { posix } from "node:path";
import { BAYS } from "@varve/ublk";
import type { Content, Drive, Mount } from "../content.ts";
import { RuntimeError } from "../errors.ts";

/** Bay 1 is the system drive's. */
export const USER_BAYS: readonly number[] = Array.from({ length: BAYS - 1 }, (_, index) => index + 2);
const MOUNTS_MAX = 64;
const PATH_BYTES_MAX = 1024;
const PATH_PARTS_MAX = 64;
/** The agent needs these, and the kernel's own file systems below them. */
const RESERVED = /^\/((proc|sys|dev|run\/varve|run\/varve-drives)(\/|$)|run$|$)/;

export type NewDrive = Omit<Drive, "bay">;

function checkedPath(path: string, what: string): string {
  const parts = path.split("/").filter((part) => part !== "" && part !== ".");
  const isTooLong = Buffer.byteLength(path) > PATH_BYTES_MAX || parts.length > PATH_PARTS_MAX;
  if (!isTooLong && !path.includes("\0") && !parts.includes("..")) return parts.join("/");
  const limits = `at most ${PATH_BYTES_MAX} bytes and ${PATH_PARTS_MAX} parts, with no '..' or NUL`;
  throw new RuntimeError("BAD_REQUEST", `${what} must have ${limits}.`);
}

/** Gives the mount with its paths in their plainest form. */
export function checkedMount({ path, subPath = "", readOnly }: Mount): Mount {
  const plain = `/${checkedPath(path, "A mount's path")}`;
  if (!posix.isAbsolute(path) || RESERVED.test(plain)) {
    const mend = "Give an absolute path outside /proc, /sys, /dev and /run/varve, and not / or /run.";
    throw new RuntimeError("BAD_REQUEST", `Nothing can be mounted at ${JSON.stringify(path)}. ${mend}`);
  }
  return {
    path: plain,
    subPath: checkedPath(subPath, "A mount's subPath") || undefined,
    readOnly: readOnly || undefined,
  };
}

/** A parent's mount comes before its children's, which it would hide. */
export const byDepth = (a: { path: string }, b: { path: string }): number => a.path.length - b.path.length;

export function checkRoomFor(path: string, taken: readonly { readonly path: string }[]): void {
  const hidden = taken.find((other) => other.path === path || other.path.startsWith(`${path}/`));
  if (hidden)
    throw new RuntimeError("CONFLICT", `Something is mounted at ${hidden.path}. Unmount it, or choose another path.`);
  if (taken.length >= MOUNTS_MAX) throw new RuntimeError("BAD_REQUEST", `A sandbox has at most ${MOUNTS_MAX} mounts.`);
}

export function mountInUse(path: string, cause: unknown): RuntimeError {
  const mend = "End what has a file or a working directory there, or unmount it with force.";
  return new RuntimeError("CONFLICT", `${path} is in use. ${mend}`, { cause });
}

export function tooManyDrives(): RuntimeError {
  return new RuntimeError("BAD_REQUEST", `A sandbox has at most ${USER_BAYS.length} drives and volumes.`);
}

/** Adds drives to content that is yet to boot. */
export function withDrives(content: Content, added: readonly NewDrive[]): Content {
  const present = content.drives ?? [];
  const free = USER_BAYS.filter((bay) => !present.some((drive) => drive.bay === bay));
  if (added.length > free.length) throw tooManyDrives();
  const drives = added.map((drive, index) => ({ ...drive, bay: free[index], mounts: drive.mounts.map(checkedMount) }));
  const taken = present.flatMap((drive) => drive.mounts);
  for (const mount of drives.flatMap((drive) => drive.mounts).sort(byDepth)) {
    if (taken.some(({ path }) => path === mount.path)) {
      throw new RuntimeError("BAD_REQUEST", `Two drives are mounted at ${mount.path}. Give each its own path.`);
    }
    checkRoomFor(mount.path, taken);
    taken.push(mount);
  }
  return { ...content, drives: [...present, ...drives] };
}
