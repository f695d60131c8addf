// Paths that are resolved below a directory's descriptor, which neither `..` nor a symbolic link can leave.
import type { Argument, Batch, Call, CallOptions } from "./batch.ts";
import type { Owner } from "./directories.ts";
import { GuestError } from "./errors.ts";
import { ERRNO, longs, O, SYS } from "./linux.ts";

export const O_PATH = 0o10000000;
const RESOLVE = { NO_XDEV: 1, NO_MAGICLINKS: 2, NO_SYMLINKS: 4, BENEATH: 8, IN_ROOT: 16 } as const;
export const DEPTH_MAX = 128;

export interface Permissions extends Owner {
  readonly mode: number;
}

export interface OpenOptions extends CallOptions {
  readonly mode?: number;
  readonly resolve?: number;
  /** The open is skipped unless this call succeeded. */
  readonly after?: Call;
}

/** The kernel treats `root` as `/`, for the targets of links too. */
export function openBelow(
  batch: Batch,
  root: Argument,
  path: string | Uint8Array,
  flags: number,
  { mode = 0, resolve = RESOLVE.IN_ROOT | RESOLVE.NO_MAGICLINKS, after, ...options }: OpenOptions = {},
): Call {
  const how = longs(flags | O.CLOEXEC, mode, resolve | RESOLVE.NO_XDEV);
  return batch.call(SYS.openat2, [root, path, how, how.length, after ?? 0], { opens: "for-batch", ...options });
}

export function setPermissions(batch: Batch, fd: Argument, { uid, gid, mode }: Permissions, subject: string): void {
  // In this order, because a new owner clears the set-ID bits.
  batch.call(SYS.fchown, [fd, uid, gid], { subject });
  batch.call(SYS.fchmod, [fd, mode], { subject });
}

/** Gives the call that makes `name` in `parent`. A directory that was there keeps its permissions. */
export function makeDirectoryIn(
  batch: Batch,
  parent: Argument,
  name: string,
  permissions: Permissions,
  options: CallOptions & { readonly subject: string },
): Call {
  const { subject } = options;
  const made = batch.call(SYS.mkdirat, [parent, name, 0o700], options);
  const resolve = RESOLVE.BENEATH | RESOLVE.NO_SYMLINKS;
  setPermissions(
    batch,
    openBelow(batch, parent, name, O.DIRECTORY, { resolve, after: made, subject }),
    permissions,
    subject,
  );
  return made;
}

/** Makes whatever is missing of `path`. */
export function makeDirectoriesBelow(batch: Batch, root: Argument, path: string, permissions: Permissions): void {
  const parts = path.split("/").filter(Boolean);
  if (parts.length > DEPTH_MAX) throw new GuestError("BAD_ARGUMENT", `A path has at most ${DEPTH_MAX} parts.`);
  for (const [index, name] of parts.entries()) {
    const above = `/${parts.slice(0, index).join("/")}`;
    const parent = openBelow(batch, root, above, O_PATH | O.DIRECTORY, { subject: above });
    makeDirectoryIn(batch, parent, name, permissions, { tolerate: ERRNO.EEXIST, subject: path });
  }
}
