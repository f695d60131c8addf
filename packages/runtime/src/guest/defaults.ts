import { posix } from "node:path";
import type { Account } from "./accounts.ts";
import { GuestError } from "./errors.ts";

export interface ProcessDefaults {
  readonly env: Readonly<Record<string, string>>;
  /** A name, a uid, `name:group` or `uid:gid`. Empty means `user` if the image has one, else root. */
  readonly user: string;
  /** Empty means the user's home. */
  readonly workingDir: string;
}

const DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/** A login shell's profile replaces PATH, and the template's profile script restores it from this. */
export const SAVED_PATH_VARIABLE = "VARVE_PATH";

/** Empty means the working directory. `~` and relative paths start at the user's home. */
export function resolvePath(path: string, account: Account, defaults: ProcessDefaults): string {
  if (path === "" && defaults.workingDir) return posix.resolve("/", defaults.workingDir);
  return posix.resolve(account.home, path.replace(/^~(?=\/|$)/, "."));
}

export function environmentOf(
  account: Account,
  defaults: ProcessDefaults,
  extra: Readonly<Record<string, string>> = {},
): Record<string, string> & { PATH: string } {
  const identity = { HOME: account.home, USER: account.name, LOGNAME: account.name };
  const env = { PATH: DEFAULT_PATH, ...identity, ...defaults.env, ...extra };
  const bad = Object.keys(env).find((name) => name === "" || name.includes("="));
  if (bad !== undefined) throw new GuestError("BAD_ARGUMENT", `'${bad}' cannot name an environment variable.`);
  return { ...env, [SAVED_PATH_VARIABLE]: env.PATH };
}
