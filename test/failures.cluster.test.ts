// One cluster goes through all of these in turn, since starting one costs more than most of them.
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { Sandbox, Volume } from "e2b";
import { afterAll, afterEach, beforeAll, describe, expect, test } from "vitest";
import { TestCluster, type TestGateway, type TestNode } from "./support/cluster.ts";
import { whyNoEtcd } from "./support/etcd.ts";
import { askKeeper, eventually, forkOf, sh, startKeeper } from "./support/guests.ts";
import { vmsOf } from "./support/leftovers.ts";
import { whyNoMinio } from "./support/minio.ts";

const skipped = whyNoEtcd() ?? whyNoMinio();
/** A quarter of the nodes' timeout. */
const LEASE_MS = 5000;
const STALE_CALLS_MS = 7000;

describe.skipIf(skipped)(skipped ?? "a cluster of three nodes and two gateways", () => {
  let cluster: TestCluster;
  let one: TestGateway;
  let other: TestGateway;

  beforeAll(async () => {
    cluster = await TestCluster.start({
      nodes: 3,
      isolated: true,
      nodeArgs: ["--node-timeout", `${(4 * LEASE_MS) / 1000}`],
    });
    [one, other] = await Promise.all([
      cluster.addGateway(),
      cluster
        .addScheduler(["--etcd", cluster.etcdUrl, "--strategy", "round-robin"])
        .then(({ url }) => cluster.addGateway(["--scheduler", url])),
    ]);
  });
  afterEach(async ({ task }) => {
    if (task.result?.state === "fail") console.error(cluster.logs);
    const listed = await (await one.request("GET", "/v2/sandboxes")).json();
    await Promise.all(listed.map(({ sandboxID }) => one.request("DELETE", `/sandboxes/${sandboxID}`)));
  });
  afterAll(() => cluster?.[Symbol.asyncDispose]());

  const describeOf = async ({ sandboxId }: Sandbox) => (await one.request("GET", `/sandboxes/${sandboxId}`)).json();
  const ownerOf = async (sandbox: Sandbox) => (await describeOf(sandbox)).nodeID;
  const through = ({ sdk }: Pick<TestGateway, "sdk">, { sandboxId }: Sandbox) => Sandbox.connect(sandboxId, sdk);
  const statuses = async () =>
    Object.fromEntries(
      (await (await one.request("GET", "/varve/nodes")).json()).map(({ name, status }) => [name, status]),
    );
  /** Made on that node, and reached through a gateway. */
  const createOn = async ({ server }: TestNode, options = {}) =>
    through(one, await Sandbox.create({ ...server.sdk, timeoutMs: 900_000, ...options }));
  const RESTORED = { metadata: { "varve.onNodeLoss": "restore" } };
  const pauseSafely = async (sandbox: Sandbox) => {
    await sandbox.pause();
    await eventually(async () => expect((await describeOf(sandbox)).safety.nodeLoss).toBe(true));
  };
  /** A snapshot succeeds even if etcd has yet to hear of it. */
  const snapshotSafely = async (sandbox: Sandbox) => {
    await sandbox.createSnapshot();
    const key = `/varve/sandboxes/${sandbox.sandboxId}`;
    await eventually(async () => expect(await cluster.etcd.etcdctl("get", key)).toMatch('"fallback"'));
  };
  /** A call from before the mend still runs out of time, and then its node briefly takes etcd for unreachable. */
  const reconnect = (node: TestNode) => node.reconnect().then(() => setTimeout(STALE_CALLS_MS));
  const reasonOfLoss = (sandbox: Sandbox) =>
    eventually(async () => {
      const { code, message } = await describeOf(sandbox);
      expect(code).toBe(404);
      return message;
    });
  const hasCopied = ({ server }: TestNode, keyName: string) =>
    eventually(async () => expect(await readFile(join(server.directory, "keys.json"), "utf8")).toMatch(keyName));
  const rejoined = (node: TestNode) =>
    eventually(async () => {
      expect((await statuses())[node.name]).toBe("ready");
      expect((await node.server.request("GET", "/health")).status).toBe(204);
    });

  /** Asks a sandbox's old node for a file without a pause, and gives when it was last asked with success. */
  function probe(direct: Sandbox) {
    const seen = { answeredAt: 0, on: true };
    const done = (async () => {
      for (; seen.on; await setTimeout(100)) {
        const askedAt = performance.now();
        const text = await direct.files.read("mark", { requestTimeoutMs: 2000 }).catch(() => undefined);
        if (text !== undefined) seen.answeredAt = askedAt;
      }
    })();
    return () => {
      seen.on = false;
      return done.then(() => seen.answeredAt);
    };
  }

  test("sandboxes spread over the nodes, and any gateway reaches, lists and pages them", async () => {
    const made = await Promise.all([0, 1, 2, 3].map(() => Sandbox.create(other.sdk)));
    expect(new Set(await Promise.all(made.map(ownerOf))).size).toBe(3);
    for (const sandbox of made) expect(await sh(await through(one, sandbox), "hostname")).toBe(sandbox.sandboxId);
    const pages = Sandbox.list({ ...other.sdk, limit: 3 });
    const [first, second] = [await pages.nextItems(), await pages.nextItems()];
    expect([first.length, pages.hasNext]).toEqual([3, false]);
    expect([...first, ...second].map(({ sandboxId }) => sandboxId).sort()).toEqual(
      made.map(({ sandboxId }) => sandboxId).sort(),
    );
  });

  test("a key and its team's quota hold on every node, even when all are asked at once", async () => {
    const { key } = await (await one.request("POST", "/varve/keys", { team: "acme" })).json();
    expect((await other.request("PATCH", "/varve/teams/acme/quota", { sandboxes: 2 })).status).toBe(204);
    const create = ({ server }: TestNode) => Sandbox.create({ ...server.sdk, apiKey: key });
    const outcomes = await Promise.allSettled([...cluster.nodes, ...cluster.nodes].map(create));
    const made = outcomes.flatMap((outcome) => (outcome.status === "fulfilled" ? [outcome.value] : []));
    expect(made).toHaveLength(2);
    for (const outcome of outcomes)
      if (outcome.status === "rejected") expect(outcome.reason.message).toMatch(/may have 2/);
    const owner = await ownerOf(made[0]);
    await made[0].kill();
    await create(cluster.nodes.find(({ id }) => id !== owner) as TestNode);
  });

  test("a node takes the cluster's own calls only with its token, and a gateway passes none on", async () => {
    const { url } = cluster.nodes[0].server;
    const call = async (base: string, token?: string) => {
      const headers = { "x-api-key": one.sdk.apiKey, ...(token && { "x-varve-cluster-token": token }) };
      return (await fetch(`${base}/varve/node/status`, { method: "POST", headers, body: "{}" })).status;
    };
    expect([await call(url), await call(url, "x".repeat(32)), await call(url, cluster.token)]).toEqual([403, 403, 200]);
    expect(await call(one.url, cluster.token)).toBe(404);
  });

  test("a large fork spreads, and each child has its parent's memory", async () => {
    const parent = await createOn(cluster.nodes[0]);
    await startKeeper(parent);
    await askKeeper(parent, "put a 7");
    const children = await forkOf(parent, 9);
    const owners = await Promise.all(children.map(ownerOf));
    expect(new Set(owners).size).toBeGreaterThan(1);
    for (const owner of new Set(owners)) expect(await askKeeper(children[owners.indexOf(owner)])).toBe("a=7");
  });

  test("a drain moves sandboxes with their tokens, processes, deadlines and volumes", async () => {
    const [node] = cluster.nodes;
    const volume = await Volume.create("moves", one.sdk);
    const [running, paused] = await Promise.all([
      createOn(node, { volumeMounts: { "/data": volume } }),
      createOn(node),
    ]);
    await Promise.all([
      startKeeper(running),
      sh(running, "echo before >/data/log"),
      paused.files.write("mark", "paused"),
    ]);
    const [{ endAt }] = await Promise.all([describeOf(running), askKeeper(running, "put a 7"), paused.pause()]);

    expect(await other.cli("node", "drain", node.name)).toMatchObject({ status: 0 });
    expect(vmsOf(node.server.directory)).toEqual([]);
    const [moved, stillPaused] = await Promise.all([describeOf(running), describeOf(paused)]);
    expect([moved.state, moved.endAt, stillPaused.state]).toEqual(["running", endAt, "paused"]);
    expect([moved.nodeID, stillPaused.nodeID]).not.toContain(node.id);
    expect(await askKeeper(running)).toBe("a=7");
    expect(await sh(running, "echo after >>/data/log; cat /data/log")).toBe("before\nafter");
    expect(await (await through(other, paused)).files.read("mark")).toBe("paused");
    expect((await node.server.request("POST", "/sandboxes", { templateID: "base" })).status).toBe(503);
    expect(await other.cli("node", "undrain", node.name)).toMatchObject({ status: 0 });
  });

  test("without etcd and a gateway, running sandboxes go on and changes get 503", async () => {
    const [running, paused] = await Promise.all([createOn(cluster.nodes[1]), createOn(cluster.nodes[2])]);
    await Promise.all([running.files.write("mark", "on"), pauseSafely(paused)]);
    const viaOther = await through(other, running);
    await hasCopied(cluster.nodes[1], cluster.nodes[0].name);
    await Promise.all([cluster.etcd.stop(), one.service.signal("SIGKILL")]);
    // Long enough for every lease and permit to have run out, and for one node to restart meanwhile.
    await Promise.all([setTimeout(LEASE_MS + 1000), cluster.nodes[1].server.crashAndRestart()]);

    expect(await eventually(() => viaOther.files.read("mark"))).toBe("on");
    await viaOther.setTimeout(900_000);
    const changes = [
      ["/sandboxes", { templateID: "base" }],
      [`/sandboxes/${running.sandboxId}/pause`, {}],
      [`/sandboxes/${paused.sandboxId}/connect`, { timeout: 60 }],
      ["/varve/keys", {}],
    ] as const;
    for (const [path, body] of changes) {
      const answer = await (await other.request("POST", path, body)).json();
      expect(answer, path).toMatchObject({ code: 503, message: expect.stringMatching(/etcd cannot be reached/) });
    }

    await cluster.etcd.launch();
    await one.service.launch();
    await eventually(() => through(one, paused));
    await eventually(async () => expect(Object.values(await statuses())).toEqual(["ready", "ready", "ready"]));
    expect(await running.files.read("mark")).toBe("on");
  });

  test("when one node dies and another is cut off, nothing safe is lost and nothing has two owners", async () => {
    const [survivor, dead, cut] = cluster.nodes;
    const volume = await Volume.create("fenced", one.sdk);
    const [paused, resumed, bare, restored, writer] = await Promise.all([
      createOn(dead),
      createOn(dead),
      createOn(dead),
      createOn(cut, RESTORED),
      createOn(cut, { volumeMounts: { "/data": volume } }),
    ]);
    await Promise.all([
      startKeeper(restored).then(() => askKeeper(restored, "put a 7")),
      ...[paused, resumed, restored].map((sandbox) => sandbox.files.write("mark", "safe")),
      sh(writer, "echo safe >/data/log"),
    ]);
    await snapshotSafely(restored);
    await Promise.all([paused, resumed, writer].map(pauseSafely));
    await through(dead.server, resumed);
    const [oldRestored, oldWriter] = await Promise.all([through(cut.server, restored), through(cut.server, writer)]);
    await Promise.all([
      restored.files.write("mark", "unsafe"),
      sh(oldWriter, "echo stale >>/data/log; sync /data/log"),
    ]);

    await Promise.all([dead.server.signal("SIGKILL"), cut.cutOff("all")]);
    for (const { pid } of vmsOf(dead.server.directory)) process.kill(pid, "SIGKILL");
    const lastAnswerOfOld = probe(oldRestored);

    expect((await describeOf(bare)).code).toBe(503);

    await eventually(async () => expect(await ownerOf(restored)).toMatch(new RegExp(`^(?!${cut.id})`)));
    const takenAt = performance.now();
    expect(await restored.files.read("mark")).toBe("safe");
    expect(await askKeeper(restored)).toBe("a=7");
    expect(await reasonOfLoss(bare)).toMatch(`Its node, ${dead.name}, was lost.`);
    const name = `lost-${resumed.sandboxId}`;
    expect(await reasonOfLoss(resumed)).toMatch(name);
    expect(await (await eventually(() => Sandbox.create(name, one.sdk))).files.read("mark")).toBe("safe");
    expect((await describeOf(paused)).nodeID).toBe(survivor.id);
    expect(await (await through(other, paused)).files.read("mark")).toBe("safe");
    await reasonOfLoss(writer);
    const heir = await eventually(() => createOn(survivor, { volumeMounts: { "/data": volume } }));
    await sh(heir, "echo heir >>/data/log");
    await heir.kill();

    await Promise.all([reconnect(cut), dead.server.launch()]);
    await Promise.all([rejoined(cut), rejoined(dead)]);
    expect(await lastAnswerOfOld()).toBeLessThan(takenAt);
    expect(vmsOf(cut.server.directory)).toEqual([]);
    expect(await sh(await createOn(cut, { volumeMounts: { "/data": volume } }), "cat /data/log")).toBe("safe\nheir");
  });

  test("a node that was frozen, or lost only etcd, gives up what was taken, and keeps a pause that only it had", async () => {
    const [frozen, , cut] = cluster.nodes;
    const [thawed, severed] = await Promise.all([createOn(frozen, RESTORED), createOn(cut, RESTORED)]);
    const both = [thawed, severed];
    await Promise.all(both.map((sandbox) => sandbox.files.write("mark", "safe").then(() => snapshotSafely(sandbox))));
    const unpublished = await createOn(frozen);
    await unpublished.files.write("mark", "only here");
    const old = await Promise.all([through(frozen.server, thawed), through(cut.server, severed), cut.cutOff("etcd")]);
    await unpublished.pause();
    process.kill(frozen.server.pid, "SIGSTOP");
    using _thaw = { [Symbol.dispose]: () => process.kill(frozen.server.pid, "SIGCONT") };
    const lastAnswerOfSevered = probe(old[1]);

    // It cannot tell this from an outage of etcd, so it answers until it is fenced.
    await setTimeout(LEASE_MS + 1000);
    expect(await severed.files.read("mark")).toBe("safe");
    await eventually(async () => expect(await ownerOf(severed)).toMatch(new RegExp(`^(?!${cut.id})`)));
    const takenAt = performance.now();
    await eventually(async () => expect(await ownerOf(thawed)).toMatch(new RegExp(`^(?!${frozen.id})`)));
    await Promise.all(both.map((sandbox) => sandbox.files.write("mark", "new owner")));
    await reasonOfLoss(unpublished);

    // These wait in its socket, and are the first that it sees when it thaws.
    const waiting = Promise.allSettled([old[0].files.read("mark"), old[0].createSnapshot()]);
    await setTimeout(200);
    process.kill(frozen.server.pid, "SIGCONT");
    expect((await waiting).map(({ status }) => status)).toEqual(["rejected", "rejected"]);
    await eventually(() => expect(vmsOf(cut.server.directory)).toHaveLength(0));
    await reconnect(cut);
    await Promise.all([rejoined(frozen), rejoined(cut)]);
    expect(await lastAnswerOfSevered()).toBeLessThan(takenAt);
    expect(vmsOf(frozen.server.directory)).toEqual([]);
    for (const sandbox of both) expect(await sandbox.files.read("mark")).toBe("new owner");
    const salvaged = await eventually(() => Sandbox.create(`lost-${unpublished.sandboxId}`, one.sdk));
    expect(await salvaged.files.read("mark")).toBe("only here");
  });

  test("nodes put their sandboxes and the keys back into an etcd that has lost everything", async () => {
    const sandbox = await createOn(cluster.nodes[0]);
    const { key: apiKey } = await (await one.request("POST", "/varve/keys", { team: "survivors" })).json();
    await hasCopied(cluster.nodes[0], "survivors");
    await cluster.etcd.stop({ wipe: true });
    await cluster.etcd.launch();
    await eventually(async () =>
      expect(await cluster.etcd.etcdctl("get", `/varve/sandboxes/${sandbox.sandboxId}`)).toMatch("running"),
    );
    await eventually(() => pauseSafely(sandbox));
    expect(await sh(await eventually(() => through(other, sandbox)), "hostname")).toBe(sandbox.sandboxId);
    expect(await eventually(() => Sandbox.list({ ...one.sdk, apiKey }).nextItems())).toEqual([]);
  });

  test("a node joins with no restart of anything, and what it published is usable the moment it dies", async () => {
    // It is never given up, however slow this test is.
    const node = await cluster.addNode(["--node-timeout", "1h"]);
    const sandbox = await createOn(node);
    await sandbox.files.write("mark", "safe");
    const { snapshotId } = await sandbox.createSnapshot();
    await pauseSafely(sandbox);
    await node.server.signal("SIGKILL");
    expect(await (await through(other, sandbox)).files.read("mark")).toBe("safe");
    expect(await (await Sandbox.create(snapshotId, one.sdk)).files.read("mark")).toBe("safe");
    expect((await one.request("GET", "/v2/sandboxes")).headers.get("x-varve-missing-nodes")).toBe(node.id);
    expect((await one.cli("top", "--output", "table")).stdout).toContain(`${node.id} does not answer`);
  });
});
