import type { IncomingHttpHeaders } from "node:http";
import type { Api } from "../control/api.ts";
import { HttpError } from "../control/errors.ts";
import { type Caller, teamName } from "./caller.ts";
import type { Keyring } from "./keyring.ts";

/** Fails with 400, 401 or 403. */
export async function callerOf(headers: IncomingHttpHeaders, keyring: Keyring): Promise<Caller> {
  // E2B's operators send theirs under the second name.
  const key = headers["x-api-key"] ?? headers["x-admin-token"];
  const holder = typeof key === "string" ? await keyring.latestCallerOf(key) : undefined;
  if (!holder) {
    const fault = key === undefined ? "The request has no API key" : "The API key is wrong. It may have been revoked";
    const mend = "Set E2B_API_KEY, or VARVE_API_KEY for the CLI, to a key from 'varve serve' or 'varve key create'.";
    throw new HttpError(401, `${fault}. ${mend}`);
  }
  const named = headers["x-team-id"];
  if (named === undefined) return holder;
  if (!holder.admin && named !== holder.team) {
    throw new HttpError(403, "X-Team-ID: only an admin key can act as another team.");
  }
  const { data: team, error } = teamName.safeParse(named);
  if (error) throw new HttpError(400, `X-Team-ID: ${error.issues[0].message}`);
  return { team, admin: false };
}

/** Guards every later route that does not say otherwise, before any of its body is read. */
export function requireKeys(api: Api, keyring: Keyring): void {
  api.decorateRequest("caller");
  api.addHook("onRequest", async (request) => {
    const { access = "team" } = request.routeOptions.config;
    if (access === "open" || access === "token") return;
    request.caller = await callerOf(request.headers, keyring);
    if (access === "admin" && !request.caller.admin) throw new HttpError(403, "This needs an admin key.");
  });
}
