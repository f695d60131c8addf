// How requests' bodies are read, and how long they may take.
import type { IncomingMessage, ServerResponse } from "node:http";
import type { Api } from "./api.ts";

export const BODY_BYTES_MAX = 2 ** 20;
const BODY_MS = 60_000;

/** A streamed body may take any time, so its client is cut only when it has sent nothing that was waited for. */
function cutIfStalled(request: IncomingMessage, response: ServerResponse, isStreamed: boolean): void {
  const { socket } = request;
  let received = socket.bytesRead;
  const timer = setInterval(() => {
    const moves = socket.bytesRead > received || request.readableLength > 0;
    received = socket.bytesRead;
    if (request.complete) clearInterval(timer);
    else if (!isStreamed || !moves) request.destroy();
  }, BODY_MS);
  response.once("close", () => clearInterval(timer));
}

export function readJsonBodies(api: Api): void {
  const parseJson = api.getDefaultJsonParser("error", "error");
  api.removeAllContentTypeParsers();
  // Clients name JSON on a request that has no body, and `curl -d` calls JSON a form.
  api.addContentTypeParser<string>("*", { parseAs: "string" }, (request, body, done) =>
    body === "" ? done(null, undefined) : parseJson(request, body, done),
  );
  api.addHook("onRequest", (request, reply, done) => {
    cutIfStalled(request.raw, reply.raw, request.routeOptions.config.streamsBody ?? false);
    done();
  });
}
