// A team's template is stored as `team/name`, and one of the default team as plain `name`.
import { type Library, RuntimeError, type SnapshotInfo } from "@varve/runtime";
import { HttpError } from "../control/errors.ts";
import { type Caller, DEFAULT_TEAM, owns, teamName } from "./caller.ts";

function split(reference: string): { namespace?: string; name: string } {
  const slash = reference.indexOf("/");
  return slash < 0
    ? { name: reference }
    : { namespace: reference.slice(0, slash).toLowerCase(), name: reference.slice(slash + 1) };
}

const stored = (team: string, name: string): string =>
  team === DEFAULT_TEAM && !name.includes("/") ? name : `${team}/${name}`;

/** The stored form of a name that a team gives to a template or snapshot. The runtime checks its spelling. */
function qualifyName(team: string, given: string): string {
  const { namespace = team, name } = split(given);
  if (namespace === team) return stored(team, name);
  throw new HttpError(400, `name: its namespace must be the team's own, "${team}". Leave it out.`);
}

/** As `qualifyName`, but only an admin may replace a built-in template, which every team uses. */
export function claimName(library: Library, caller: Caller, team: string, given: string): string {
  const name = qualifyName(team, given);
  if (caller.admin || !library.isOffered(name.split(":")[0])) return name;
  throw new HttpError(403, `name: every team uses "${name}", so only an admin key may replace it.`);
}

/** The team that gets a new template. An admin gives one to a team by using its namespace. */
export function teamOfName({ team, admin }: Caller, given: string): string {
  const { namespace = team } = split(given);
  return admin && teamName.safeParse(namespace).success ? namespace : team;
}

/** The stored names and IDs that a reference may mean to a caller, the team's own first. */
export function meaningsOf({ team }: Caller, reference: string): string[] {
  const { namespace, name } = split(reference);
  return namespace === undefined ? [...new Set([stored(team, name), name])] : [stored(namespace, name)];
}

/** Built-in templates are public. */
export function mayUse(
  caller: Caller,
  template: { readonly id: string; readonly team?: string; readonly public?: boolean },
): boolean {
  return owns(caller, template) || template.public === true;
}

export function templateNotFound(reference: string): RuntimeError {
  return new RuntimeError(
    "SNAPSHOT_NOT_FOUND",
    `The template or snapshot ${JSON.stringify(reference.slice(0, 200))} was not found. See 'varve template ls' and 'varve snapshot ls', or make one with 'varve pull'.`,
  );
}

/** Asks the repository only when the records have nothing, or every start of a built-in template would. */
async function lookUp(library: Library, caller: Caller, reference: string): Promise<SnapshotInfo | undefined> {
  const meanings = meaningsOf(caller, reference);
  const known = meanings.map((meaning) => library.known(meaning)).find((one) => one && mayUse(caller, one));
  if (known) return known;
  for (const meaning of meanings) {
    try {
      return await library.get(meaning);
    } catch (error) {
      if (!(error instanceof RuntimeError && error.code === "SNAPSHOT_NOT_FOUND")) throw error;
    }
  }
  return undefined;
}

/** A template or snapshot that the caller may read and start from. Another team's is not found. */
export async function usableTemplate(library: Library, caller: Caller, reference: string): Promise<SnapshotInfo> {
  const template = await lookUp(library, caller, reference);
  if (template && mayUse(caller, template)) return template;
  throw templateNotFound(reference);
}

/** One that the caller may also change and delete. */
export async function ownTemplate(library: Library, caller: Caller, reference: string): Promise<SnapshotInfo> {
  const template = await usableTemplate(library, caller, reference);
  if (owns(caller, template)) return template;
  throw new HttpError(403, `The template ${template.id} is public, and only its team or an admin can change it.`);
}

/** What to ask the runtime to start from: an ID, or the name of a built-in template that is not made yet. */
export async function startingPoint(library: Library, caller: Caller, reference: string): Promise<string> {
  const template = await lookUp(library, caller, reference);
  if (template ? !mayUse(caller, template) : !library.isOffered(reference)) throw templateNotFound(reference);
  return template?.id ?? reference;
}
