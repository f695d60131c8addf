import { once } from "node:events";
import { type AddressInfo, connect } from "node:net";
import { text } from "node:stream/consumers";
import Fastify from "fastify";
import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { type Api, addStreamingRoutes } from "../../src/control/api.ts";
import { readJsonBodies } from "../../src/control/bodies.ts";

let api: Api;
beforeEach(async () => {
  vi.useFakeTimers({ toFake: ["setInterval", "clearInterval"] });
  api = Fastify({ forceCloseConnections: true }).withTypeProvider();
  readJsonBodies(api);
  api.post("/json", async (request) => request.body);
  addStreamingRoutes(api, (api) => api.post("/stream", (request) => text(request.raw)));
  await api.listen({ host: "127.0.0.1", port: 0 });
});
afterEach(async () => {
  await api.close();
  vi.useRealTimers();
});

/** Sends a body of six bytes, one in every 40 seconds, or only its first. Gives what came back. */
async function trickle(path: string, bytes: string): Promise<string> {
  const socket = connect((api.server.address() as AddressInfo).port, "127.0.0.1").on("error", () => {});
  const answer = text(socket).catch(() => "");
  socket.write(
    `POST ${path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: 6\r\n\r\n`,
  );
  const [{ socket: peer }] = await once(api.server, "request");
  for (const byte of bytes) {
    const received = peer.bytesRead;
    vi.advanceTimersByTime(40_000);
    socket.write(byte);
    while (!peer.destroyed && peer.bytesRead === received) await new Promise(setImmediate);
  }
  if (bytes.length < 6) vi.advanceTimersByTime(120_000);
  return answer;
}

test("a JSON body that trickles in is cut", async () => {
  expect(await trickle("/json", "[1234]")).toBe("");
});

test("a streamed body may trickle, and is cut when it stops", async () => {
  expect(await trickle("/stream", "[1234]")).toMatch(/200 OK.*\[1234\]$/s);
  expect(await trickle("/stream", "[")).toBe("");
});
