import { codeOf } from "@varve/native/portable";
import { rangeHeaders, rangeResponse, retry } from "@varve/overlaybd/internal";
import { type RemoteBlob, type RetryPolicy, TransientError } from "@varve/overlaybd/remote";
import { ImageError } from "../errors.ts";
import { layerIdentity, type RegistryAccess } from "../location.ts";
import { algorithmOf, type Content, collect, digestOf } from "../oci/content.ts";
import { MANIFEST_SIZE_MAX, MEDIA_TYPES } from "../oci/manifest.ts";
import { DOCKER_HUB } from "../reference.ts";
import { Endpoint, type EndpointOptions } from "./endpoint.ts";
import { FirstContact } from "./first-contact.ts";
import { failureOf, isSuccess } from "./responses.ts";
import type { Transport } from "./transport.ts";

const MIRROR_REST_MS = 30_000;
const ACCEPTED = [MEDIA_TYPES.index, MEDIA_TYPES.manifest, MEDIA_TYPES.dockerIndex, MEDIA_TYPES.dockerManifest].join();

export interface RepositoryName {
  readonly registry: string;
  readonly repository: string;
  readonly access?: RegistryAccess;
}

export function homeEndpoint(
  transport: Transport,
  name: RepositoryName,
  actions: EndpointOptions["actions"],
): Endpoint {
  const host = name.registry === DOCKER_HUB ? `registry-1.${DOCKER_HUB}` : name.registry;
  return new Endpoint(transport, { host, repository: name.repository, actions, access: name.access ?? {} });
}

/** Reads from a repository: from the first of its mirrors that can serve, or else from the registry itself. */
export class Repository {
  readonly #name: RepositoryName;
  readonly #home: Endpoint;
  readonly #mirrors: { endpoint: Endpoint; restsUntil: number }[];
  readonly #contact = new FirstContact();

  constructor(transport: Transport, name: RepositoryName) {
    // Credentials given for the registry are not its mirrors' to see.
    const { credentials: _, mirrors = [], ...access } = name.access ?? {};
    this.#name = name;
    this.#home = homeEndpoint(transport, name, "pull");
    this.#mirrors = mirrors.map((mirror) => {
      const { host, protocol, pathname } = new URL(mirror);
      const prefix = pathname
        .replace(/^\/v2(?=\/|$)/, "")
        .split("/")
        .filter(Boolean);
      const repository = [...prefix, name.repository].join("/");
      return {
        endpoint: new Endpoint(transport, { host, protocol, repository, actions: "pull", access }),
        restsUntil: 0,
      };
    });
  }

  /** Fetches a manifest or an index by tag or digest. `what` names it in errors. */
  manifest(reference: string, what: string, options: RetryPolicy & { signal?: AbortSignal }): Promise<Buffer> {
    const fetch = async (endpoint: Endpoint, signal: AbortSignal): Promise<Buffer> => {
      const answer = await endpoint.send(`manifests/${reference}`, { headers: { accept: ACCEPTED }, signal });
      if (!isSuccess(answer)) throw await failureOf(answer, what);
      const bytes = await collect(answer.body, MANIFEST_SIZE_MAX, `The manifest of ${what}`);
      const stated = reference.includes(":") ? reference : String(answer.headers["docker-content-digest"]);
      // A signed manifest of Docker's first schema has the digest of a part of itself, and is refused later.
      const signed = !reference.includes(":") && String(answer.headers["content-type"]).includes("prettyjws");
      if (/^sha(256|512):/.test(stated) && !signed && digestOf(bytes, algorithmOf(stated)) !== stated) {
        throw new ImageError("IMAGE_DIGEST_MISMATCH", `${what}: digest mismatch: the manifest is damaged.`);
      }
      return bytes;
    };
    const attempt = (signal: AbortSignal): Promise<Buffer> =>
      this.#contact.watch(
        this.#fromFirst((endpoint) => fetch(endpoint, signal), signal),
        what,
      );
    return retry(what, attempt, options);
  }

  blob({ digest, size }: Content): RemoteBlob {
    const { registry, repository } = this.#name;
    const name = `${registry}/${repository}@${digest}`;
    // Large registries answer with a redirect to a signed address, which serves until it expires.
    let shortcut: { endpoint: Endpoint; url: URL } | undefined;
    return {
      id: layerIdentity({ type: "registry", registry, repository, digest, size }),
      name,
      server: registry,
      size,
      request: async (position, length, signal) => {
        const request = { headers: rangeHeaders(position, length), signal };
        const known = shortcut;
        if (known) {
          const answer = await known.endpoint.send(known.url, request).catch(() => undefined);
          if (answer && isSuccess(answer)) return rangeResponse({ name, size }, position, answer);
          shortcut = undefined;
          await answer?.body.dump();
          signal.throwIfAborted();
        }
        return this.#fromFirst(async (endpoint) => {
          const answer = await endpoint.send(`blobs/${digest}`, request);
          if (!isSuccess(answer) && answer.statusCode !== 416) throw await failureOf(answer, `The blob ${name}`);
          const response = rangeResponse({ name, size }, position, answer);
          if (!endpoint.isHome(answer.url)) shortcut = { endpoint, url: answer.url };
          return endpoint === this.#home
            ? response
            : { ...response, body: this.#restOnFailure(endpoint, response.body, signal) };
        }, signal);
      },
    };
  }

  async #fromFirst<T>(work: (endpoint: Endpoint) => Promise<T>, signal: AbortSignal): Promise<T> {
    for (const { endpoint, restsUntil } of this.#mirrors) {
      if (performance.now() < restsUntil) continue;
      try {
        return await work(endpoint);
      } catch (error) {
        if (codeOf(error) !== "IMAGE_NOT_FOUND") this.#rest(endpoint, signal);
        signal.throwIfAborted();
      }
    }
    try {
      return await work(this.#home);
    } catch (error) {
      // With the registry out of reach, as behind a firewall, a mirror that faltered is still the best hope.
      for (const mirror of this.#mirrors) mirror.restsUntil = 0;
      throw error;
    }
  }

  async *#restOnFailure(
    mirror: Endpoint,
    body: AsyncIterable<Uint8Array>,
    signal: AbortSignal,
  ): AsyncGenerator<Uint8Array> {
    try {
      yield* body;
    } catch (error) {
      this.#rest(mirror, signal);
      throw error;
    }
  }

  /** Passes over a mirror for a while, unless it was the caller who gave up. */
  #rest(endpoint: Endpoint, signal: AbortSignal): void {
    if (signal.aborted && !(signal.reason instanceof TransientError)) return;
    for (const mirror of this.#mirrors) {
      if (mirror.endpoint === endpoint) mirror.restsUntil = performance.now() + MIRROR_REST_MS;
    }
  }
}
