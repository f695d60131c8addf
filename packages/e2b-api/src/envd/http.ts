// Reading requests and writing replies, for clients that may be slow or gone.
import { once } from "node:events";
import type { IncomingMessage, ServerResponse } from "node:http";
import { HttpError } from "./errors.ts";

/** The longest wait for the next part of a body. Time spent waiting for the guest does not count. */
const BODY_IDLE_MS = 300_000;

export interface Exchange {
  readonly request: IncomingMessage;
  readonly response: ServerResponse;
  /** Aborts if the client goes away before it has its reply. */
  readonly signal: AbortSignal;
}

export function headerOf(request: IncomingMessage, name: string): string | undefined {
  const value = request.headers[name];
  return (Array.isArray(value) ? value[0] : value) || undefined;
}

/** Leaving it early keeps the connection, so that the client can be told why. */
export async function* bodyOf(request: IncomingMessage, idleMs: number = BODY_IDLE_MS): AsyncGenerator<Buffer> {
  let isWaiting = true;
  using timer = Number.isFinite(idleMs) ? setTimeout(() => isWaiting && request.destroy(), idleMs) : undefined;
  try {
    for await (const chunk of request.iterator({ destroyOnReturn: false })) {
      isWaiting = false;
      yield chunk;
      isWaiting = true;
      timer?.refresh();
    }
  } catch {
    throw new HttpError(400, "The request's body was cut short.");
  }
}

export function sendJson(response: ServerResponse, status: number, body: unknown): void {
  const text = JSON.stringify(body);
  response.writeHead(status, { "content-type": "application/json", "content-length": Buffer.byteLength(text) });
  response.end(text);
}

export const errorBody = ({ status, message, details }: HttpError): object => ({ code: status, message, ...details });

/** Asks for each chunk only when the client has room for it. */
export async function sendBody({ response, signal }: Exchange, chunks: AsyncIterable<Uint8Array>): Promise<void> {
  for await (const chunk of chunks) {
    signal.throwIfAborted();
    if (!response.write(chunk)) await once(response, "drain", { signal });
  }
  response.end();
}
