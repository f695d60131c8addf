// How requests' bodies are read, and how long they may take.
import type { IncomingMessage, ServerResponse } from "node:http";
import type { Api } from "./api.ts";
import { HttpError } from "./errors.ts";

export const BODY_BYTES_MAX = 2 ** 20;
const BODY_MS = 60_000;

/** A streamed body may take any time, so its client is cut only when it has sent nothing that was waited for. */
function cutIfStalled(request: IncomingMessage, response: ServerResponse, isStreamed: boolean): void {
  const { socket } = request;
  let received = socket.bytesRead;
  const timer = setInterval(() => {
    const moves = socket.bytesRead > received || request.readableLength > 0;
    received = socket.bytesRead;
    if (request.complete || socket.destroyed) clearInterval(timer);
    else if (!isStreamed || !moves || response.writableEnded) socket.destroy();
  }, BODY_MS).unref();
  request.once("close", () => clearInterval(timer));
}

const utf8 = new TextDecoder("utf8", { fatal: true });

function parseJson(body: Buffer): unknown {
  try {
    return body.length === 0 ? undefined : JSON.parse(utf8.decode(body));
  } catch (error) {
    // V8's own message may quote the body, and with it a secret.
    const [place = ""] = / at position \d+/.exec(String(error)) ?? [];
    throw new HttpError(400, `The body is not valid JSON in UTF-8${place}.`);
  }
}

export function readJsonBodies(api: Api): void {
  api.removeAllContentTypeParsers();
  // Clients name JSON on a request that has no body, and `curl -d` calls JSON a form.
  api.addContentTypeParser("*", { parseAs: "buffer" }, async (_request: unknown, body: Buffer) => parseJson(body));
  api.addHook("onRequest", (request, reply, done) => {
    cutIfStalled(request.raw, reply.raw, request.routeOptions.config.streamsBody ?? false);
    done();
  });
}
