import { once } from "node:events";
import { copyFile, mkdtempDisposable } from "node:fs/promises";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, beforeAll, expect, test } from "vitest";
import { selfSigned } from "../../../../test/support/certificate.ts";
import { eventually } from "../../../../test/support/guests.ts";
import { output } from "../../../../test/support/run.ts";
import { TestServer } from "../../../../test/support/server.ts";
import { ApiServer } from "../../src/server.ts";

const DOMAIN = "sandboxes.test";

/** Every name leads to loopback, as a wildcard record would lead to the server. */
const CLIENT = `
import dns from "node:dns";
const { lookup } = dns;
dns.lookup = (_name, ...rest) => lookup("127.0.0.1", ...rest);
const { Sandbox } = await import("e2b");
const sandbox = await Sandbox.create();
await sandbox.files.write("/tmp/site/page", "over TLS");
const server = await sandbox.commands.run("python -S -m http.server -d /tmp/site 8080", { background: true, timeoutMs: 0 });
let reply;
do reply = await fetch("https://" + sandbox.getHost(8080) + "/page");
while (reply.status === 502 && (await new Promise((resolve) => setTimeout(resolve, 100, true))));
console.log(await reply.text(), await (await fetch(await sandbox.downloadUrl("/tmp/site/page"))).text());
await server.disconnect();
await sandbox.kill();
`;

const cleanup = new AsyncDisposableStack();
let directory: string;
const filesOf = (name: string) => ({
  certificate: join(directory, `${name}.pem`),
  key: join(directory, `${name}.key`),
});

beforeAll(async () => {
  directory = cleanup.use(await mkdtempDisposable(join(tmpdir(), "varve-tls-"))).path;
  for (const name of ["first", "second"]) await selfSigned(directory, name);
});
afterAll(() => cleanup.disposeAsync());

async function freePort(): Promise<number> {
  await using probe = createServer();
  await once(probe.listen(0, "127.0.0.1"), "listening");
  return (probe.address() as { port: number }).port;
}

test("under a wildcard certificate, which was renewed, the SDK and getHost work", async () => {
  const live = filesOf("live");
  const install = (name: string) =>
    Promise.all([copyFile(filesOf(name).certificate, live.certificate), copyFile(filesOf(name).key, live.key)]);
  await install("first");
  const port = await freePort();
  const domain = `${DOMAIN}:${port}`;
  await using server = await TestServer.start({
    args: ["--port", `${port}`, "--domain", domain, "--tls-cert", live.certificate, "--tls-key", live.key],
  });
  await install("second");
  await eventually(() => expect(server.log).toContain("certificate was replaced"));
  expect(server.log).not.toContain("does not cover");

  const url = `https://api.${domain}`;
  const env = {
    ...{ E2B_API_URL: url, E2B_SANDBOX_URL: url, E2B_VOLUME_API_URL: url, E2B_DOMAIN: domain },
    ...{ E2B_API_KEY: server.apiKey, NODE_EXTRA_CA_CERTS: filesOf("second").certificate },
  };
  const said = await output(process.execPath, ["--input-type=module", "-e", CLIENT], { env, cwd: import.meta.dirname });
  expect(said).toBe("over TLS over TLS");
});

test("files that cannot serve are refused before the port is taken", async () => {
  const [first, second] = [filesOf("first"), filesOf("second")];
  const listen = (certificate: string, key: string) => ApiServer.listen("127.0.0.1", 0, { certificate, key });
  await expect(listen(first.certificate, `${first.key}.missing`)).rejects.toThrow(/--tls-key: ENOENT.*Check the path/);
  await expect(listen(first.certificate, second.key)).rejects.toThrow(/mismatch.*its own key/);
  await expect(listen(first.key, first.certificate)).rejects.toThrow(/Give a PEM certificate/);
});
