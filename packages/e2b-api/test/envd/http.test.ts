import { on, once } from "node:events";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import { type AddressInfo, connect, type Socket } from "node:net";
import { setTimeout } from "node:timers/promises";
import { pino } from "pino";
import { expect, onTestFinished, test } from "vitest";
import { errorBody } from "../../src/control/errors.ts";
import { bodyOf, discardBody, drained, inItsTurn } from "../../src/envd/http.ts";

const IDLE_MS = 50;

/** A request for four bytes, of which the client has sent two. */
async function halfSent(): Promise<{ client: Socket; request: IncomingMessage; response: ServerResponse }> {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const client = connect((server.address() as AddressInfo).port, "127.0.0.1").resume();
  onTestFinished(() => {
    client.destroy();
    server.close();
  });
  client.write("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 4\r\n\r\nab");
  const [request, response] = await once(server, "request");
  return { client, request, response };
}

test("a client that stops sending is cut off", async () => {
  const { client, request } = await halfSent();
  const closed = once(client, "close");
  const error = await Array.fromAsync(bodyOf(request, IDLE_MS)).catch((error) => error);
  // Uploads to a volume are the control plane's, which must not take this for a bug.
  expect(errorBody(error, pino({ enabled: false }))).toEqual({
    code: 400,
    message: "The request's body was cut short.",
  });
  await closed;
});

test("a client that was refused may not send for ever", async () => {
  const { client, request, response } = await halfSent();
  response.end();
  discardBody(request, IDLE_MS);
  await once(client, "close");
  expect(request.complete).toBe(false);
});

test("a client that stops reading is cut off", async () => {
  const { client, request, response } = await halfSent();
  const gone = new AbortController();
  response.on("close", () => gone.abort());
  client.pause();
  response.write(Buffer.alloc(64 << 20));
  await expect(drained({ request, response, signal: gone.signal }, IDLE_MS)).rejects.toThrow("aborted");
});

test("a client is not blamed for the time that the guest takes", async () => {
  const { client, request } = await halfSent();
  let body = "";
  for await (const chunk of bodyOf(request, IDLE_MS)) {
    body += chunk;
    if (body === "ab") client.write("cd");
    await setTimeout(4 * IDLE_MS);
  }
  expect(body).toBe("abcd");
});

test("no work starts for a client that has left, nor before its turn on the connection", async () => {
  await using server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const requests = on(server, "request");
  const client = connect((server.address() as AddressInfo).port, "127.0.0.1").resume();
  client.write("GET / HTTP/1.1\r\nHost: a\r\n\r\n".repeat(3));
  const responses: ServerResponse[] = [];
  while (responses.length < 3) responses.push((await requests.next()).value[1]);
  const started: number[] = [];
  for (const [index, response] of responses.entries()) inItsTurn(response, () => started.push(index));
  expect(started).toEqual([0]);
  await once(responses[0].end(), "close");
  client.destroy();
  await once(responses[1], "close");
  inItsTurn(responses[1], () => started.push(-1));
  expect(started).toEqual([0, 1]);
});
