import { transientStatus } from "@varve/overlaybd/internal";
import { TransientError } from "@varve/overlaybd/remote";
import { z } from "zod";
import { ImageError } from "../errors.ts";
import { collect } from "../oci/content.ts";
import type { Challenge } from "./challenge.ts";
import type { Credentials } from "./credentials.ts";
import { explanation, isSuccess } from "./responses.ts";
import type { Request, Response } from "./transport.ts";

const TOKEN_TIMEOUT_MS = 20_000;
const TOKEN_SIZE_MAX = 2 ** 20;
const TOKEN_LIFE_SECONDS = 60;
/** A token is replaced before it expires, so that no request carries one that dies on the way. */
const TOKEN_LIFE_SHARE = 0.8;

const tokenText = z
  .string()
  .regex(/^[!-~]*$/)
  .nullish();
const tokenSchema = z.object({ token: tokenText, access_token: tokenText, expires_in: z.coerce.number().nullish() });

export interface LoginContext {
  /** `HOST/REPOSITORY` */
  readonly name: string;
  readonly scope: string;
  credentials(): Promise<Credentials | undefined>;
  /** Sends a request with the given `Authorization`, which follows no redirect to another origin. */
  send(url: URL, request: Request, authorization?: string): Promise<Response>;
}

/** The `Authorization` for one repository. However many requests need a new one, it is fetched once. */
export class Login {
  readonly #context: LoginContext;
  #challenge: Challenge | undefined;
  #header: string | undefined;
  #expiresAt = Infinity;
  #renewal: Promise<string> | undefined;
  #anonymous = true;

  constructor(context: LoginContext) {
    this.#context = context;
  }

  async header(): Promise<string | undefined> {
    if (this.#renewal) return this.#renewal;
    return this.#challenge && performance.now() >= this.#expiresAt ? this.#renew(this.#challenge) : this.#header;
  }

  /** Gives a header to try after `refused` met these challenges. */
  async answer(challenges: Challenge[], refused: string | undefined): Promise<string> {
    if (this.#renewal) return this.#renewal;
    if (this.#header !== undefined && this.#header !== refused) return this.#header;
    const challenge =
      challenges.find(({ scheme }) => scheme === "bearer") ?? challenges.find(({ scheme }) => scheme === "basic");
    if (!challenge) throw this.refusal("it offers neither Basic nor Bearer logins");
    return this.#renew(challenge);
  }

  refusal(reason: string): ImageError {
    const mend = this.#anonymous
      ? "The repository is private or does not exist. Log in with 'docker login', or give credentials."
      : "Check the credentials, and that they give access to this repository.";
    const message = `The login to ${this.#context.name} was refused: unauthorized (${reason}). ${mend}`;
    return new ImageError("IMAGE_LOGIN_REFUSED", message);
  }

  #renew(challenge: Challenge): Promise<string> {
    this.#renewal = this.#authorize(challenge).finally(() => {
      this.#renewal = undefined;
    });
    return this.#renewal;
  }

  async #authorize(challenge: Challenge): Promise<string> {
    const credentials = await this.#context.credentials();
    this.#anonymous = credentials === undefined;
    const askedAt = performance.now();
    const { header, lifeSeconds } =
      challenge.scheme === "bearer"
        ? await this.#fetchToken(challenge, credentials)
        : { header: basic(credentials), lifeSeconds: Infinity };
    if (header === undefined) throw this.refusal("it asks for a password");
    this.#challenge = challenge;
    this.#header = header;
    this.#expiresAt = askedAt + 1000 * lifeSeconds * TOKEN_LIFE_SHARE;
    return header;
  }

  async #fetchToken(
    { parameters }: Challenge,
    credentials: Credentials | undefined,
  ): Promise<{ header: string; lifeSeconds: number }> {
    const broken = (what: string): ImageError =>
      new ImageError("IMAGE_REGISTRY", `The token server of ${this.#context.name} ${what}.`);
    const url = URL.parse(parameters.get("realm") ?? "");
    if (!url) throw broken("has no valid address");
    const scopes = new Set([this.#context.scope, ...(parameters.get("scope")?.split(" ") ?? [])].filter(Boolean));
    const service = parameters.get("service");
    const signal = AbortSignal.timeout(TOKEN_TIMEOUT_MS);
    let request: Request = { signal };
    if (credentials && "identityToken" in credentials) {
      const form = new URLSearchParams({
        grant_type: "refresh_token",
        refresh_token: credentials.identityToken,
        client_id: "varve",
        scope: [...scopes].join(" "),
        ...(service && { service }),
      });
      const headers = { "content-type": "application/x-www-form-urlencoded" };
      request = { signal, method: "POST", headers, body: () => form.toString() };
    } else {
      if (service) url.searchParams.set("service", service);
      for (const scope of scopes) url.searchParams.append("scope", scope);
    }
    let body: Buffer;
    try {
      const response = await this.#context.send(url, request, basic(credentials));
      if (!isSuccess(response)) {
        const detail = await explanation(response);
        throw transientStatus(response, detail) ?? this.refusal(`HTTP ${response.statusCode}${detail}`);
      }
      body = await collect(response.body, TOKEN_SIZE_MAX, "The token");
    } catch (error) {
      throw signal.aborted ? new TransientError("the token server stopped answering") : error;
    }
    const answer = parseToken(body);
    const token = answer?.token || answer?.access_token;
    if (!token) throw broken("gave no token");
    return { header: `Bearer ${token}`, lifeSeconds: answer.expires_in || TOKEN_LIFE_SECONDS };
  }
}

function basic(credentials: Credentials | undefined): string | undefined {
  if (!credentials || "identityToken" in credentials) return undefined;
  return `Basic ${Buffer.from(`${credentials.username}:${credentials.password}`).toString("base64")}`;
}

/** A parser's own message would quote the token. */
function parseToken(body: Buffer): z.infer<typeof tokenSchema> | undefined {
  try {
    return tokenSchema.parse(JSON.parse(body.toString()));
  } catch {
    return undefined;
  }
}
