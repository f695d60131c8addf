import { DEFAULT_TEAM } from "@varve/runtime/internal";
import { z } from "zod";

export { DEFAULT_TEAM };

/** A team's name is also the namespace of its templates. */
export const teamName = z
  .string()
  .regex(/^[a-z0-9][a-z0-9_-]{0,62}$/, 'a team\'s name has 1 to 63 of a-z, 0-9, "-" and "_"');

/** Who sent a request. What it makes belongs to its team. */
export interface Caller {
  readonly team: string;
  /** Sees every team's objects, and may use the server's files and registry logins. */
  readonly admin: boolean;
}

/** Whether the caller may see and change an object. One of no team is the server's own. */
export function owns(caller: Caller, object: { readonly id: string; readonly team?: string }): boolean {
  return caller.admin || object.team === caller.team;
}

/** The `team` filter for the caller's lists. */
export function teamFilter(caller: Caller): string | undefined {
  return caller.admin ? undefined : caller.team;
}
