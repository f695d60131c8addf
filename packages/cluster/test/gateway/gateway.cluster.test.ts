import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { Sandbox, Volume } from "e2b";
import { afterAll, afterEach, beforeAll, describe, expect, test } from "vitest";
import { selfSignedPem } from "../../../../test/support/certificate.ts";
import { TestCluster, type TestGateway, type TestNode } from "../../../../test/support/cluster.ts";
import { whyNoEtcd } from "../../../../test/support/etcd.ts";
import { eventually, sh } from "../../../../test/support/guests.ts";
import { whyNoMinio } from "../../../../test/support/minio.ts";
import { type Json, operationsOf } from "../../../e2b-api/test/control/support.ts";
import { ROUTES } from "../../src/gateway/routes.ts";

const GUEST_SERVER = join(import.meta.dirname, "../../../e2b-api/test/proxy/guest_server.py");
const whyNot = whyNoEtcd() ?? whyNoMinio();

describe.skipIf(whyNot)(whyNot ?? "two gateways before two nodes", () => {
  let cluster: TestCluster;
  let one: TestGateway;
  let two: TestGateway;

  const json = async (sent: Promise<Response>): Promise<Json> => (await sent).json();
  const nodeOf = async ({ sandboxId }: Sandbox): Promise<string> =>
    (await json(one.request("GET", `/sandboxes/${sandboxId}`))).nodeID;
  const otherThan = (id: string): TestNode => cluster.nodes.find((node) => node.id !== id) as TestNode;
  /** Starts it on that node, and gives it as a gateway's client has it. */
  const createOn = async ({ server }: TestNode, options = {}, template = "base"): Promise<Sandbox> =>
    Sandbox.connect(
      (await Sandbox.create(template, { ...server.sdk, timeoutMs: 900_000, ...options })).sandboxId,
      one.sdk,
    );

  beforeAll(async () => {
    cluster = await TestCluster.start({ nodes: 2, gateways: 2 });
    [one, two] = cluster.gateways;
    process.env.E2B_VOLUME_API_URL = two.url;
  });
  afterEach(() => Promise.all(cluster.nodes.map(({ server }) => server.killAll())));
  afterAll(async () => {
    await cluster?.[Symbol.asyncDispose]();
    expect(cluster.logs).not.toMatch(/request failed|Warning/);
  });

  test("every route of a node has its destination", async () => {
    const routes = (await operationsOf(cluster.nodes[0].server)).map(({ route }) => route);
    expect(ROUTES.map(({ name }) => name).sort()).toEqual(routes.sort());
  });

  test("commands, files, signed URLs, ports and WebSockets pass, and name the gateway's domain", async () => {
    const created = await Sandbox.create({ ...one.sdk, metadata: { "varve.onNodeLoss": "restore" } });
    const sandbox = await Sandbox.connect(created.sandboxId, two.sdk);
    expect(sandbox.getHost(80)).toBe(`80-${sandbox.sandboxId}.${two.sdk.domain}`);
    expect((await json(two.request("GET", `/sandboxes/${sandbox.sandboxId}`))).onNodeLoss).toBe("restore");
    const bytes = randomBytes(3 << 20);
    await created.files.write("big", new Blob([bytes]));
    const signed = await fetch(await sandbox.downloadUrl("big"));
    expect(Buffer.from(await signed.arrayBuffer()).equals(bytes)).toBe(true);
    expect((await fetch((await sandbox.downloadUrl("big")).replace("big", "other"))).status).toBe(401);

    await sandbox.files.write("server.pem", (await selfSignedPem()).pem);
    await sandbox.files.write("server.py", await readFile(GUEST_SERVER, "utf8"));
    await (await sandbox.commands.run("python server.py", { background: true, timeoutMs: 0 })).disconnect();
    const headers = { "e2b-sandbox-id": sandbox.sandboxId, "e2b-sandbox-port": "8000" };
    const owner = otherThan(otherThan(await nodeOf(sandbox)).id);
    for (const { url } of [one, owner.server]) {
      await eventually(async () => {
        const seen = await json(fetch(`${url}/a`, { headers: { ...headers, "x-varve-cluster-token": cluster.token } }));
        expect(seen).toMatchObject({ path: "/a", host: sandbox.sandboxId });
        expect(JSON.stringify(seen)).not.toContain(cluster.token);
      });
    }
    const socket = new WebSocket(`${one.url.replace("http", "ws")}/websocket`, { headers } as never);
    expect((await once(socket, "message"))[0].data).toBe("hello");
    socket.send("again");
    expect((await once(socket, "message"))[0].data).toBe("AGAIN");
    socket.close();

    await created.kill();
    expect(await sandbox.isRunning()).toBe(false);
    expect((await two.request("GET", `/sandboxes/${sandbox.sandboxId}`)).status).toBe(404);
  });

  test("an idempotency key makes one sandbox, at whichever gateway or node", async () => {
    const create = (url: string): Promise<Response> =>
      fetch(`${url}/v2/sandboxes`, {
        method: "POST",
        headers: { "x-api-key": one.sdk.apiKey, "idempotency-key": "once" },
        body: '{"templateID":"base"}',
      });
    const first = await Promise.all([one, two, one, two].map(({ url }) => create(url)));
    expect(first.map(({ status }) => status).filter((status) => status !== 409)).toContain(201);
    const listed = await json(one.request("GET", "/sandboxes"));
    expect(listed).toHaveLength(1);
    for (const { url } of [one, two]) expect((await json(create(url))).sandboxID).toBe(listed[0].sandboxID);
    const elsewhere = await create(otherThan(listed[0].nodeID).url);
    expect([elsewhere.status, elsewhere.headers.get("x-varve-moved")]).toEqual([421, listed[0].nodeID]);
  });

  test("lists, metrics, use and storage are those of all nodes", async () => {
    const made: string[] = [];
    for (const index of [0, 1, 0]) made.unshift((await createOn(cluster.nodes[index])).sandboxId);
    const first = await one.request("GET", "/v2/sandboxes?limit=2");
    expect([first.headers.get("x-total-running"), first.headers.get("x-varve-missing-nodes")]).toEqual(["3", null]);
    const second = await two.request("GET", `/v2/sandboxes?limit=2&nextToken=${first.headers.get("x-next-token")}`);
    expect(second.headers.has("x-next-token")).toBe(false);
    const pages: Json[] = [await first.json(), await second.json()];
    expect(pages.flat().map(({ sandboxID }) => sandboxID)).toEqual(made);
    expect((await one.request("GET", "/v2/sandboxes?limit=0")).status).toBe(400);
    const { sandboxes } = await json(one.request("GET", `/sandboxes/metrics?sandbox_ids=${made}`));
    expect(Object.keys(sandboxes).sort()).toEqual(made.toSorted());
    expect(await json(one.request("GET", "/varve/teams"))).toMatchObject([{ running: { sandboxes: 3 } }]);
    const ids = cluster.nodes.map(({ id }) => id).sort();
    expect(await json(one.request("GET", "/nodes"))).toMatchObject(ids.map((id) => ({ id })));
    for (const id of ids) expect(await json(one.request("GET", `/nodes/${id}`))).toMatchObject({ id });
    const { result } = JSON.parse(
      (await (await one.request("POST", "/varve/df")).text()).trim().split("\n").at(-1) ?? "",
    );
    expect(result).toMatchObject({ repository: { byKind: { template: { count: 1 } } } });
    expect(result.missingNodes).toBeUndefined();
  });

  test("every node sees at once a moved name, a key, a quota and a deletion", async () => {
    const onEach = (path: string): Promise<Json[]> =>
      Promise.all(cluster.nodes.map(({ server }) => json(server.request("GET", path))));
    const sandbox = await Sandbox.create(one.sdk);
    for (let round = 0; round < 2; round++) {
      const body = { name: "kept", memory: false };
      const { snapshotID } = await json(one.request("POST", `/sandboxes/${sandbox.sandboxId}/snapshots`, body));
      expect(await onEach("/snapshots/kept")).toMatchObject([{ snapshotID }, { snapshotID }]);
    }
    expect((await two.request("DELETE", "/templates/kept")).status).toBe(204);
    expect(await onEach("/snapshots/kept")).toMatchObject([{ code: 404 }, { code: 404 }]);

    const { id, key } = await json(one.request("POST", "/varve/keys", { team: "red" }));
    await one.request("PATCH", "/varve/teams/red/quota", { sandboxes: 0 });
    await expect(Sandbox.create({ ...two.sdk, apiKey: key })).rejects.toThrow(/quota/);
    await one.request("DELETE", `/varve/keys/${id}`);
    for (const { url } of [two, ...cluster.nodes])
      expect((await fetch(`${url}/sandboxes`, { headers: { "x-api-key": key } })).status).toBe(401);
  });

  test("a volume follows its sandbox through a drain, and its content is read wherever it is written", async () => {
    const volume = await Volume.create("roaming", one.sdk);
    await volume.writeFile("/log", "api\n");
    const sandbox = await Sandbox.create({ ...one.sdk, timeoutMs: 900_000, volumeMounts: { "/data": volume } });
    await sh(sandbox, "echo first >>/data/log");
    const from = await nodeOf(sandbox);
    await sandbox.pause();
    const drained = await one.cli("node", "drain", from.slice(0, 8));
    expect(drained).toMatchObject({ status: 0, stderr: expect.stringContaining("is drained") });
    expect(await json(one.request("GET", "/varve/nodes"))).toContainEqual(
      expect.objectContaining({ nodeID: from, status: "drained" }),
    );
    await sandbox.connect();
    expect(await nodeOf(sandbox)).toBe(otherThan(from).id);
    await sh(sandbox, "echo second >>/data/log");
    await volume.writeFile("/note", "through the guest");
    expect(await volume.readFile("/log")).toBe("api\nfirst\nsecond\n");
    expect(await sh(sandbox, "cat /data/note")).toBe("through the guest");
    expect((await one.cli("node", "undrain", from)).status).toBe(0);
    await sandbox.kill();
    const reader = await createOn(otherThan(otherThan(from).id), { volumeMounts: { "/data": volume } });
    expect(await sh(reader, "cat /data/log")).toBe("api\nfirst\nsecond");
  });
});
