import { RemoteError, TransientError } from "./errors.ts";
import type { RangeResponse, RemoteBlob } from "./remote-blob.ts";

/** The part of a response that range reads need. undici's responses fit. */
interface HttpResponse {
  readonly statusCode: number;
  readonly headers: Readonly<Record<string, string | string[] | undefined>>;
  readonly body: AsyncIterable<Uint8Array>;
}

const REDIRECTS_MAX = 10;

export function rangeHeaders(position: number, length: number): Record<string, string> {
  return { range: `bytes=${position}-${position + length - 1}`, "accept-encoding": "identity" };
}

function retryAfterMs(header: string | string[] | undefined): number {
  if (typeof header !== "string") return 0;
  const delayMs = /^\s*\d+\s*$/.test(header) ? Number(header) * 1000 : Date.parse(header) - Date.now();
  return Math.max(delayMs, 0) || 0;
}

/** The error for a status that may pass, or `undefined` for any other. */
export function transientStatus(response: Omit<HttpResponse, "body">, detail = ""): TransientError | undefined {
  const status = response.statusCode;
  if (status !== 408 && status !== 429 && (status < 500 || status === 501)) return undefined;
  const delayMs = retryAfterMs(response.headers["retry-after"]);
  const wish = delayMs > 0 ? ` and asked for a pause of ${Math.ceil(delayMs / 1000)} s` : "";
  return new TransientError(`the server answered HTTP ${status}${detail}${wish}`, { retryAfterMs: delayMs });
}

/** Checks that the answer to a request with `rangeHeaders` holds what was asked for. */
export function rangeResponse(
  blob: Pick<RemoteBlob, "name" | "size">,
  position: number,
  response: HttpResponse,
): RangeResponse {
  const refuse = (reason: string): RemoteError => new RemoteError("REMOTE_REFUSED", `${blob.name}: ${reason}`);
  const { statusCode, headers, body } = response;
  if (statusCode === 416) throw refuse(`the server has fewer than the ${blob.size} bytes expected`);
  if (statusCode !== 200 && statusCode !== 206) {
    throw transientStatus(response) ?? refuse(`the server answered HTTP ${statusCode}`);
  }
  // Some servers honour a range and still answer 200, so the header decides.
  const range = /^bytes[ =](\d+)-\d+\/(\d+|\*)$/.exec(String(headers["content-range"]));
  if (range ? Number(range[1]) !== position : statusCode === 206) {
    throw refuse(`the server sent another range than the one from byte ${position}`);
  }
  const size = Number(range ? range[2] : headers["content-length"]);
  if (!Number.isNaN(size) && size !== blob.size) throw refuse(`the server has ${size} bytes, not ${blob.size}`);
  return { whole: !range, body };
}

export interface HttpBlobOptions {
  readonly size: number;
  /** By default the URL without its query, whose content must then never change. */
  readonly id?: string;
  /** Sent only to the URL's own origin, never after a redirect to another. */
  readonly headers?: Readonly<Record<string, string>>;
}

/** A blob at a plain URL, read through undici's global dispatcher. */
export function httpBlob(url: string | URL, options: HttpBlobOptions): RemoteBlob {
  const home = new URL(url);
  const name = home.origin + home.pathname;
  const blob: RemoteBlob = {
    id: options.id ?? name,
    name,
    server: home.host,
    size: options.size,
    async request(position, length, signal) {
      const { request } = await import("undici");
      for (let target = home, redirects = 0; redirects <= REDIRECTS_MAX; redirects++) {
        const headers = { ...(target.origin === home.origin && options.headers), ...rangeHeaders(position, length) };
        const response = await request(target, { headers, signal });
        response.body.on("error", () => {});
        const { location } = response.headers;
        if (response.statusCode < 300 || response.statusCode > 399 || typeof location !== "string") {
          return rangeResponse(blob, position, response);
        }
        await response.body.dump();
        target = new URL(location, target);
      }
      throw new RemoteError("REMOTE_REFUSED", `${name}: more than ${REDIRECTS_MAX} redirects`);
    },
  };
  return blob;
}
