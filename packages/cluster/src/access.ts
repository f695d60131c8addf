import { hash, timingSafeEqual } from "node:crypto";
import { RuntimeError } from "@varve/runtime";

export { TOKEN_HEADER } from "@varve/e2b-api/internal";

const TOKEN_PATTERN = /^[\x21-\x7e]{16,1024}$/;

/** How the parts of a cluster know each other. */
export interface ClusterAccess {
  readonly token: string;
  /** PEM. What the certificates of nodes and schedulers are checked against. By default the system's authorities. */
  readonly ca?: string;
}

/** Gives a check of what a caller sent, whose time says nothing of the token. */
export function tokenCheck({ token }: ClusterAccess): (given: unknown) => boolean {
  if (!TOKEN_PATTERN.test(token)) {
    const message =
      "The cluster's token needs 16 to 1,024 visible ASCII characters. Make one with 'openssl rand -hex 32'.";
    throw new RuntimeError("BAD_REQUEST", message);
  }
  const digest = hash("sha256", token, "buffer");
  return (given) => typeof given === "string" && timingSafeEqual(digest, hash("sha256", given, "buffer"));
}

export const WRONG_TOKEN = "The cluster's token is wrong. Give every node, gateway and scheduler the same one.";
