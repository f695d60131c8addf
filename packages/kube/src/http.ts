import { once } from "node:events";
import { request as httpRequest, type IncomingHttpHeaders, type IncomingMessage } from "node:http";
import { request as httpsRequest, type RequestOptions } from "node:https";
import { text } from "node:stream/consumers";

/** The right to act. A controller that has lost it sends nothing more, and drops what is under way. */
export interface Mandate {
  readonly signal: AbortSignal;
  /** Throws once it has ended, even if the process was frozen and no timer has told it yet. */
  check(): void;
}

export interface Reply {
  readonly status: number;
  readonly headers: IncomingHttpHeaders;
  /** Undefined if it is empty or not JSON. */
  readonly body: unknown;
}

function parse(content: string): unknown {
  try {
    return content === "" ? undefined : JSON.parse(content);
  } catch {
    return undefined;
  }
}

/** One JSON request to `path` below `base`. It throws only if no whole answer came. */
export async function exchange(base: URL, path: string, options: RequestOptions, body?: unknown): Promise<Reply> {
  const send = base.protocol === "https:" ? httpsRequest : httpRequest;
  const content = body === undefined ? undefined : JSON.stringify(body);
  // Node gives a DELETE no length by itself.
  const headers = { ...options.headers, ...(content && { "content-length": Buffer.byteLength(content) }) };
  const request = send(base, { ...options, headers, path: base.pathname.replace(/\/$/, "") + path });
  request.on("error", () => {});
  request.on("timeout", () => request.destroy(Object.assign(new Error("No answer in time"), { code: "ETIMEDOUT" })));
  request.end(content);
  const [response] = (await once(request, "response")) as [IncomingMessage];
  return { status: response.statusCode ?? 0, headers: response.headers, body: parse(await text(response)) };
}

export const causeOf = (error: unknown): string =>
  error instanceof Error ? String(("code" in error && error.code) || error.message) : String(error);
