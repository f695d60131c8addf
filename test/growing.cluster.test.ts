// The steps of docs/cluster.md, with TLS throughout.
import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Sandbox } from "e2b";
import { expect, test } from "vitest";
import { freePort } from "../packages/oci-lazy/test/support/registry.ts";
import { selfSigned } from "./support/certificate.ts";
import { TestEtcd, whyNoEtcd } from "./support/etcd.ts";
import { BUCKET, Minio, whyNoMinio } from "./support/minio.ts";
import { output, VARVE } from "./support/run.ts";
import { TestServer } from "./support/server.ts";
import { TestService } from "./support/service.ts";
import { tool } from "./support/tools.ts";

const skipped = whyNoEtcd() ?? whyNoMinio();

test.skipIf(skipped)(skipped ?? "one server becomes a cluster, with its keys and sandboxes", async () => {
  await using scratch = await mkdtempDisposable(join(tmpdir(), "varve-growing-"));
  await using etcd = await TestEtcd.start();
  await using minio = await Minio.start();
  const { certFile, keyFile } = await selfSigned(scratch.path);
  const env = { ...minio.env, VARVE_CLUSTER_TOKEN: "0123456789abcdef" };
  Object.assign(process.env, minio.env);
  await using first = await TestServer.start({ env });
  const { key } = await (await first.request("POST", "/varve/keys", { team: "acme" })).json();
  const sandbox = await Sandbox.create({ ...first.sdk, apiKey: key });
  await sandbox.files.write("/dev/shm/mark", "from before");

  await first.varve("stop", "--wait", "--data-dir", first.directory);
  const remote = `:s3,provider=Minio,env_auth,endpoint='${minio.endpoint}':${BUCKET}/prod`;
  const rclone = tool("rclone");
  await output(rclone, ["copy", "--config=", join(first.directory, "repository"), remote], {
    env: { AWS_CA_BUNDLE: undefined },
  });
  const shared = ["--etcd", etcd.url, "--tls-cert", certFile, "--tls-key", keyFile, "--cluster-ca", certFile];
  const node = (name: string) => [...shared, "--repository", minio.repository("prod"), "--node-name", name];
  await first.launch(node("first"));
  await using _second = await TestServer.start({ env, seeded: false, args: node("second") });
  const port = await freePort();
  await using _gateway = await new TestService(["gateway", "--port", `${port}`, ...shared], env).launch();

  const as = (apiKey: string, ...args: string[]) =>
    output(VARVE, args, {
      env: { VARVE_URL: `https://localhost:${port}`, VARVE_API_KEY: apiKey, NODE_EXTRA_CA_CERTS: certFile },
    });
  await as(first.apiKey, "node", "drain", "first");
  await first.signal("SIGTERM");
  await as(key, "resume", sandbox.sandboxId);
  expect(await as(key, "exec", sandbox.sandboxId, "cat", "/dev/shm/mark")).toBe("from before");
  await as(key, "kill", sandbox.sandboxId);
  await expect(first.launch()).rejects.toThrow(/is a node of a cluster. Give --etcd/);
});
