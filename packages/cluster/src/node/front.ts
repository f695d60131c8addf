import type { IncomingMessage, ServerResponse } from "node:http";
import type { Front } from "@varve/e2b-api/internal";
import { PEER_PATH } from "@varve/oci-lazy";
import { RuntimeError } from "@varve/runtime";
import { codeOf, messageOf } from "@varve/runtime/internal";
import type { Logger } from "pino";
import { ZodError } from "zod";
import { TOKEN_HEADER, WRONG_TOKEN } from "../access.ts";
import { CALLS, CALLS_PATH, type CallAnswer, type CallName, type CallRequest } from "../calls.ts";
import type { Peers } from "../peers/join.ts";
import type { Seat } from "./seat.ts";

const BODY_BYTES_MAX = 1 << 20;
/** These keep a running sandbox going, and change nothing that etcd holds. */
const KEEPS_ALIVE = /^(\/v2)?\/sandboxes\/[^/]+\/(connect|timeout|refreshes)(\?|$)/;

export type Handlers = {
  readonly [Name in CallName]: (request: CallRequest<Name>) => Promise<CallAnswer<Name>> | CallAnswer<Name>;
};

interface Parts {
  readonly seat: Seat;
  readonly logger: Logger;
  readonly handlers: Handlers;
  readonly peers: Pick<Peers, "handle">;
  isToken(given: unknown): boolean;
  mayAnswer(): boolean;
}

async function jsonOf(request: IncomingMessage): Promise<unknown> {
  const length = Number(request.headers["content-length"]);
  if (!(length <= BODY_BYTES_MAX))
    throw new RuntimeError("BAD_REQUEST", "A call's body needs a length, of up to 1 MiB.");
  return JSON.parse(Buffer.concat(await request.toArray()).toString());
}

/** What a request to a node meets first: the fence, the state of etcd, and the cluster's own calls. */
export class NodeFront implements Front {
  readonly #parts: Parts;

  constructor(parts: Parts) {
    this.#parts = parts;
  }

  check(request: IncomingMessage, { control }: { readonly control: boolean }): void {
    const { method, url = "", headers } = request;
    const token = headers[TOKEN_HEADER];
    if (token !== undefined && !this.#parts.isToken(token)) throw new RuntimeError("FORBIDDEN", WRONG_TOKEN);
    // Layers never change, so peers are served whatever has become of etcd or of this node's place in it.
    if (control && url === PEER_PATH) return;
    if (!this.#parts.mayAnswer()) {
      const message = "This node is cut off from its cluster, so others may have its sandboxes. Try a gateway.";
      throw new RuntimeError("CLUSTER_UNAVAILABLE", message);
    }
    const changes = control && method !== "GET" && method !== "HEAD";
    if (changes && !url.startsWith(CALLS_PATH) && !KEEPS_ALIVE.test(url)) this.#parts.seat.check();
  }

  serve(request: IncomingMessage, response: ServerResponse): boolean {
    if (this.#parts.peers.handle(request, response)) return true;
    if (!request.url?.startsWith(CALLS_PATH)) return false;
    const answer = (status: number, body: unknown): void =>
      void response.writeHead(status, { "content-type": "application/json" }).end(JSON.stringify(body));
    if (!this.#parts.isToken(request.headers[TOKEN_HEADER])) {
      answer(403, { code: 403, message: WRONG_TOKEN, error_code: "FORBIDDEN" });
      return true;
    }
    this.#call(request.url.slice(CALLS_PATH.length), request).then(
      (body) => answer(200, body),
      (error) => {
        const isBad = error instanceof ZodError || error instanceof SyntaxError;
        const code = isBad ? "BAD_REQUEST" : codeOf(error);
        if (code === undefined) this.#parts.logger.error(error, "A call from the cluster failed");
        answer(isBad ? 400 : 503, { code: isBad ? 400 : 503, message: messageOf(error), error_code: code });
      },
    );
    return true;
  }

  async #call(name: string, request: IncomingMessage): Promise<unknown> {
    if (!Object.hasOwn(CALLS, name) || request.method !== "POST") {
      throw new RuntimeError("NOT_FOUND", "This node has no such call. Upgrade it.");
    }
    const handler = this.#parts.handlers[name as CallName] as (request: unknown) => unknown;
    return await handler(CALLS[name as CallName].request.parse(await jsonOf(request)));
  }
}
