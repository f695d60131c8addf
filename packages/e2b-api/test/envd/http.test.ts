import { once } from "node:events";
import { createServer, type IncomingMessage } from "node:http";
import { type AddressInfo, connect, type Socket } from "node:net";
import { setTimeout } from "node:timers/promises";
import { expect, onTestFinished, test } from "vitest";
import { bodyOf } from "../../src/envd/http.ts";

const IDLE_MS = 50;

/** A request for four bytes, of which the client has sent two. */
async function halfSent(): Promise<{ client: Socket; request: IncomingMessage }> {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const client = connect((server.address() as AddressInfo).port, "127.0.0.1").resume();
  onTestFinished(() => {
    client.destroy();
    server.close();
  });
  client.write("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 4\r\n\r\nab");
  const [request] = await once(server, "request");
  return { client, request };
}

test("a client that stops sending is cut off", async () => {
  const { client, request } = await halfSent();
  const closed = once(client, "close");
  await expect(Array.fromAsync(bodyOf(request, IDLE_MS))).rejects.toThrow("cut short");
  await closed;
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
