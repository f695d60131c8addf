// How to run rclone as the NFS server of one export.

import { chmodSync, chownSync, existsSync, mkdirSync, renameSync, statSync, writeFileSync } from "node:fs";
import { readdir, readFile, rm } from "node:fs/promises";
import { join, posix } from "node:path";
import { ifExists } from "@varve/native/portable";
import { RuntimeError } from "../errors.ts";
import { defaultCacheDirectory } from "../host/cache.ts";
import { namesIn } from "../host/files.ts";
import { newId } from "../ids.ts";
import type { Location } from "./options.ts";

/** A part of a workspace, as some guests may use it. One process serves each, so that it is the host that enforces this. */
export interface Export {
  readonly location: Location;
  readonly subPath: string;
  readonly readOnly: boolean;
}

export interface Command {
  readonly argv: readonly string[];
  readonly env: NodeJS.ProcessEnv;
  /** It runs in a network namespace of its own, whose loopback is down. */
  readonly isolated: boolean;
}

/** How long rclone keeps a directory's listing. */
export const LISTING_MS = 1000;

/** Within rclone's cache: its records of the files that guests wrote, and its copies of them. */
const COPIES = ["vfsMeta", "vfs"];
const DISCARDED = "discarded-";

const SERVE = [
  ["serve", "nfs", "--config", ""],
  // Handles that are kept on disk outlast the process, and so the guests' mounts do.
  ["--nfs-cache-type", "disk"],
  ["--vfs-cache-mode", "writes", "--vfs-write-back", "1s", "--vfs-cache-max-age", "1m"],
  ["--dir-cache-time", `${LISTING_MS}ms`],
  // Guests' links are stored as plain files, which nothing on the host will follow.
  ["--vfs-links", "--skip-links", "--poll-interval", "0"],
  ["--uid", "1000", "--gid", "1000", "--umask", "0", "--file-perms", "0777", "--dir-perms", "0777"],
].flat();

/**
 * The shell stays as process 1 of its namespace, because its death ends rclone even after a change of user. It lets go of
 * the host's mounts, since a copy of one would keep its device busy after the host has unmounted it.
 */
const CONFINE = `set -e
root=$1 program=$2 directory=$3 options=$4 owner=$5; shift 5
mount --bind "$root" "$root"
mount --bind -o ro "$program" "$root/rclone"
for system in /usr /lib /lib64; do mount --bind -o ro $system "$root$system"; done
mount --bind -o "$options" "$directory" "$root/workspace"
mount -t proc proc "$root/proc"
cd "$root"
pivot_root . host
umount --no-mtab --lazy /host /proc
chroot --userspec="$owner" --groups= / /rclone "$@"
exit`;

/**
 * rclone rewrites a file's record in place at each request, and forgets the file's unsent writes if it dies meanwhile.
 * So it gets a moment to finish once its server is gone, in which its output still has a reader. The next one waits.
 */
const LINGER = `exec 9>>"$1"; shift
flock 9
trap 'sleep 0.5; exit' TERM
setpriv --pdeathsig KILL "$@" 2>&1 | { cat >&2; cat >/dev/null; } &
wait`;

/** Set-up's own comes first, because Debian's cannot serve NFS. */
export function findRclone(): string {
  const directories = [join(defaultCacheDirectory(), "tools", "bin"), ...(process.env.PATH ?? "").split(":")];
  const found = directories
    .filter(Boolean)
    .map((directory) => join(directory, "rclone"))
    .find(existsSync);
  if (found) return found;
  const mend = "Put release 1.73 or later on the PATH, as from conda-forge.";
  throw new RuntimeError("HOST_UNFIT", `Shared workspaces need rclone. ${mend}`);
}

/**
 * rclone sees nothing but the directory, its cache and the system's /usr, follows no link there, and runs as the
 * directory's owner. NFS has no password, so it gets a network that nobody else can reach.
 */
function directoryCommand(folder: string, directory: string, { subPath, readOnly }: Export, flags: string[]): Command {
  const { uid, gid } = statSync(directory);
  for (const name of ["workspace", "cache", "host", "proc", "usr", "lib", "lib64"])
    mkdirSync(join(folder, name), { recursive: true });
  chmodSync(folder, 0o755);
  chownSync(join(folder, "cache"), uid, gid);
  writeFileSync(join(folder, "rclone"), "");
  const options = `nosymfollow,nosuid,nodev,noexec${readOnly ? ",ro" : ""}`;
  const unshare = ["unshare", "--mount", "--propagation", "slave", "--pid", "--kill-child"];
  const confine = ["sh", "-c", CONFINE, "sh", folder, findRclone(), directory, options, `${uid}:${gid}`];
  const place = ["--addr", "0.0.0.0:0", "--cache-dir", "/cache", posix.join("/workspace", subPath)];
  const env = { PATH: `${process.env.PATH}:/usr/bin:/usr/sbin:/sbin`, HOME: "/", TMPDIR: "/cache" };
  return { argv: [...unshare, ...confine, ...flags, ...place], env, isolated: true };
}

/** `folder` is the export's own. The process ends just after this one, or after SIGTERM. */
export function rcloneCommand(folder: string, served: Export): Command {
  const { location, subPath, readOnly } = served;
  const flags = readOnly ? [...SERVE, "--read-only"] : SERVE;
  const tie = ["setpriv", "--pdeathsig", "TERM", "--no-new-privs"];
  const linger = ["sh", "-c", LINGER, "sh", join(folder, "lock")];
  if ("directory" in location) {
    const command = directoryCommand(folder, location.directory, served, flags);
    return { ...command, argv: [...tie, "unshare", "--net", ...linger, ...command.argv] };
  }
  const { bucket, prefix, endpoint, region } = location;
  const remote = {
    TYPE: "s3",
    PROVIDER: endpoint ? "Other" : "AWS",
    ENV_AUTH: "true",
    ENDPOINT: endpoint,
    REGION: region,
  };
  const settings = { ...remote, NO_CHECK_BUCKET: "true", DIRECTORY_MARKERS: "true" };
  const variables = Object.entries(settings).map(([name, value]) => [`RCLONE_CONFIG_WORKSPACE_${name}`, value]);
  const place = [
    "--addr",
    "127.0.0.1:0",
    "--cache-dir",
    join(folder, "cache"),
    "--use-server-modtime",
    `workspace:${posix.join(bucket, prefix, subPath)}`,
  ];
  return {
    argv: [...tie, ...linger, findRclone(), ...flags, ...place],
    env: { ...process.env, ...Object.fromEntries(variables) },
    isolated: false,
  };
}

/** Whether guests have written what only the cache has yet. rclone takes that up again when it starts. */
export async function hasPendingUploads(folder: string): Promise<boolean> {
  const entries = await ifExists(readdir(join(folder, "cache", "vfsMeta"), { recursive: true, withFileTypes: true }));
  for (const entry of entries ?? []) {
    const text = entry.isFile() ? await ifExists(readFile(join(entry.parentPath, entry.name), "utf8")) : undefined;
    if (text !== undefined && !/"Dirty":\s*false/.test(text)) return true;
  }
  return false;
}

export function hasCopies(folder: string): boolean {
  return COPIES.some((name) => existsSync(join(folder, "cache", name)));
}

/** Only a running rclone expires its copies. They are out of the next one's way before this first waits. */
export async function discardCopies(folder: string): Promise<void> {
  for (const name of COPIES) {
    const path = join(folder, "cache", name);
    if (existsSync(path)) renameSync(path, join(folder, DISCARDED + newId()));
  }
  for (const name of await namesIn(folder)) {
    if (name.startsWith(DISCARDED)) await rm(join(folder, name), { recursive: true, force: true });
  }
}
