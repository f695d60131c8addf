import type { IncomingMessage, ServerResponse } from "node:http";
import { PEER_PATH, type PeerLayer, type PeerQuestion, peerRequestSchema } from "@varve/oci-lazy";
import { type ClusterAccess, TOKEN_HEADER, tokenCheck, WRONG_TOKEN } from "../access.ts";

const BODY_BYTES_MAX = 128 * 1024;
/** Each takes up to 1 MiB. Past this, peers are declined and go elsewhere. */
const READS_MAX = 256;

export type Answerer = (layer: PeerLayer, question: PeerQuestion) => Promise<Buffer | undefined>;

/** Gives a handler that takes peers' requests, and says of any other that it is not one. */
export function peerHandler(
  access: ClusterAccess,
  answer: Answerer,
): (request: IncomingMessage, response: ServerResponse) => boolean {
  const isToken = tokenCheck(access);
  let reads = 0;

  const respond = async (request: IncomingMessage): Promise<[status: number, body?: Buffer | string]> => {
    if (!isToken(request.headers[TOKEN_HEADER])) return [403, WRONG_TOKEN];
    if (request.method !== "POST" || !(Number(request.headers["content-length"]) <= BODY_BYTES_MAX))
      return [400, "A peer's request is a POST with a length, of up to 128 KiB."];
    const asked = peerRequestSchema.parse(JSON.parse(Buffer.concat(await request.toArray()).toString()));
    if (asked.ask === "ping" || reads >= READS_MAX) return [204];
    const { layer, ...question } = asked;
    reads++;
    // The origin's failure is not this node's, and its words may name what the peer should not know.
    const bytes = await answer(layer, question).catch(() => undefined);
    reads--;
    return bytes ? [200, bytes] : [204];
  };

  return (request, response) => {
    if (request.url !== PEER_PATH) return false;
    void respond(request)
      .catch(() => [400, "This is not a peer's request of version 1."] as const)
      .then(([status, body]) => response.writeHead(status).end(body));
    return true;
  };
}
