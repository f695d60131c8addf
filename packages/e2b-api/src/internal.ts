// For Varve's own packages, which name this one's exact version. It is no public interface, and changes without notice.
export type { ClusterLink, ClusterNode, RequestClaims } from "./control/cluster.ts";
export {
  DOMAIN_HEADER,
  GATEWAY_HEADERS,
  MOVED_HEADER,
  REFUSED_HEADER,
  TOKEN_HEADER,
} from "./control/cluster-headers.ts";
export { errorBody, HttpError, movedTo, retryHeaders } from "./control/errors.ts";
export { SignedUrl } from "./envd/access.ts";
export { SandboxHttpError } from "./envd/errors.ts";
export { discardBody } from "./envd/http.ts";
export { isForSandbox, routeOf, splitUrl } from "./envd/route.ts";
export { callerOf } from "./keys/authenticate.ts";
export { FileKeyStore } from "./keys/file-store.ts";
export { Keyring, recordOfServerKey } from "./keys/keyring.ts";
export { meaningsOf } from "./keys/names.ts";
export { type KeyRecord, type KeyStore, keyRecordSchema, quotaSchema } from "./keys/store.ts";
export { endToEndHeaders, hasBody } from "./proxy/headers.ts";
export { splice, writeHead } from "./proxy/upgrades.ts";
export type { Front } from "./server.ts";
