// A request to every route, aimed at one team's objects. A new route needs its line here.
import { made, type Send } from "./support.ts";

export type Belongings = Awaited<ReturnType<typeof belongingsOf>>;

/** Gives a team one of everything. Its build is registered, and not yet started. */
export async function belongingsOf(send: Send, admin: Send) {
  const { sandboxID, envdAccessToken } = await made(send("POST /v2/sandboxes", { templateID: "base", timeout: 3600 }));
  const { snapshotID, team } = await made(send(`POST /sandboxes/${sandboxID}/snapshots`, { name: "kept" }));
  const [{ id: nodeID }] = await made(admin("GET /nodes"));
  const { id: keyID } = await made(admin("POST /varve/keys", { team }));
  const { templateID, buildID } = await made(send("POST /v3/templates", { name: "built" }));
  const upload = new URL((await made(send(`GET /templates/${templateID}/files/abc`))).url);
  const { volumeID, token: volumeToken } = await made(send("POST /volumes", { name: "kept-volume", sizeMB: 128 }));
  return {
    ...{ volumeID, volumeToken },
    ...{ sandboxID, accessToken: envdAccessToken, snapshotID, alias: `${team}/kept` },
    ...{ templateID, buildID, hash: "abc", uploadQuery: upload.search },
    ...{ teamID: team, nodeID, keyID, secretID: "any" },
  };
}

export interface Visit {
  readonly route: string;
  /** The route with its parameters and query. */
  readonly request: string;
  readonly body?: unknown;
  /** What another team's key gets: a status, a list without the objects, or an answer that concerns only itself. */
  readonly expected: number | "hidden" | "own" | "open";
  /** What the owner adds, where a key is not what counts. */
  readonly proof?: { readonly request?: string; readonly body?: unknown; readonly headers?: Record<string, string> };
}

/** In an order in which the owner can make them all. */
export function visitsTo(theirs: Belongings): Visit[] {
  const { sandboxID, snapshotID, alias, templateID, uploadQuery } = theirs;
  const T = "/templates/{templateID}";
  const V = "/volumecontent/{volumeID}";
  const withToken = { headers: { authorization: `Bearer ${theirs.volumeToken}` } };
  const S = "/sandboxes/{sandboxID}";
  const visits: [string, Visit["expected"], unknown?, Visit["proof"]?][] = [
    ["GET /health", "open"],
    ["HEAD /health", "open"],
    ["GET /openapi.json", "open"],

    ["GET /nodes", 403],
    ["GET /nodes/{nodeID}", 403],
    ["GET /metrics", 403],
    ["POST /varve/warm", 403, { template: "base" }],
    ["GET /varve/nodes", 403],
    ["PUT /varve/nodes/{nodeID}/drain", 403],
    ["DELETE /varve/nodes/{nodeID}/drain", 403],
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
    ["GET /varve/templates", "hidden"],
    ["GET /templates", "hidden"],
    ["GET /v2/templates", "hidden"],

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
    [`POST ${S}/volumes`, 404, { name: "kept-volume", path: "/mnt/kept" }],
    [`PUT ${V}/file?path=/a`, 401, "text", withToken],
    [`GET ${V}/file?path=/a`, 401, undefined, withToken],
    [`POST ${V}/dir?path=/b`, 401, undefined, withToken],
    [`GET ${V}/dir?path=/`, 401, undefined, withToken],
    [`GET ${V}/path?path=/a`, 401, undefined, withToken],
    [`PATCH ${V}/path?path=/a`, 401, { mode: 0o600 }, withToken],
    [`DELETE ${V}/path?path=/a`, 401, undefined, withToken],
    [`DELETE ${S}/volumes?path=/mnt/kept`, 404],
    [`POST ${S}/timeout`, 404, { timeout: 600 }],
    [`POST ${S}/refreshes`, 404],
    [`POST ${S}/connect`, 404],
    [`POST /v2${S}/connect`, 404],
    [`POST ${S}/resume`, 404],
    [`POST ${S}/snapshots`, 404],
    [`POST ${S}/pause`, 404],
    [`PUT ${S}/paused-retention`, 404, { pausedRetentionSeconds: null }],
    [`POST ${S}/fork`, 404],
    [`DELETE ${S}`, 404],

    ["GET /volumes", "hidden"],
    ["POST /volumes", "own", { name: "other", sizeMB: 128 }],
    ["POST /v2/sandboxes", 404, { templateID: "base", volumeMounts: [{ name: "kept-volume", path: "/mnt/kept" }] }],
    ["GET /volumes/{volumeID}", 404],
    ["POST /volumes/{volumeID}/release", 403],
    ["DELETE /volumes/{volumeID}", 404],

    ["GET /templates/aliases/{alias}", 404],
    [`GET ${T}`, 404],
    [`GET ${T}/tags`, 404],
    [`GET ${T}/files/{hash}`, 404],
    [`GET ${T}/builds/{buildID}/status`, 404],
    [`GET ${T}/builds/{buildID}/logs`, 404],
    [`POST /v2${T}/builds/{buildID}`, 404, { fromTemplate: "base" }],
    [`POST /varve${T}/builds/{buildID}`, 404, { stages: [{ from: { template: "base" }, steps: [] }] }],
    [`POST /varve${T}/prepare`, 404],
    [`PATCH ${T}`, 404, { public: false }],
    [`PATCH /v2${T}`, 404, { public: false }],
    ["POST /templates/tags", 404, { target: templateID, tags: ["one"] }],
    ["DELETE /templates/tags", 404, { name: templateID, tags: ["one"] }],
    ["POST /v2/templates", 400, { name: "red/next" }],
    ["POST /v3/templates", 400, { name: "red/next" }],
    ["POST /varve/origins", 403, { from: "oci:built" }, { body: { from: "built" } }],
    ["PUT /varve/uploads/{hash}?team=red", 401, "", { request: `PUT /varve/uploads/abc${uploadQuery}` }],
    [`DELETE ${T}`, 404],
  ];
  return visits.map(([line, expected, body, proof]) => {
    const request = line.replace(/\{(\w+)\}/g, (_, name: keyof Belongings) => encodeURIComponent(theirs[name]));
    return { route: line.split("?")[0], request, body, expected, proof };
  });
}
