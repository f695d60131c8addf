// The headers in which a gateway and a node speak to each other about a client's request.

/** With 421: the ID of the node to ask, or `unknown`. */
export const MOVED_HEADER = "x-varve-moved";
/** The error's code, where this node has done nothing and another may do better. */
export const REFUSED_HEADER = "x-varve-refused";
export const TOKEN_HEADER = "x-varve-cluster-token";
/** The gateway's, under which clients reach sandboxes' ports. It counts only beside the token. */
export const DOMAIN_HEADER = "x-varve-domain";
/** Neither a client may send these through a gateway, nor a guest receive them. */
export const GATEWAY_HEADERS: readonly string[] = [TOKEN_HEADER, DOMAIN_HEADER];

const PECULIAR_TO_A_NODE = new Set([
  "CLUSTER_UNAVAILABLE",
  "NODE_FULL",
  "SHUTTING_DOWN",
  "SNAPSHOT_INCOMPATIBLE",
  "STORAGE_FULL",
]);

export function refusalHeaders(code: string, node = "unknown"): Record<string, string> {
  if (code === "SANDBOX_MOVED") return { [MOVED_HEADER]: node };
  return PECULIAR_TO_A_NODE.has(code) ? { [REFUSED_HEADER]: code } : {};
}

export const nodeNamedBy = (error: Error): string | undefined =>
  "node" in error && typeof error.node === "string" ? error.node : undefined;
