import { mkdtempDisposable, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { writeOciLayout } from "@varve/oci-lazy";
import { Sandbox, Template, waitForFile } from "e2b";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { startSlowLink } from "../bench/images/slow-link.ts";
import { TestCluster, type TestNode } from "./support/cluster.ts";
import { whyNoEtcd } from "./support/etcd.ts";
import { sh } from "./support/guests.ts";
import { busybox } from "./support/layers.ts";
import { whyNoMinio } from "./support/minio.ts";

const SHAPE = { cpuCount: 1, memoryMB: 256 };

const skipped = whyNoEtcd() ?? whyNoMinio();

describe.skipIf(skipped)(skipped ?? "a cluster's templates and layers", () => {
  const cleanup = new AsyncDisposableStack();
  let [cluster, directory, image] = [undefined as unknown as TestCluster, "", ""];
  let [one, other] = [] as TestNode[];

  beforeAll(async () => {
    directory = cleanup.use(await mkdtempDisposable(join(tmpdir(), "varve-peers-"))).path;
    image = `oci:${join(directory, "image")}`;
    await writeOciLayout(join(directory, "image"), { layers: [busybox()], config: { env: ["PATH=/bin"] } });
    await writeFile(join(directory, "a.txt"), "alpha");
    cluster = cleanup.use(await TestCluster.start({ nodes: 2, nodeArgs: ["--node-timeout=8s"] }));
    [one, other] = cluster.nodes;
  });
  afterAll(() => cleanup.disposeAsync());

  const json = async (node: TestNode, method: string, path: string, body?: object) =>
    (await node.server.request(method, path, body)).json() as Promise<ReturnType<typeof JSON.parse>>;
  const steps = () =>
    Template({ fileContextPath: directory })
      .fromImage(image)
      .copy("a.txt", "/tmp/a.txt")
      .runCmd("busybox cat /proc/sys/kernel/random/uuid > ~/stamp; echo made a stamp");
  const logOf = async (node: TestNode, name: string, id: string): Promise<string> =>
    JSON.stringify(await node.server.get(`/templates/${name}/builds/${id}/logs?limit=1000`));

  test("two nodes that are asked for one build run it once, and each answers for the other's", async () => {
    const template = steps().setStartCmd("busybox touch /tmp/up", waitForFile("/tmp/up"));
    const builds = await Promise.all(
      [one, other].map(({ server }) => Template.build(template, "app", { ...SHAPE, ...server.sdk })),
    );
    const logs = await Promise.all(builds.map(({ buildId }) => logOf(one, "app", buildId)));
    expect(await Promise.all(builds.map(({ buildId }) => logOf(other, "app", buildId)))).toEqual(logs);
    expect(logs.filter((log) => log.includes("Booting the template"))).toHaveLength(1);
    expect(logs.filter((log) => log.includes("Nothing has changed"))).toHaveLength(1);
  });

  test("a node is warmed by name, and a new one starts the template from its peers", async () => {
    // The harder case: the node that built it has its layers as files of its own, which it cannot serve.
    if (
      (await json(one, "POST", "/varve/df", {})).result.local.copyBytes >
      (await json(other, "POST", "/varve/df", {})).result.local.copyBytes
    )
      [one, other] = [other, one];
    const asked = { template: "app", image, nodeID: other.name };
    const moved = await one.server.request("POST", "/varve/warm", asked);
    expect([moved.status, moved.headers.get("x-varve-moved")]).toEqual([421, other.id]);
    expect(await json(other, "POST", "/varve/warm", asked)).toMatchObject({
      nodeID: other.id,
      layers: expect.any(Number),
    });

    const link = cleanup.use(await startSlowLink(cluster.minio.port));
    const repository = cluster.minio.repository("cluster", Number(link.host.split(":")[1]));
    const { server } = await cluster.addNode([`--repository=${repository}`]);
    const sandbox = await Sandbox.create("app", server.sdk);
    expect(await sh(sandbox, "busybox cat /tmp/a.txt")).toBe("alpha");
    await sandbox.kill();
    const { local } = (await json(cluster.nodes[2], "POST", "/varve/df", {})).result;
    expect(link.downloadedBytes).toBeLessThan(local.cacheBytes / 5);
  });

  test("an upload's address, tags, visibility and deletion hold on the other node at once", async () => {
    const { url } = await one.server.get(`/templates/app/files/${"ab".repeat(32)}`);
    expect((await fetch(url.replace(one.server.url, other.server.url), { method: "PUT", body: "tar" })).status).toBe(
      204,
    );
    expect(await one.server.get(`/templates/app/files/${"ab".repeat(32)}`)).toMatchObject({ present: true });

    await json(one, "POST", "/templates/tags", { target: "app", tags: ["v1"] });
    await json(other, "PATCH", "/v2/templates/app", { public: true });
    expect(await one.server.get("/templates/aliases/app:v1")).toMatchObject({ public: true });
    expect((await one.server.request("DELETE", "/templates/app")).status).toBe(204);
    expect((await other.server.request("GET", "/templates/app")).status).toBe(404);
  });

  test("a build uses another node's steps, and fails when its node dies", async () => {
    const doomed = cluster.nodes[2];
    const template = steps().runCmd("echo sleeping; busybox sleep 600");
    const { buildId } = await Template.buildInBackground(template, "slow", { ...SHAPE, ...doomed.server.sdk });
    await expect.poll(() => logOf(one, "slow", buildId), { timeout: 60_000 }).toContain('"sleeping"');
    expect(await logOf(one, "slow", buildId)).toMatch(/"CACHED","step":"2"/);
    await doomed.server.signal("SIGKILL");
    await expect
      .poll(() => other.server.get(`/templates/slow/builds/${buildId}/status`), { timeout: 60_000, interval: 500 })
      .toMatchObject({ status: "error", reason: { message: expect.stringContaining("is gone") } });
  });
});
