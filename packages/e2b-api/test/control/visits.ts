// A request to every route, aimed at one team's objects. A new route needs its line here.
import { made, type Send } from "./support.ts";

export type Belongings = Awaited<ReturnType<typeof belongingsOf>>;

/** Gives a team one of everything. */
export async function belongingsOf(send: Send, admin: Send) {
  const { sandboxID, envdAccessToken } = await made(send("POST /v2/sandboxes", { templateID: "base", timeout: 3600 }));
  const { snapshotID, team } = await made(send(`POST /sandboxes/${sandboxID}/snapshots`, { name: "kept" }));
  const [{ id: nodeID }] = await made(admin("GET /nodes"));
  const { id: keyID } = await made(admin("POST /varve/keys", { team }));
  const [alias, teamID, accessToken] = [`${team}/kept`, team, envdAccessToken];
  return { sandboxID, accessToken, snapshotID, templateID: snapshotID, alias, teamID, nodeID, keyID, secretID: "any" };
}

export interface Visit {
  readonly route: string;
  /** The route with its parameters and query. */
  readonly request: string;
  readonly body?: unknown;
  /** What another team's key gets: a status, a list without the objects, or an answer that concerns only itself. */
  readonly expected: number | "hidden" | "own" | "open";
  /** What the owner adds, where a key is not what counts. */
  readonly proof?: { readonly request?: string; readonly headers?: Record<string, string> };
}

/** In an order in which the owner can make them all. */
export function visitsTo(theirs: Belongings): Visit[] {
  const { sandboxID, snapshotID, alias } = theirs;
  const S = "/sandboxes/{sandboxID}";
  const visits: [string, Visit["expected"], unknown?, Visit["proof"]?][] = [
    ["GET /health", "open"],
    ["HEAD /health", "open"],
    ["GET /openapi.json", "open"],

    ["GET /nodes", 403],
    ["GET /nodes/{nodeID}", 403],
    ["GET /varve/keys", 403],
    ["POST /varve/keys", 403, { admin: true }],
    ["DELETE /varve/keys/{keyID}", 403],
    ["PATCH /varve/teams/{teamID}/quota", 403, {}],
    ["POST /varve/gc", 403, { dryRun: true }],
    ["POST /varve/df", 403],
    ["GET /varve/teams", "own"],

    ["GET /secrets", 400],
    ["POST /secrets", 400],
    ["GET /secrets/{secretID}", 400],
    ["POST /secrets/{secretID}", 400],
    ["DELETE /secrets/{secretID}", 400],

    ["GET /sandboxes", "hidden"],
    ["GET /v2/sandboxes", "hidden"],
    [`GET /v2/sandboxes?idPrefix=${sandboxID}`, "hidden"],
    [`GET /sandboxes/metrics?sandbox_ids=${sandboxID}`, "hidden"],
    ["GET /snapshots", "hidden"],
    [`GET /snapshots?name=${alias}`, "hidden"],
    [`GET /snapshots?name=${snapshotID}&sandboxID=${sandboxID}`, "hidden"],
    ["GET /varve/templates", "own"],

    ["POST /sandboxes", 404, { templateID: snapshotID }],
    ["POST /v2/sandboxes", 404, { templateID: alias }],
    ["POST /sandboxes-cold", 400, {}],
    ["POST /varve/pull", 400, { image: "oci:/nonexistent", name: alias }],
    ["POST /varve/export", 404, { snapshot: snapshotID, destination: "oci:/nonexistent" }],
    ["POST /varve/diff", 404, { from: snapshotID, to: snapshotID }],
    ["GET /snapshots/{snapshotID}", 404],

    [`GET ${S}`, 404],
    [`GET ${S}/metrics`, 404],
    [`GET ${S}/logs`, 404],
    [`GET /v2${S}/logs`, 404],
    [`GET ${S}/custom-extension-params`, 404],
    [`PATCH ${S}/custom-extension-params`, 404, {}],
    [`PUT ${S}/network`, 404, {}],
    [`POST ${S}/timeout`, 404, { timeout: 600 }],
    [`POST ${S}/refreshes`, 404],
    [`POST ${S}/connect`, 404],
    [`POST /v2${S}/connect`, 404],
    [`POST ${S}/resume`, 404],
    [`POST ${S}/pause`, 404],
    [`POST ${S}/fork`, 404],
    [`POST ${S}/snapshots`, 404],
    [`DELETE ${S}`, 404],

    ["GET /templates/aliases/{alias}", 404],
    ["DELETE /templates/{templateID}", 404],
  ];
  return visits.map(([line, expected, body, proof]) => {
    const request = line.replace(/\{(\w+)\}/g, (_, name: keyof Belongings) => encodeURIComponent(theirs[name]));
    return { route: line.split("?")[0], request, body, expected, proof };
  });
}
