// What a cluster's gateway and nodes need of the API, to speak it as a server does.
export type { ClusterLink, ClusterNode, RequestClaims } from "./control/cluster.ts";
export { DOMAIN_HEADER, GATEWAY_HEADERS, MOVED_HEADER, REFUSED_HEADER } from "./control/cluster-headers.ts";
export { type ErrorBody, errorBody, HttpError, movedTo, retryHeaders } from "./control/errors.ts";
export { SignedUrl } from "./envd/access.ts";
export { HttpError as SandboxHttpError } from "./envd/errors.ts";
export { discardBody, inItsTurn, sendJson } from "./envd/http.ts";
export { isForSandbox, routeOf, splitUrl } from "./envd/route.ts";
export { endToEndHeaders, hasBody } from "./proxy/headers.ts";
export { splice, writeHead } from "./proxy/upgrades.ts";
