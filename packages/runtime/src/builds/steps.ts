// What each kind of step does to a stage's settings, and to its disk.
import { posix } from "node:path";
import { RuntimeError } from "../errors.ts";
import { environmentOf } from "../guest/defaults.ts";
import { type Owner, ROOT_OWNER } from "../guest/directories.ts";
import type { Guest, ProcessDefaults } from "../guest/index.ts";
import type { SpawnOptions } from "../guest/spawn.ts";
import { ensureUser, provision } from "./accounts.ts";
import { commandFailed, runCommand } from "./commands.ts";
import type { Entry } from "./copy/entry.ts";
import { isDirectory, writeEntries } from "./copy/writer.ts";
import type { Action, CopyStep, Dialect, RunStep } from "./plan.ts";
import { checkVariables, expandVariables } from "./variables.ts";

/** It is no part of the disk. */
const SCRIPT_PATH = "/dev/shm/varve-script";

export interface Settings extends ProcessDefaults {
  /** Variables that the template's sandboxes do not get. */
  readonly buildEnv: Readonly<Record<string, string>>;
}

export type DiskAction = Exclude<Action, { type: "env" }> | { readonly type: "provision" };

export interface StepContext {
  readonly dialect: Dialect;
  readonly settings: Settings;
  readonly guest: Guest;
  readonly signal: AbortSignal;
  readonly onLine: (line: string) => void;
  entriesOf(step: CopyStep): AsyncIterable<Entry>;
}

/** Who a command runs as, where, and with what. */
export function spawnOptionsOf(
  dialect: Dialect,
  settings: Settings,
): Required<Pick<SpawnOptions, "env" | "user" | "cwd">> {
  const { env, buildEnv, user, workingDir } = settings;
  const defaults = dialect === "docker" ? { user: "root", cwd: "/" } : { user: "user", cwd: "" };
  const cwd = workingDir ? posix.resolve("/", workingDir) : defaults.cwd;
  return { env: { ...env, ...buildEnv }, user: user || defaults.user, cwd };
}

export function settingsAfter(dialect: Dialect, settings: Settings, action: Action): Settings {
  if (action.type === "user") return { ...settings, user: action.name };
  if (action.type === "workdir")
    return { ...settings, workingDir: posix.resolve("/", settings.workingDir, action.path) };
  if (action.type !== "env") return settings;
  const [env, buildEnv] = [settings.env, settings.buildEnv].map((variables) => new Map(Object.entries(variables)));
  const { user } = spawnOptionsOf(dialect, settings);
  const account = { name: user, home: user === "root" ? "/root" : `/home/${user}`, uid: 0, gid: 0, groups: [] };
  const known = new Map(Object.entries(environmentOf(account, settings, settings.buildEnv)));
  for (const [name, value] of dialect === "docker" ? action.values : expandVariables(action.values, known)) {
    buildEnv.delete(name);
    const lasts = dialect === "docker" || name === "VARVE_INIT";
    (lasts ? env : buildEnv).set(name, value);
  }
  checkVariables([...env, ...buildEnv]);
  return { ...settings, env: Object.fromEntries(env), buildEnv: Object.fromEntries(buildEnv) };
}

/** All that decides what the action writes, or nothing if it cannot write. `settings` are those after it. */
export function inputsOf(dialect: Dialect, settings: Settings, action: DiskAction): unknown {
  const { env, user, cwd } = spawnOptionsOf(dialect, settings);
  switch (action.type) {
    case "provision":
      return [action.type];
    case "user":
      return dialect === "e2b" && !/^(root|user|\d+)(:|$)/.test(action.name) ? [action.type, action.name] : undefined;
    case "workdir":
      return cwd === "/" ? undefined : [action.type, cwd, user];
    case "run":
      return [action.type, action.command, action.script, action.user || user, cwd, { ...action.arguments, ...env }];
    case "copy": {
      const { type, from, sources, destination, owner, mode, keepOwners } = action;
      return [
        type,
        dialect,
        "archive" in from && from.archive,
        sources,
        destination,
        owner,
        mode,
        keepOwners,
        user,
        cwd,
      ];
    }
  }
}

/** Gives warnings that are worth repeating whenever the step's layer is used. */
export async function perform(context: StepContext, action: DiskAction): Promise<string[]> {
  const { guest, dialect, settings, signal, onLine } = context;
  if (action.type === "provision") return provision(guest, { env: settings.env, signal, onLine });
  if (action.type === "run") await run(context, action);
  else if (action.type === "copy") await copy(context, action);
  else if (action.type === "user") await ensureUser(guest, action.name);
  else {
    const { cwd, user } = spawnOptionsOf(dialect, settings);
    await guest.files.makeDirectory(cwd, (await guest.user(user)).account);
    if (!(await isDirectory(guest, cwd)))
      throw new RuntimeError("BAD_REQUEST", `${cwd} is there already, and is no directory.`);
  }
  return [];
}

async function run({ guest, dialect, settings, signal, onLine }: StepContext, step: RunStep): Promise<void> {
  const { env, user, cwd } = spawnOptionsOf(dialect, settings);
  if (step.script !== undefined) {
    await guest.files.write(SCRIPT_PATH, [Buffer.from(step.script)], { owner: ROOT_OWNER });
    await guest.files.setMode(SCRIPT_PATH, 0o755);
  }
  // As with Docker, an earlier step may have removed it.
  if (cwd) await guest.files.makeDirectory(cwd, (await guest.user(step.user || user)).account);
  const command = step.script === undefined ? step.command : [SCRIPT_PATH];
  const options = { env: { ...step.arguments, ...env }, user: step.user || user, cwd, signal, onLine };
  const outcome = await runCommand(guest, command, options);
  if (outcome.exitCode === 0) return;
  const hint = outcome.exitCode === 137 ? ", as it does when the machine runs out of memory" : "";
  throw commandFailed(`The command exited with ${outcome.exitCode}${hint}`, outcome);
}

async function copy(context: StepContext, step: CopyStep): Promise<void> {
  const { guest, dialect, settings } = context;
  const { user, cwd } = spawnOptionsOf(dialect, settings);
  const base = cwd || (await guest.user(user)).account.home;
  const endsInSlash = /(^|\/)\.{0,2}$/.test(step.destination);
  const destination = posix.resolve(base, step.destination) + (endsInSlash ? "/" : "");
  await writeEntries(guest, context.entriesOf(step), {
    destination,
    owner: await ownerOf(context, step),
    mode: step.mode,
  });
}

async function ownerOf({ guest, dialect, settings }: StepContext, step: CopyStep): Promise<Owner | undefined> {
  if (step.owner && /^\d{1,9}$/.test(step.owner)) return { uid: Number(step.owner), gid: Number(step.owner) };
  if (step.owner) return (await guest.user(step.owner)).account;
  if (dialect === "e2b") return (await guest.user(spawnOptionsOf(dialect, settings).user)).account;
  return step.keepOwners || "stage" in step.from ? undefined : ROOT_OWNER;
}
