import { TransientError } from "@varve/overlaybd/remote";
import { ImageError } from "../errors.ts";
import type { RegistryAccess } from "../location.ts";
import { canonicalRegistry } from "../reference.ts";
import { parseChallenges } from "./challenge.ts";
import { findCredentials } from "./credentials.ts";
import { Login } from "./login.ts";
import { explanation } from "./responses.ts";
import { isLoopback, type Request, type Response, spokePlainHttp, type Transport } from "./transport.ts";

const REDIRECTS_MAX = 10;
const REDIRECT_STATUSES = new Set([301, 302, 303, 307, 308]);

export interface EndpointOptions {
  readonly host: string;
  /** By default HTTPS, or whichever the server speaks where plain HTTP is allowed. */
  readonly protocol?: string;
  readonly repository: string;
  readonly actions: "pull" | "pull,push";
  readonly access: RegistryAccess;
}

/** A response, and the address that gave it after any redirects. */
export type Answer = Response & { readonly url: URL };

/** One repository on one server: a registry or a mirror of it. It decides where a login may be sent. */
export class Endpoint {
  readonly #transport: Transport;
  readonly #options: EndpointOptions;
  readonly #login: Login;
  readonly #allowsPlainHttp: (url: URL) => boolean;
  readonly #isLocal: boolean;
  #protocol: string | undefined;
  /** A firewall may drop what is sent to the port of HTTPS. */
  #tlsWasSilent = false;

  constructor(transport: Transport, options: EndpointOptions) {
    const { host, repository, access } = options;
    const local = isLoopback(new URL(`https://${host}`));
    const optedIn = access.plainHttp === true || (options.protocol === "http:" && !local);
    this.#transport = transport;
    this.#options = options;
    this.#isLocal = local;
    this.#allowsPlainHttp = (url) => optedIn || (local && isLoopback(url));
    this.#protocol = options.protocol ?? (local || optedIn ? undefined : "https:");
    this.#login = new Login({
      name: `${host}/${repository}`,
      scope: `repository:${repository}:${options.actions}`,
      credentials: async () =>
        access.credentials ??
        (access.authFile ? await findCredentials(access.authFile, canonicalRegistry(host), repository) : undefined),
      send: async (url, request, authorization) =>
        this.#follow(url, await this.#sendOnce(url, request, authorization), request, url.origin, authorization),
    });
  }

  /** Sends a request to a path under the repository, or to an address that the server gave. It logs in if asked to. */
  async send(target: string | URL, request: Request): Promise<Answer> {
    const authorization = await this.#login.header();
    let answer = await this.#sendAs(target, request, authorization);
    // A challenge from another origin is not the registry's, and gets no login.
    if (answer.statusCode === 401 && this.isHome(answer.url)) {
      await answer.body.dump();
      const challenges = parseChallenges(answer.headers["www-authenticate"]);
      answer = await this.#sendAs(target, request, await this.#login.answer(challenges, authorization));
    }
    if ((answer.statusCode === 401 || answer.statusCode === 403) && this.isHome(answer.url)) {
      throw this.#login.refusal(`HTTP ${answer.statusCode}${await explanation(answer)}`);
    }
    return answer;
  }

  isHome(url: URL): boolean {
    return url.origin === this.#address("").origin;
  }

  #address(path: string, protocol = this.#protocol ?? "http:"): URL {
    return new URL(`${protocol}//${this.#options.host}/v2/${this.#options.repository}/${path}`);
  }

  async #sendAs(target: string | URL, request: Request, authorization: string | undefined): Promise<Answer> {
    const first = typeof target === "string" && !this.#protocol ? await this.#discover(target, request) : undefined;
    const url = typeof target === "string" ? this.#address(target) : target;
    const response = first ?? (await this.#sendOnce(url, request, this.isHome(url) ? authorization : undefined));
    return this.#follow(url, response, request, this.#address("").origin, authorization);
  }

  /** Finds out which protocol the server speaks, with a first request that carries no login. */
  #discover(path: string, request: Request): Promise<Response> {
    return this.#isLocal ? this.#tryPlainFirst(path, request) : this.#tryTlsFirst(path, request);
  }

  /** Over a network, plain HTTP is only for a server that has no TLS. A bad certificate is no reason to use it. */
  async #tryTlsFirst(path: string, request: Request): Promise<Response> {
    const skipsTls = this.#tlsWasSilent;
    this.#tlsWasSilent = false;
    if (!skipsTls) {
      try {
        const secure = await this.#sendOnce(this.#address(path, "https:"), request);
        this.#protocol = "https:";
        return secure;
      } catch (error) {
        this.#tlsWasSilent = request.signal?.reason instanceof TransientError;
        if (request.signal?.aborted || (error instanceof ImageError && !spokePlainHttp(error))) throw error;
      }
    }
    const plain = await this.#sendOnce(this.#address(path, "http:"), request);
    // A server that wants TLS says so with a redirect or a 400, and its failure above was a passing one.
    if (plain.statusCode === 400 || plain.headers.location === this.#address(path, "https:").href) {
      await plain.body.dump();
      throw new TransientError("the server wants HTTPS, and did not answer over it");
    }
    this.#protocol ??= "http:";
    return plain;
  }

  /** On loopback nobody can listen in, and plain HTTP is the usual case. */
  async #tryPlainFirst(path: string, request: Request): Promise<Response> {
    const [plain] = await Promise.allSettled([this.#sendOnce(this.#address(path, "http:"), request)]);
    const secureUrl = this.#address(path, "https:");
    const hintsAtTls =
      plain.status === "rejected" || plain.value.statusCode === 400 || plain.value.headers.location === secureUrl.href;
    if (hintsAtTls && !request.signal?.aborted) {
      const [secure] = await Promise.allSettled([this.#sendOnce(secureUrl, request)]);
      const speaksTls =
        secure.status === "fulfilled" || (secure.reason instanceof ImageError && !spokePlainHttp(secure.reason));
      if (speaksTls) {
        if (plain.status === "fulfilled") await plain.value.body.dump();
        if (secure.status === "rejected") throw secure.reason;
        this.#protocol = "https:";
        return secure.value;
      }
    }
    if (plain.status === "rejected") throw plain.reason;
    this.#protocol ??= "http:";
    return plain.value;
  }

  async #follow(start: URL, first: Response, request: Request, home: string, authorization?: string): Promise<Answer> {
    let url = start;
    let response = first;
    for (let redirects = 0; ; redirects++) {
      const { location } = response.headers;
      if (!REDIRECT_STATUSES.has(response.statusCode) || typeof location !== "string") return { ...response, url };
      await response.body.dump();
      const next = URL.parse(location, url.href);
      // A form holds a refresh token.
      const leaksForm = request.method === "POST" && request.body !== undefined && next?.origin !== home;
      if (!next || redirects === REDIRECTS_MAX || leaksForm) {
        throw new ImageError(
          "IMAGE_REGISTRY",
          `${start.host} sent an invalid redirect, or more than ${REDIRECTS_MAX}.`,
        );
      }
      url = next;
      response = await this.#sendOnce(url, request, url.origin === home ? authorization : undefined);
    }
  }

  async #sendOnce(url: URL, request: Request, authorization?: string): Promise<Response> {
    if (url.protocol !== "https:" && !(url.protocol === "http:" && this.#allowsPlainHttp(url))) {
      const message =
        `${this.#options.host} points to ${url.protocol}//${url.host}, which is not HTTPS. ` +
        "To allow plain HTTP, pass --plain-http or list the registry in VARVE_PLAIN_HTTP.";
      throw new ImageError("IMAGE_REGISTRY", message);
    }
    const headers = { ...request.headers, ...(authorization && { authorization }) };
    return this.#transport.send(url, { ...request, headers }, this.#options.access);
  }
}
