// HTTP, server-sent events and WebSocket to a server in a guest.
import { type ClientRequest, request as httpRequest, type IncomingMessage } from "node:http";
import type { Duplex } from "node:stream";
import { pipeline } from "node:stream/promises";
import type { Guest } from "@varve/runtime";
import { hasCode, SandboxHttpError } from "../envd/errors.ts";
import type { Exchange } from "../envd/http.ts";
import { GuestHttpAgent } from "./guest-agent.ts";
import { hasBody, headersForGuest, headersFromGuest } from "./headers.ts";
import type { Target } from "./target.ts";
import { splice, writeHead } from "./upgrades.ts";

const REPEATABLE_METHODS = new Set(["GET", "HEAD", "OPTIONS"]);
const RESPONSE_HEADER_BYTES_MAX = 64 << 10;

interface Answer {
  readonly reply: IncomingMessage;
  /** If the server switched protocols. */
  readonly stream?: Duplex;
}

function answerTo(upstream: ClientRequest): Promise<Answer> {
  return new Promise((resolve, reject) => {
    upstream.on("error", reject).on("response", (reply) => resolve({ reply }));
    upstream.on("upgrade", (reply, stream, head) => {
      if (head.length > 0) stream.unshift(head);
      resolve({ reply, stream });
    });
  });
}

function badGateway(error: unknown, { sandbox, port }: Target): unknown {
  if (error instanceof SandboxHttpError || hasCode(error, "GUEST_CLOSED", "GUEST_PROTOCOL", "LIMIT_EXCEEDED"))
    return error;
  // OpenSSL's message is mostly the path of its source.
  const { code, message } = error as NodeJS.ErrnoException;
  const problem = sandbox.httpsPorts?.includes(port)
    ? `is listed in httpsPorts, and gave no valid HTTPS reply: ${code}`
    : `gave no valid HTTP reply: ${message}`;
  return new SandboxHttpError(502, `The server on port ${port} ${problem}`, {
    sandboxId: sandbox.id,
    port,
  });
}

/** A guest may take any time to answer, and a stream may be silent for any time. */
export class PortProxy {
  readonly #isApiKey: (text: string) => boolean;
  readonly #agents = new WeakMap<Guest, { pooled: GuestHttpAgent; fresh: GuestHttpAgent }>();

  constructor(isApiKey: (text: string) => boolean) {
    this.#isApiKey = isApiKey;
  }

  async forward({ request, response, signal }: Exchange, target: Target): Promise<void> {
    const headers = headersForGuest(request, target, this.#isApiKey);
    // A server may close an idle connection or its port at any moment, so only what can be sent again counts on them.
    const isRepeatable = REPEATABLE_METHODS.has(request.method ?? "") && !hasBody(request);
    const send = async (pooled: boolean): Promise<Answer> => {
      const upstream = this.#open(request, target, headers, signal, pooled);
      if (hasBody(request)) request.pipe(upstream).flushHeaders();
      else upstream.end();
      return answerTo(upstream).catch((error) => {
        const wasStale = upstream.reusedSocket || (pooled && hasCode(error, "ECONNREFUSED"));
        if (!wasStale || signal.aborted) throw error;
        return send(false);
      });
    };
    let answer: Answer | undefined;
    try {
      answer = await send(isRepeatable);
      const { reply } = answer;
      if (answer.stream || (reply.statusCode ?? 0) < 200) throw new Error("it switched protocols unasked");
      response.writeHead(reply.statusCode ?? 0, headersFromGuest(reply));
      // A stream's client must not wait for its first event to see the headers.
      if (reply.headers["content-length"] === undefined) response.flushHeaders();
      await pipeline(reply, response);
    } catch (error) {
      (answer?.stream ?? answer?.reply)?.destroy();
      throw badGateway(error, target);
    } finally {
      // The server has answered without reading all of the body.
      if (hasBody(request) && !request.complete) answer?.reply.socket?.destroy();
    }
  }

  async upgrade(request: IncomingMessage, socket: Duplex, target: Target, signal: AbortSignal): Promise<void> {
    if (hasBody(request)) throw new SandboxHttpError(400, "A request to switch protocols cannot have a body.");
    const switching = (message: IncomingMessage): string[] => [
      "connection",
      "upgrade",
      "upgrade",
      message.headers.upgrade ?? "",
    ];
    const headers = [...headersForGuest(request, target, this.#isApiKey), ...switching(request)];
    const { reply, stream } = await answerTo(this.#open(request, target, headers, signal, false).end()).catch(
      (error) => {
        throw badGateway(error, target);
      },
    );
    if (stream) {
      writeHead(socket, 101, [...headersFromGuest(reply), ...switching(reply)]);
      return splice(socket, stream);
    }
    // The connection ends here, or the client's later requests would reach the guest unfiltered.
    writeHead(socket, reply.statusCode ?? 502, [...headersFromGuest(reply), "connection", "close"]);
    await pipeline(reply, socket).catch(() => {});
    socket.destroy();
  }

  #open(
    request: IncomingMessage,
    target: Target,
    headers: string[],
    signal: AbortSignal,
    pooled: boolean,
  ): ClientRequest {
    const { guest, sandbox, port, url } = target;
    const agents = this.#agents.get(guest) ?? {
      pooled: new GuestHttpAgent(guest, sandbox, true),
      fresh: new GuestHttpAgent(guest, sandbox, false),
    };
    this.#agents.set(guest, agents);
    const agent = pooled ? agents.pooled : agents.fresh;
    const maxHeaderSize = RESPONSE_HEADER_BYTES_MAX;
    return httpRequest({ agent, port, method: request.method, path: url, headers, signal, maxHeaderSize });
  }
}
