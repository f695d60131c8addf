// Names that the server and the client share.

/** The version that the SDKs must be told, since they choose their requests by it. */
export const ENVD_VERSION = "0.6.13";
export const ENVD_PORT = 49983;
export const ACCESS_TOKEN_HEADER = "x-access-token";
export const TRAFFIC_TOKEN_HEADER = "e2b-traffic-access-token";
export const AGENTENV_ID_HEADER = "x-agentenv-sandbox-id";
export const ID_HEADERS: readonly string[] = ["e2b-sandbox-id", AGENTENV_ID_HEADER];
export const PORT_HEADERS: readonly string[] = ["e2b-sandbox-port", "x-agentenv-target-port"];
/** `GET /tcp/<port>` on envd, upgraded to this, becomes a plain connection to that port. */
export const TUNNEL_PROTOCOL = "varve-tcp";
