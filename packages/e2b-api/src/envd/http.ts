// Reading requests and writing replies, for clients that may be slow or gone.
import { on, once } from "node:events";
import type { IncomingMessage, ServerResponse } from "node:http";
import { SandboxHttpError } from "./errors.ts";

/** The longest wait for a client to send or take more of a body. Time spent waiting for the guest does not count. */
const IDLE_MS = 300_000;
const CHUNKS_AHEAD = 4;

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

/**
 * Starts only work whose response will yet emit `close`, on which all clean-up hangs. It will not if its client left
 * while the server was starting, or leaves while it is queued behind another on its connection.
 */
export function inItsTurn(response: ServerResponse, start: () => void): void {
  if (response.destroyed) return;
  if (response.socket) start();
  else response.once("socket", () => queueMicrotask(() => inItsTurn(response, start)));
}

/** Yields the chunks that Node's parser made, uncopied. Leaving early keeps the connection, for saying why. */
export async function* bodyOf(request: IncomingMessage, idleMs: number = IDLE_MS): AsyncGenerator<Buffer> {
  let isWaiting = true;
  using timer = Number.isFinite(idleMs) ? setTimeout(() => isWaiting && request.destroy(), idleMs) : undefined;
  // A request that has been answered is not told when its connection closes, and must not keep the server from ending.
  timer?.unref();
  try {
    const events = request.destroyed
      ? []
      : on(request, "data", { close: ["end", "close"], highWaterMark: CHUNKS_AHEAD });
    for await (const [chunk] of events) {
      isWaiting = false;
      yield chunk;
      isWaiting = true;
      timer?.refresh();
    }
  } catch {
    // Whatever the error was, the body has not ended.
  }
  if (!request.readableEnded) throw new SandboxHttpError(400, "The request's body was cut short.");
}

/** Many clients read a refusal only once they have sent all of their body, but none may send for ever. */
export function discardBody(request: IncomingMessage, limitMs: number = IDLE_MS): void {
  request.unpipe().resume();
  if (request.complete || request.destroyed) return;
  const { socket } = request;
  const timer = setTimeout(() => socket.destroy(), limitMs).unref();
  const stop = (): void => {
    clearTimeout(timer);
    socket.off("close", stop);
  };
  socket.once("close", stop);
  request.once("end", stop);
}

export function sendJson(response: ServerResponse, status: number, body: unknown, headers: object = {}): void {
  const text = JSON.stringify(body);
  response.writeHead(status, {
    ...headers,
    "content-type": "application/json",
    "content-length": Buffer.byteLength(text),
  });
  response.end(text);
}

/** Cuts off a client that reads nothing for `idleMs`. */
export async function drained({ response, signal }: Exchange, idleMs: number = IDLE_MS): Promise<void> {
  using _timer = Number.isFinite(idleMs) ? setTimeout(() => response.destroy(), idleMs) : undefined;
  await once(response, "drain", { signal });
}

/** Asks for each chunk only when the client has room for it. */
export async function sendBody(exchange: Exchange, chunks: AsyncIterable<Uint8Array>): Promise<void> {
  for await (const chunk of chunks) if (!exchange.response.write(chunk)) await drained(exchange);
  exchange.response.end();
}
