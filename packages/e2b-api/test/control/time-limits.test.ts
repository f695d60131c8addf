// The real limits, on a clock that runs faster.
import type { ServerOptions } from "node:http";
import { connect } from "node:net";
import { text } from "node:stream/consumers";
import { expect, test, vi } from "vitest";
import { httpExtension } from "../../src/extension.ts";
import { ApiServer } from "../../src/server.ts";
import { serveOnLoopback } from "./support.ts";

vi.mock("node:http", async (original) => {
  const http = await original<typeof import("node:http")>();
  const hurried = (options: ServerOptions) => ({
    ...options,
    headersTimeout: (options.headersTimeout ?? 0) / 1000,
    connectionsCheckingInterval: 20,
  });
  const createServer = (given: ServerOptions) => http.createServer(typeof given === "object" ? hurried(given) : given);
  return { ...http, createServer };
});

test.each(["", "GET /health HTTP/1.1\r\nHost: x\r\n"])("a client that stops after %j is cut", async (start) => {
  await using server = await ApiServer.listen("127.0.0.1", 0);
  const socket = connect(server.port, "127.0.0.1");
  socket.write(start);
  expect(await text(socket)).toMatch(/^HTTP\/1.1 408 /);
});

test.each(["headers", "body"])("a hook is given up when its %s never ends", async (part) => {
  const timeout = AbortSignal.timeout.bind(AbortSignal);
  using _hurried = vi.spyOn(AbortSignal, "timeout").mockImplementation((ms) => timeout(ms / 25));
  using service = await serveOnLoopback((_request, response) => part === "body" && response.write("{"));
  await expect(
    httpExtension(`http://${service.host}`).patchParams({ sandboxId: "a", patch: {} }),
  ).rejects.toMatchObject({ code: "EXTENSION_FAILED", message: expect.stringContaining("did not answer within 5 s") });
});
