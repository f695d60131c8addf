import { once } from "node:events";
import { createServer, type RequestListener } from "node:http";
import type { AddressInfo } from "node:net";
import { expect, test } from "vitest";
import { inspectImage } from "../src/index.ts";
import { isPublicAddress, publicLookup } from "../src/registry/public-addresses.ts";

async function listen(cleanup: AsyncDisposableStack, listener: RequestListener): Promise<string> {
  const server = cleanup.use(createServer(listener).listen(0, "127.0.0.1"));
  await once(server, "listening");
  return `127.0.0.1:${(server.address() as AddressInfo).port}`;
}

test("addresses are told apart without a connection", () => {
  const internal = [
    "127.0.0.2",
    "0.0.0.0",
    "10.1.2.3",
    "169.254.169.254",
    "100.100.100.200",
    "::1",
    "::",
    "fd00:ec2::254",
  ];
  const disguised = ["::ffff:127.0.0.1", "::ffff:a9fe:a9fe", "64:ff9b::a9fe:a9fe", "2002:7f00:1::"];
  expect([...internal, ...disguised].filter(isPublicAddress)).toEqual([]);
  expect(["203.0.113.7", "2001:db8::7", "64:ff9b::cb00:7107"].filter(isPublicAddress)).toHaveLength(3);
});

test("a name is judged by what it resolves to at the connection", async () => {
  expect(await new Promise((done) => publicLookup("localhost", {}, done))).toMatchObject({ code: "IMAGE_FORBIDDEN" });
});

test("restricted access reaches no internal host, nor is led to one by a listed registry", async () => {
  await using cleanup = new AsyncDisposableStack();
  let visits = 0;
  const hidden = await listen(cleanup, (_, response) => response.end(`${++visits}`));
  const listed = await listen(cleanup, ({ url }, response) => {
    if (url?.includes("redirect")) response.writeHead(307, { location: `http://${hidden}/` });
    else response.writeHead(401, { "www-authenticate": `Bearer realm="http://${hidden}/"` });
    response.end();
  });
  const access = { restricted: true, internalHosts: [listed] };
  for (const source of [`${hidden}/a`, `${listed}/redirect`, `${listed}/token`, "oci:image", "docker-archive:a.tar"])
    await expect(inspectImage(source, { access }), source).rejects.toMatchObject({ code: "IMAGE_FORBIDDEN" });
  expect(visits).toBe(0);
});
