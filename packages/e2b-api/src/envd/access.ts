// Who may reach a sandbox. All of it is decided before the sandbox is woken.
import { hash, timingSafeEqual } from "node:crypto";
import type { IncomingMessage } from "node:http";
import { SandboxHttpError } from "./errors.ts";
import { headerOf } from "./http.ts";
import type { SandboxAccess, SandboxDirectory } from "./sandboxes.ts";
import { ACCESS_TOKEN_HEADER, TRAFFIC_TOKEN_HEADER } from "./wire.ts";

/** Anyone can ask for this search, so it does not grow with the number of paused sandboxes. */
const PAUSED_SIGNERS_MAX = 1000;

export function isSameSecret(given: string | undefined, secret: string): boolean {
  const [left, right] = [Buffer.from(given ?? ""), Buffer.from(secret)];
  return left.length === right.length && timingSafeEqual(left, right);
}

export function hasAccessToken(request: IncomingMessage, { accessToken }: SandboxAccess): boolean {
  return accessToken === undefined || isSameSecret(headerOf(request, ACCESS_TOKEN_HEADER), accessToken);
}

export function requireAccessToken(request: IncomingMessage, sandbox: SandboxAccess): void {
  if (hasAccessToken(request, sandbox)) return;
  throw new SandboxHttpError(
    401,
    "The X-Access-Token header is missing or wrong. Connecting to the sandbox gives its token.",
  );
}

export function requireTrafficToken(request: IncomingMessage, { id, trafficToken }: SandboxAccess): void {
  if (trafficToken === undefined || isSameSecret(headerOf(request, TRAFFIC_TOKEN_HEADER), trafficToken)) return;
  const message = "The sandbox is private, and the E2B-Traffic-Access-Token header is missing or wrong.";
  throw new SandboxHttpError(403, message, { sandboxId: id });
}

/** A `/files` URL that stands in for the token, for one path, user and direction. */
export class SignedUrl {
  readonly #signature: string | undefined;
  readonly #subject: string;
  readonly #expiry: string | undefined;

  constructor(method: string | undefined, query: URLSearchParams) {
    // A plus that was not escaped has been read as a space.
    this.#signature = query.get("signature")?.replaceAll(" ", "+");
    this.#subject = [query.get("path"), method === "POST" ? "write" : "read", query.get("username")].join(":");
    this.#expiry = query.get("signature_expiration") ?? undefined;
  }

  /** A token in the header comes first. */
  require(request: IncomingMessage, sandbox: SandboxAccess): void {
    if (!this.#signature || !sandbox.accessToken || headerOf(request, ACCESS_TOKEN_HEADER)) {
      requireAccessToken(request, sandbox);
    } else if (!this.#isSignedBy(sandbox)) {
      throw new SandboxHttpError(401, "invalid signature");
    } else if (this.#expiry !== undefined && !(Number(this.#expiry) >= Math.floor(Date.now() / 1000))) {
      throw new SandboxHttpError(401, "signature is already expired");
    }
  }

  /** For a URL that names no sandbox, as the SDKs make them when one address serves all. */
  findSigner(sandboxes: Pick<SandboxDirectory, "list">): SandboxAccess {
    if (!this.#signature) throw new SandboxHttpError(401, "This URL names no sandbox and has no signature.");
    for (const query of [{ state: "running" }, { state: "paused", limit: PAUSED_SIGNERS_MAX }] as const) {
      for (const sandbox of sandboxes.list(query)) if (this.#isSignedBy(sandbox)) return sandbox;
    }
    throw new SandboxHttpError(401, "invalid signature");
  }

  #isSignedBy({ accessToken }: SandboxAccess): boolean {
    if (!accessToken) return false;
    const text = [this.#subject, accessToken, ...(this.#expiry === undefined ? [] : [this.#expiry])].join(":");
    return isSameSecret(this.#signature, `v1_${hash("sha256", text, "base64").replace(/=+$/, "")}`);
  }
}

/** The user that `Authorization: Basic` names. It proves nothing: the token has done that. */
export function userOf(request: IncomingMessage): string | undefined {
  const [, encoded] = /^basic +(\S+)/i.exec(request.headers.authorization ?? "") ?? [];
  return encoded
    ? Buffer.from(encoded, "base64")
        .toString()
        .replace(/:[^:]*$/, "") || undefined
    : undefined;
}
