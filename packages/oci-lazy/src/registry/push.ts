import { Readable } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import { messageOf } from "@varve/native/portable";
import { isTransient, retry } from "@varve/overlaybd/internal";
import { type RetryPolicy, TransientError } from "@varve/overlaybd/remote";
import { ImageError } from "../errors.ts";
import { type Bytes, type Content, digestOf } from "../oci/content.ts";
import { MEDIA_TYPES } from "../oci/manifest.ts";
import type { Answer, Endpoint } from "./endpoint.ts";
import { FirstContact } from "./first-contact.ts";
import { homeEndpoint, type RepositoryName } from "./repository.ts";
import { failureOf, isSuccess } from "./responses.ts";
import type { Request, Transport } from "./transport.ts";

const UPLOAD_ATTEMPTS = 5;
const UPLOAD_BACKOFF_MS = 250;
const UPLOAD_PAUSE_MS_MAX = 60_000;
const UPLOAD_STEP_BYTES = 64 * 1024;
const STALL_MS = 10_000;
/** A registry may copy or hash a whole blob before it answers. */
const COMMIT_BYTES_PER_MS = 10_000;

/** Aborts its signal when a wait that was started is not stopped in time. */
class Watchdog implements Disposable {
  readonly #controller = new AbortController();
  readonly signal = this.#controller.signal;
  #timer: NodeJS.Timeout | undefined;

  start(limitMs: number): void {
    this.stop();
    const bark = (): void => this.#controller.abort(new TransientError("the server stopped answering"));
    this.#timer = setTimeout(bark, limitMs).unref();
  }

  stop(): void {
    clearTimeout(this.#timer);
  }

  [Symbol.dispose](): void {
    this.stop();
  }
}

/** Writes to one repository of a registry. */
export class Pusher {
  readonly #name: string;
  readonly #endpoint: Endpoint;
  readonly #options: RetryPolicy & { signal?: AbortSignal };
  readonly #contact = new FirstContact();

  constructor(transport: Transport, name: RepositoryName, options: RetryPolicy & { signal?: AbortSignal }) {
    this.#name = `${name.registry}/${name.repository}`;
    this.#endpoint = homeEndpoint(transport, name, "pull,push");
    this.#options = options;
  }

  async has({ digest }: Content): Promise<boolean> {
    return isSuccess(await this.#send(`blobs/${digest}`, { method: "HEAD" }, [404]));
  }

  /** `mountFrom` is a repository of this registry that may have the blob already. */
  async addBlob(content: Content, bytes: () => Bytes, mountFrom?: string): Promise<void> {
    for (let attempt = 1; ; attempt++) {
      const session = await this.#startUpload(content, mountFrom);
      if (!session) return;
      try {
        return await this.#upload(session, content, bytes);
      } catch (cause) {
        this.#options.signal?.throwIfAborted();
        if (!isTransient(cause)) throw cause;
        const pauseMs = Math.max(
          UPLOAD_BACKOFF_MS * 2 ** attempt,
          cause instanceof TransientError ? cause.retryAfterMs : 0,
        );
        if (attempt === UPLOAD_ATTEMPTS || pauseMs > UPLOAD_PAUSE_MS_MAX) {
          const message = `Cannot upload ${content.digest} to ${this.#name}: ${messageOf(cause)}.`;
          throw new ImageError("IMAGE_REGISTRY", message, { cause });
        }
        await sleep(pauseMs, undefined, { signal: this.#options.signal });
      }
    }
  }

  async addManifest(bytes: Uint8Array, tag: string | undefined): Promise<string> {
    const digest = digestOf(bytes);
    const headers = { "content-type": MEDIA_TYPES.manifest };
    await this.#send(`manifests/${tag ?? digest}`, { method: "PUT", headers, body: () => bytes });
    return digest;
  }

  /** Gives the address to upload to, or `undefined` if the blob was mounted. */
  async #startUpload({ digest }: Content, mountFrom: string | undefined): Promise<URL | undefined> {
    const start = (query: string): Promise<Answer> => this.#send(`blobs/uploads/${query}`, { method: "POST" });
    // Not every login that may push here may also read there.
    const mounting =
      mountFrom && (await start(`?${new URLSearchParams({ mount: digest, from: mountFrom })}`).catch(() => {}));
    if (mounting && mounting.statusCode === 201) return undefined;
    const { headers, url } = mounting || (await start(""));
    const session = typeof headers.location === "string" && URL.parse(headers.location, url.href);
    if (!session) throw new ImageError("IMAGE_REGISTRY", `${this.#name}: the registry gave no address to upload to.`);
    // The registry's own query is signed, so it is not encoded afresh.
    session.search += `${session.search ? "&" : ""}digest=${encodeURIComponent(digest)}`;
    return session;
  }

  async #upload(session: URL, { digest, size }: Content, bytes: () => Bytes): Promise<void> {
    const { signal, stallMs = STALL_MS } = this.#options;
    using watchdog = new Watchdog();
    // The clock runs while the registry is waited for, and not while the source is.
    async function* watched(): AsyncGenerator<Uint8Array> {
      watchdog.stop();
      for await (const piece of bytes()) {
        watchdog.start(stallMs);
        for (let at = 0; at < piece.length; at += UPLOAD_STEP_BYTES) {
          yield piece.subarray(at, at + UPLOAD_STEP_BYTES);
          watchdog.start(stallMs);
        }
        watchdog.stop();
      }
      watchdog.start(stallMs + size / COMMIT_BYTES_PER_MS);
    }
    watchdog.start(stallMs);
    const answer = await this.#endpoint.send(session, {
      method: "PUT",
      headers: { "content-type": "application/octet-stream", "content-length": String(size) },
      body: () => Readable.from(watched(), { objectMode: false }),
      signal: AbortSignal.any(signal ? [signal, watchdog.signal] : [watchdog.signal]),
    });
    if (!isSuccess(answer)) throw await failureOf(answer, `The upload of ${digest} to ${this.#name}`);
    await answer.body.dump();
  }

  #send(path: string, request: Request, tolerated: number[] = []): Promise<Answer> {
    const attempt = async (signal: AbortSignal): Promise<Answer> => {
      const answer = await this.#contact.watch(this.#endpoint.send(path, { ...request, signal }), this.#name);
      if (!isSuccess(answer) && !tolerated.includes(answer.statusCode)) throw await failureOf(answer, this.#name);
      await answer.body.dump();
      return answer;
    };
    return retry(this.#name, attempt, this.#options);
  }
}
