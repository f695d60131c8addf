// Where each route of the API goes. A test holds this table against a node's OpenAPI document.

export type Destination =
  /** The gateway answers. */
  | "here"
  /** It means something only at one node's own address. */
  | "nowhere"
  /** Every node gives the same answer, or names the node that can. */
  | "any"
  /** The sandbox's owner. */
  | "sandbox"
  /** The same, but a paused one goes where the scheduler says. */
  | "resume"
  /** Where the scheduler says, for a sandbox or for a build's machine. */
  | "create"
  | "build"
  /** The node that has the snapshot while it is not published, and otherwise any. */
  | "snapshot"
  /** The node that writes the volume. */
  | "volume"
  /** The node in the path. */
  | "node"
  /** All nodes, whose answers are merged. */
  | Merge
  | "gc"
  | "df";

export type Merge = "sandboxes" | "sandbox-page" | "metrics" | "nodes" | "teams";

/** What a request may write that other nodes must know of before its client is answered. */
export type Change = "names" | "snapshot" | "build" | "job" | "key" | "quota";

const S = "/sandboxes/{sandboxID}";
const T = "/templates/{templateID}";
const V = "/volumecontent/{volumeID}";

type Decision = readonly [routes: readonly string[], destination: Destination, change?: Change];

const DECISIONS: readonly Decision[] = [
  [["GET /health", "HEAD /health"], "here"],
  [["GET /metrics"], "nowhere"],
  [["GET /openapi.json"], "any"],

  [["POST /sandboxes", "POST /v2/sandboxes", "POST /sandboxes-cold"], "create"],
  [[`POST ${S}/connect`, `POST /v2${S}/connect`, `POST ${S}/resume`], "resume"],
  [[`GET ${S}`, `DELETE ${S}`, `POST ${S}/pause`, `POST ${S}/fork`], "sandbox"],
  [[`POST ${S}/timeout`, `POST ${S}/refreshes`, `PUT ${S}/paused-retention`, `PUT ${S}/network`], "sandbox"],
  [[`GET ${S}/custom-extension-params`, `PATCH ${S}/custom-extension-params`], "sandbox"],
  [[`GET ${S}/metrics`, `GET ${S}/logs`, `GET /v2${S}/logs`], "sandbox"],
  [[`POST ${S}/volumes`, `DELETE ${S}/volumes`], "sandbox"],
  [[`POST ${S}/snapshots`], "sandbox", "snapshot"],
  [["GET /sandboxes"], "sandboxes"],
  [["GET /v2/sandboxes"], "sandbox-page"],
  [["GET /sandboxes/metrics"], "metrics"],

  [["GET /snapshots", "GET /varve/templates"], "any"],
  [["GET /snapshots/{snapshotID}"], "snapshot"],
  [[`DELETE ${T}`], "snapshot", "names"],
  [["GET /templates", "GET /v2/templates", `GET ${T}`, `GET ${T}/tags`, "GET /templates/aliases/{alias}"], "any"],
  [[`PATCH ${T}`, `PATCH /v2${T}`, "POST /templates/tags", "DELETE /templates/tags"], "any", "names"],
  [[`POST /varve${T}/prepare`], "any", "names"],
  [["POST /varve/export", "POST /varve/diff", "POST /varve/origins", "POST /varve/warm"], "any"],
  [["POST /varve/pull"], "build", "job"],
  [["POST /v2/templates", "POST /v3/templates", `GET ${T}/builds/{buildID}/logs`], "any"],
  [[`POST /v2${T}/builds/{buildID}`, `POST /varve${T}/builds/{buildID}`], "build"],
  [[`GET ${T}/builds/{buildID}/status`], "any", "build"],
  [[`GET ${T}/files/{hash}`, "PUT /varve/uploads/{hash}"], "any"],

  [["POST /volumes", "GET /volumes", "GET /volumes/{volumeID}"], "any"],
  [["DELETE /volumes/{volumeID}"], "volume"],
  [["POST /volumes/{volumeID}/release"], "any"],
  [[`GET ${V}/path`, `PATCH ${V}/path`, `DELETE ${V}/path`, `GET ${V}/dir`, `POST ${V}/dir`], "volume"],
  [[`GET ${V}/file`, `PUT ${V}/file`], "volume"],

  [["GET /varve/keys"], "any"],
  [["POST /varve/keys", "DELETE /varve/keys/{keyID}"], "any", "key"],
  [["PATCH /varve/teams/{teamID}/quota"], "any", "quota"],
  [["GET /varve/teams"], "teams"],
  [["GET /nodes"], "nodes"],
  [["GET /nodes/{nodeID}"], "node"],
  [["GET /varve/nodes", "PUT /varve/nodes/{nodeID}/drain", "DELETE /varve/nodes/{nodeID}/drain"], "any"],
  [["POST /varve/gc"], "gc"],
  [["POST /varve/df"], "df"],

  [["GET /secrets", "POST /secrets"], "any"],
  [["GET /secrets/{secretID}", "POST /secrets/{secretID}", "DELETE /secrets/{secretID}"], "any"],
];

export interface Route {
  /** `METHOD /path/{parameter}` */
  readonly name: string;
  readonly destination: Destination;
  readonly change?: Change;
}

export interface Match extends Route {
  readonly parameters: Readonly<Record<string, string>>;
}

export const ROUTES: readonly Route[] = DECISIONS.flatMap(([names, destination, change]) =>
  names.map((name) => ({ name, destination, change })),
);

/** As on a node, a fixed part comes before a parameter. `{` sorts after all that a fixed part has. */
const PATTERNS = Map.groupBy(
  ROUTES.toSorted((a, b) => (a.name < b.name ? -1 : 1)).map((route) => ({ route, parts: route.name.split("/") })),
  ({ parts }) => `${parts[0]}${parts.length}`,
);

function decoded(part: string): string {
  try {
    return decodeURIComponent(part);
  } catch {
    // The node says what is wrong with it.
    return part;
  }
}

export function matchRoute(method: string, url: string): Match | undefined {
  const given = `${method} ${url.split("?", 1)[0]}`.split("/").map(decoded);
  const found = PATTERNS.get(`${given[0]}${given.length}`)?.find(({ parts }) =>
    parts.every((part, index) => part.startsWith("{") || part === given[index]),
  );
  if (!found) return undefined;
  const named = found.parts.flatMap((part, index) => (part.startsWith("{") ? [[part.slice(1, -1), given[index]]] : []));
  return { ...found.route, parameters: Object.fromEntries(named) };
}
