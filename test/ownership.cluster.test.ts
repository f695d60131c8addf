// What a node may still do with a sandbox that is changing hands. The gateway finds its nodes by a list.
import { HeadObjectCommand, PutObjectCommand } from "@aws-sdk/client-s3";
import { Sandbox, Volume } from "e2b";
import { afterAll, afterEach, beforeAll, describe, expect, test } from "vitest";
import { TestCluster, type TestGateway, type TestNode } from "./support/cluster.ts";
import { whyNoEtcd } from "./support/etcd.ts";
import { eventually, sh } from "./support/guests.ts";
import { vmsOf } from "./support/leftovers.ts";
import { BUCKET, whyNoMinio } from "./support/minio.ts";

const skipped = whyNoEtcd() ?? whyNoMinio();
const RESTORED = { metadata: { "varve.onNodeLoss": "restore" } };

describe.skipIf(skipped)(skipped ?? "two nodes", () => {
  let cluster: TestCluster;
  let gateway: TestGateway;
  let one: TestNode;
  let other: TestNode;

  beforeAll(async () => {
    cluster = await TestCluster.start({ nodes: 2, nodeArgs: ["--node-timeout", "16"] });
    [one, other] = cluster.nodes;
    gateway = await cluster.addGateway(["--node", `${one.url},${other.url}`]);
  });
  afterEach(({ task }) => {
    if (task.result?.state === "fail") console.error(cluster.logs);
  });
  afterAll(() => cluster?.[Symbol.asyncDispose]());

  const pathOf = ({ sandboxId }: Sandbox) => `/sandboxes/${sandboxId}`;
  const createOn = async ({ server }: TestNode, options = {}) => {
    const { sandboxId } = await Sandbox.create({ ...server.sdk, timeoutMs: 900_000, ...options });
    return Sandbox.connect(sandboxId, gateway.sdk);
  };
  const bindingOf = async ({ sandboxId }: Sandbox) =>
    JSON.parse(await cluster.etcd.etcdctl("get", "--print-value-only", `/varve/sandboxes/${sandboxId}`));
  const documentOf = ({ sandboxId }: Sandbox, pause: string) => ({
    Bucket: BUCKET,
    Key: `cluster/paused/${sandboxId}/${pause}`,
  });
  const pauseSafely = async (sandbox: Sandbox): Promise<string> => {
    await sandbox.pause();
    await eventually(async () => expect(await bindingOf(sandbox)).toHaveProperty("pause"));
    return (await bindingOf(sandbox)).pause;
  };
  const killVms = ({ server }: TestNode) => {
    for (const { pid } of vmsOf(server.directory)) process.kill(pid, "SIGKILL");
  };

  test("a pause that all nodes are asked to resume runs once, and is never said to be gone", async () => {
    const sandbox = await createOn(one);
    await pauseSafely(sandbox);
    const connect = ({ server }: TestNode) => server.request("POST", `${pathOf(sandbox)}/connect`, { timeout: 60 });
    const answers = await Promise.all([one, other, one, other, one, other].map(connect));
    expect(answers.map(({ status }) => status).filter((status) => ![200, 201, 421].includes(status))).toEqual([]);
    await Sandbox.connect(sandbox.sandboxId, gateway.sdk);
    expect(cluster.nodes.flatMap(({ server }) => vmsOf(server.directory))).toHaveLength(1);
    await sandbox.kill();
  });

  test("a sandbox that a drain has moved still counts against its team's quota", async () => {
    const { key: apiKey } = await (await gateway.request("POST", "/varve/keys", { team: "acme" })).json();
    await gateway.request("PATCH", "/varve/teams/acme/quota", { sandboxes: 1 });
    const sandbox = await createOn(one, { apiKey });
    for (const verb of ["drain", "undrain"])
      expect(await gateway.cli("node", verb, one.name)).toMatchObject({ status: 0 });
    await expect(createOn(one, { apiKey })).rejects.toThrow(/may have 1/);
    await sandbox.kill();
  });

  test("a node that is back in time without its VMs restores those that asked, but not their volumes", async () => {
    const volume = await Volume.create("stays", gateway.sdk);
    const sandbox = await createOn(one, { ...RESTORED, volumeMounts: { "/data": volume } });
    await sh(sandbox, "echo early | tee mark >/data/log");
    await sandbox.createSnapshot();
    await sh(sandbox, "echo late | tee mark >>/data/log; sync");
    await one.server.signal("SIGKILL");
    killVms(one);
    await one.server.launch();
    await eventually(async () => expect(await bindingOf(sandbox)).toMatchObject({ state: "running" }));
    await eventually(() => expect(cluster.nodes.flatMap(({ server }) => vmsOf(server.directory))).toHaveLength(1));
    expect(await eventually(() => sh(sandbox, "cat mark /data/log"))).toBe("early\nearly\nlate");
    await sandbox.kill();
  });

  test("a takeover passes over a damaged pause, and the old node deletes nothing that the new one needs", async () => {
    const [sandbox, damaged] = await Promise.all([createOn(one, RESTORED), createOn(one)]);
    await sandbox.createSnapshot();
    const { fallback } = await bindingOf(sandbox);
    const spoilt = { ...documentOf(damaged, await pauseSafely(damaged)), Body: "{" };
    await cluster.minio.client.send(new PutObjectCommand(spoilt));
    {
      process.kill(one.server.pid, "SIGSTOP");
      using _thaw = { [Symbol.dispose]: () => process.kill(one.server.pid, "SIGCONT") };
      killVms(one);
      const statuses = new Set<number>();
      await eventually(async () => {
        statuses.add((await other.server.request("GET", pathOf(sandbox))).status);
        expect(statuses).toContain(200);
      });
      expect(statuses).not.toContain(404);
    }
    await eventually(() => expect(one.server.log).toMatch("It has joined again"));
    // Sharing waits for the node's deletions.
    const headers = { "x-varve-cluster-token": cluster.token };
    expect((await fetch(`${one.url}/varve/node/publish`, { method: "POST", headers, body: "{}" })).status).toBe(200);
    await cluster.minio.client.send(new HeadObjectCommand(documentOf(sandbox, fallback)));
    expect(await eventually(() => sh(sandbox, "hostname"))).toBe(sandbox.sandboxId);
    expect((await (await other.server.request("GET", pathOf(damaged))).json()).error_code).toBe("SNAPSHOT_DAMAGED");
    await sandbox.kill();
  });

  test("after 'varve stop --wait', another node resumes the sandboxes at once", async () => {
    const sandbox = await createOn(one);
    await sandbox.files.write("mark", "kept");
    expect(await one.server.varve("stop", "--wait", "--data-dir", one.server.directory)).toMatch("Any node can resume");
    expect(await bindingOf(sandbox)).toMatchObject({ node: one.id, state: "paused", pause: expect.any(String) });
    expect(await (await Sandbox.connect(sandbox.sandboxId, gateway.sdk)).files.read("mark")).toBe("kept");
  });
});
