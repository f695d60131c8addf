import { readdir, readFile } from "node:fs/promises";
import { isIPv4 } from "node:net";
import { join } from "node:path";
import type { Readable } from "node:stream";
import { createSecureContext, getCACertificates, type SecureContext } from "node:tls";
import { codeOf, ifExists, messageOf } from "@varve/native/portable";
import { isTransient } from "@varve/overlaybd/internal";
import { LRUCache } from "lru-cache";
import { Agent, type Dispatcher, EnvHttpProxyAgent, request } from "undici";
import { ImageError } from "../errors.ts";
import type { RegistryAccess } from "../location.ts";
import { checkPublic, publicLookup } from "./public-addresses.ts";

export type Response = Dispatcher.ResponseData<unknown>;

export interface Request {
  readonly method?: "GET" | "HEAD" | "POST" | "PUT";
  readonly headers?: Readonly<Record<string, string>>;
  /** A function, because a request may have to be sent again. */
  readonly body?: () => Uint8Array | string | Readable;
  readonly signal?: AbortSignal;
}

const DISPATCHERS_MAX = 64;

export function isLoopback({ hostname }: URL): boolean {
  return hostname === "localhost" || hostname === "[::1]" || (isIPv4(hostname) && hostname.startsWith("127."));
}

/** Sends single HTTP requests, over pooled connections that trust each host's own authorities. */
export class Transport implements AsyncDisposable {
  readonly #dispatchers = new LRUCache<string, Promise<Dispatcher>>({
    max: DISPATCHERS_MAX,
    // Closing waits for requests under way, and the delay for those that are about to be sent.
    dispose: (dispatcher, _key, reason) => {
      if (reason === "evict") setTimeout(() => dispatcher.then((it) => it.close()).catch(() => {}), 1000).unref();
    },
  });

  async send(url: URL, { method, headers, body, signal }: Request, access: RegistryAccess = {}): Promise<Response> {
    const { certificateDirectory, restricted = false, internalHosts } = access;
    const limits = { anonymous: restricted, publicOnly: restricted && !internalHosts?.includes(url.host) };
    const directory = certificateDirectory && url.protocol === "https:" ? join(certificateDirectory, url.host) : "";
    const key = `${url.origin} ${directory} ${Object.values(limits)}`;
    const dispatcher = this.#dispatchers.get(key) ?? createDispatcher(url, directory, limits);
    this.#dispatchers.set(key, dispatcher);
    try {
      const response = await request(url, {
        dispatcher: await dispatcher,
        method,
        headers: { "user-agent": "varve", ...headers },
        body: body?.(),
        signal,
      });
      // A body that is abandoned has nobody else to tell of its abort.
      response.body.on("error", () => {});
      return response;
    } catch (error) {
      if (signal?.aborted || isTransient(error)) throw error;
      const code = codeOf(error) ?? "";
      if (!/CERT|SSL|TLS|UNABLE_TO|EPROTO/.test(code) && !(error instanceof ImageError)) throw error;
      // The next request reads the certificates again, so mending them needs no restart.
      this.#dispatchers.delete(key);
      void dispatcher.then((it) => it.close()).catch(() => {});
      throw error instanceof ImageError ? error : tlsFailure(url, directory, error);
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    const dispatchers = [...this.#dispatchers.values()];
    this.#dispatchers.clear();
    await Promise.allSettled(dispatchers.map(async (dispatcher) => (await dispatcher).destroy()));
  }
}

/** Whether a failure says that the other side speaks no TLS at all. */
export function spokePlainHttp(error: unknown): boolean {
  const cause = error instanceof ImageError ? error.cause : error;
  return /wrong.version.number|packet.length.too.long/i.test(`${codeOf(cause)} ${messageOf(cause)}`);
}

function tlsFailure(url: URL, directory: string, cause: unknown): ImageError {
  const message = spokePlainHttp(cause)
    ? `${url.host} does not speak HTTPS. To allow plain HTTP, pass --plain-http or list it in VARVE_PLAIN_HTTP.`
    : `TLS with ${url.host} failed: ${messageOf(cause).trim()}. For a private authority, put its certificate in ` +
      `${join(directory || "CERT_DIR/HOST", "ca.crt")}.`;
  return new ImageError("IMAGE_REGISTRY", message, { cause });
}

async function createDispatcher(
  url: URL,
  directory: string,
  { anonymous, publicOnly }: { anonymous: boolean; publicOnly: boolean },
): Promise<Dispatcher> {
  if (publicOnly) await checkPublic(url);
  const tls = url.protocol === "https:" ? { secureContext: await secureContextOf(directory, anonymous) } : {};
  // Over HTTP/2, one stalled or busy connection would hold up every read from the server.
  const options = { allowH2: false, connect: { ...tls, ...(publicOnly && { lookup: publicLookup }) } };
  return isLoopback(url) ? new Agent(options) : new EnvHttpProxyAgent({ ...options, requestTls: tls });
}

/** As Docker reads `certs.d/HOST`: `*.crt` are authorities, and `NAME.cert` with `NAME.key` is a client's identity. */
async function secureContextOf(directory: string, anonymous: boolean): Promise<SecureContext> {
  try {
    const names = (directory && (await ifExists(readdir(directory)))) || [];
    const read = (name: string): Promise<string> => readFile(join(directory, name), "utf8");
    const own = await Promise.all(names.filter((name) => name.endsWith(".crt")).map(read));
    const client = anonymous ? undefined : names.find((name) => name.endsWith(".cert"));
    return createSecureContext({
      ca: [...new Set([...getCACertificates("default"), ...getCACertificates("system"), ...own])],
      ...(client && { cert: await read(client), key: await read(client.replace(/cert$/, "key")) }),
    });
  } catch (cause) {
    throw new ImageError("IMAGE_LOCAL", `Cannot use the certificates in ${directory}: ${messageOf(cause)}`, {
      cause,
    });
  }
}
