// What the server does before and around its routes, with a runtime that has no sandboxes.
import { once } from "node:events";
import { connect, type Socket } from "node:net";
import type { Runtime } from "@varve/runtime";
import { pino } from "pino";
import { Registry } from "prom-client";
import { expect, onTestFinished, test, vi } from "vitest";
import type { KeyStore } from "../../src/keys/store.ts";
import { ApiServer } from "../../src/server.ts";

const API_KEY = `e2b_${"1f".repeat(20)}`;
const HEALTH = "GET /health HTTP/1.1\r\nHost: a\r\n\r\n";

async function serve(server: ApiServer): Promise<{ registry: Registry; lines: string[] }> {
  const runtime = { node: () => ({ id: "node" }), sandboxes: { limitTeams() {} } } as unknown as Runtime;
  const keys = { keys: new Map(), quotas: new Map() } as unknown as KeyStore;
  const [registry, lines] = [new Registry(), [] as string[]];
  const logger = pino({}, { write: (line) => lines.push(line) });
  await server.serve({ runtime, keys, registry, logger, apiKey: API_KEY });
  return { registry, lines };
}

/** It closes nothing by itself. */
function dial({ port }: ApiServer): Socket {
  const socket = connect({ port, host: "127.0.0.1", allowHalfOpen: true });
  onTestFinished(() => void socket.destroy());
  return socket;
}

test("requests whose client left while the server started are not open for ever", async () => {
  await using server = await ApiServer.listen("127.0.0.1", 0);
  await once(dial(server).end(HEALTH.repeat(2)).resume(), "close");
  const { registry } = await serve(server);
  expect((await fetch(`http://127.0.0.1:${server.port}/health`)).status).toBe(204);
  await vi.waitFor(async () => expect(await registry.metrics()).toContain("\nvarve_open_requests 0\n"));
  expect(await registry.metrics()).toContain('varve_api_requests_total{route="GET /health",status="204"} 1\n');
});

test("a refused upgrade is explained, and its connection is closed whatever the client does", async () => {
  await using server = await ApiServer.listen("127.0.0.1", 0);
  await serve(server);
  const socket = dial(server).on("error", () => {});
  let answer = "";
  socket.on("data", (chunk) => {
    answer += chunk;
  });
  socket.write("GET /sandboxes HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n");
  await once(socket, "end");
  expect(answer).toMatch(/^HTTP\/1.1 400 .*Only a request to a sandbox can switch protocols/s);
  await vi.waitFor(() => expect(socket.write("more")).toBe(false));
  expect(socket.destroyed).toBe(true);
});

test("a key that is given in the place of its ID stays out of the log", async () => {
  await using server = await ApiServer.listen("127.0.0.1", 0);
  const { lines } = await serve(server);
  const url = `http://127.0.0.1:${server.port}/varve/keys/${API_KEY}`;
  expect((await fetch(url, { method: "DELETE", headers: { "x-api-key": API_KEY } })).status).toBe(404);
  await vi.waitFor(() => expect(lines.map((line) => JSON.parse(line).path)).toEqual(["/varve/keys/e2b_..."]));
});
