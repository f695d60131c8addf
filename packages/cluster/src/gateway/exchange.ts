import { type ClientRequest, type IncomingMessage, ServerResponse } from "node:http";
import type { Duplex } from "node:stream";
import { endToEndHeaders, GATEWAY_HEADERS, HttpError, splice, writeHead } from "@varve/e2b-api/internal";
import { Body } from "./body.ts";
import type { Answer, Message } from "./upstream.ts";

const READING_METHODS = new Set(["GET", "HEAD", "OPTIONS"]);

const isForNodes = (name: string): boolean => name !== "expect" && !GATEWAY_HEADERS.includes(name);
const switching = ({ headers }: IncomingMessage): string[] => [
  "connection",
  "upgrade",
  "upgrade",
  headers.upgrade ?? "",
];

/** Writes are most of a request's cost, so what arrived in one read, such as a last event and the end, leaves in one. */
function gatherWrites(socket: Duplex): void {
  if (socket.writableCorked > 0) return;
  socket.cork();
  setImmediate(() => socket.uncork());
}

/** An answer that has been read to its end. */
export interface Whole {
  readonly status: number;
  readonly headers: readonly string[];
  readonly body: Buffer;
}

export const cutShort = ({ node }: Answer): HttpError =>
  new HttpError(503, `The node ${node.name} went away before it had finished its answer.`, "NODE_FAILED");

export async function wholeOf(answer: Answer): Promise<Whole> {
  const { reply } = answer;
  const chunks = await reply.toArray().catch(() => Promise.reject(cutShort(answer)));
  const headers = endToEndHeaders(reply, (name) => name !== "content-length");
  return { status: reply.statusCode ?? 502, headers, body: Buffer.concat(chunks) };
}

export function asJson(status: number, value: unknown, headers: Record<string, string> = {}): Whole {
  const all = { "content-type": "application/json; charset=utf-8", ...headers };
  return { status, headers: Object.entries(all).flat(), body: Buffer.from(JSON.stringify(value)) };
}

/** A client's request, as the message that nodes get, and the way back to the client. */
export class Exchange implements Message {
  readonly request: IncomingMessage;
  /** The connection itself, if the request is to switch protocols. */
  readonly client: ServerResponse | Duplex;
  readonly method: string;
  readonly url: string;
  readonly headers: string[];
  readonly body: Body;
  /** Whether it does no harm if two nodes receive it. */
  isIdempotent: boolean;
  /** What the client was answered. */
  status = 0;
  #sent: ClientRequest | undefined;
  #closed = false;

  constructor(request: IncomingMessage, client: ServerResponse | Duplex, keptBytesMax: number) {
    const { method = "GET", url = "", headers: given } = request;
    [this.request, this.client, this.method, this.url] = [request, client, method, url];
    this.body = new Body(request, keptBytesMax);
    this.isIdempotent = READING_METHODS.has(method);
    const headers = endToEndHeaders(request, isForNodes);
    if (given.host === undefined) headers.push("host", "localhost");
    if (!given["x-forwarded-proto"])
      headers.push("x-forwarded-proto", "encrypted" in request.socket ? "https" : "http");
    if (given["transfer-encoding"]) headers.push("transfer-encoding", "chunked");
    else if (!given["content-length"] && method !== "GET" && method !== "HEAD") headers.push("content-length", "0");
    if (!(client instanceof ServerResponse)) headers.push(...switching(request));
    this.headers = headers;
    client.once("close", () => {
      this.#closed = true;
      if (!client.writableFinished) this.#sent?.destroy();
      this.body.discard();
    });
  }

  get hasLeft(): boolean {
    return this.#closed;
  }

  readonly write = (request: ClientRequest): void => {
    this.#sent = request;
    if (this.#closed) request.destroy();
    else this.body.sendTo(request);
  };

  /** Gives up on the node that it was last sent to, whose answer has been read or is not wanted. */
  withdraw(): void {
    this.body.hold();
    if (!this.#sent?.writableEnded) this.#sent?.destroy();
  }

  checkClientWaits(): void {
    if (this.#closed) throw new HttpError(499, "The client went away.");
  }

  relay({ reply, stream }: Answer): void {
    const { client } = this;
    this.body.forget();
    this.status = reply.statusCode ?? 502;
    const headers = endToEndHeaders(reply);
    if (!(client instanceof ServerResponse)) {
      writeHead(client, this.status, [...headers, ...(stream ? switching(reply) : ["connection", "close"])]);
      if (stream) return void splice(client, stream);
      // The connection ends here, since later requests on it would pass unread.
      client.once("finish", () => client.destroy());
    } else {
      if (stream) return void [stream.destroy(), client.destroy()];
      client.writeHead(this.status, headers);
      // Most answers arrive whole, and then leave in one write.
      if (reply.complete) return void [client.end(reply.read(reply.readableLength) ?? undefined), reply.resume()];
      if (reply.readableLength === 0) client.flushHeaders();
    }
    if (reply.destroyed) return void client.destroy();
    // Not the response: one that ends while it is corked itself sends its end before its last chunks.
    reply.on("data", () => gatherWrites(this.request.socket));
    reply.once("close", () => reply.complete || client.destroy()).pipe(client);
  }

  answer({ status, headers, body }: Whole): void {
    const { client } = this;
    const all = status === 204 ? [...headers] : [...headers, "content-length", `${body.length}`];
    if (this.status !== 0) return void client.destroy();
    this.status = status;
    if (client instanceof ServerResponse) return void client.writeHead(status, all).end(body);
    writeHead(client, status, [...all, "connection", "close"]);
    client.end(body, () => client.destroy());
  }

  /** Begins an answer of lines of JSON, and gives what writes one. */
  answerInLines(headers: Record<string, string> = {}): (line: string) => void {
    const { client } = this;
    this.status = 200;
    if (client instanceof ServerResponse)
      client.writeHead(200, { "content-type": "application/x-ndjson", ...headers }).flushHeaders();
    return (line) => void client.write(`${line}\n`);
  }
}
