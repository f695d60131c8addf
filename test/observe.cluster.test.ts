import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { Sandbox } from "e2b";
import { Registry } from "prom-client";
import { afterAll, beforeAll, expect, test } from "vitest";
import { Metrics as ControllerMetrics } from "../packages/kube/src/metrics.ts";
import { TestCluster, type TestGateway } from "./support/cluster.ts";
import { eventually } from "./support/guests.ts";
import { linesOf, probesOf, Scrape } from "./support/metrics.ts";
import { output } from "./support/run.ts";
import type { TestService } from "./support/service.ts";

const ROOT = join(import.meta.dirname, "..");
const RULES = join(ROOT, "deploy/prometheus");
const METRICS = ["--metrics-port", "0"];

let cluster: TestCluster;
let gateway: TestGateway;
let scheduler: TestService;
let sandbox: Sandbox;
beforeAll(async () => {
  cluster = await TestCluster.start({ nodes: 2, nodeArgs: METRICS, gatewayArgs: METRICS });
  const { url, service } = await cluster.addScheduler(["--etcd", cluster.etcdUrl, ...METRICS]);
  [scheduler, gateway] = [service, await cluster.addGateway(["--scheduler", url])];
  sandbox = await Sandbox.create(gateway.sdk);
});
afterAll(async () => {
  await using _cluster = cluster;
  await sandbox?.kill();
});

async function nodesByOwnership(): Promise<TestCluster["nodes"]> {
  const { nodeID } = (await (await gateway.request("GET", `/sandboxes/${sandbox.sandboxId}`)).json()) as {
    nodeID: string;
  };
  return cluster.nodes.toSorted((a, b) => Number(b.id === nodeID) - Number(a.id === nodeID));
}

test("each process is ready and passes promtool, and rules and manual name only metrics that exist", async () => {
  const [{ server }] = await nodesByOwnership();
  const processes = [server, gateway.service, scheduler];
  for (const one of processes) expect((await fetch(`${probesOf(one)}/ready`)).status).toBe(200);
  const scrapes = await Promise.all(processes.map(Scrape.of));
  for (const scrape of scrapes) await scrape.lint();
  const [node, , placing] = scrapes;
  expect(node.sum("varve_cluster_connected")).toBe(1);
  expect(node.sum("varve_cache_fetched_bytes_total")).toBeGreaterThan(2 ** 20);
  for (const result of ["hit", "miss"]) expect(node.sum("varve_cache_read_bytes_total", { result })).toBeGreaterThan(0);
  expect(placing.sum("varve_scheduler_nodes", { state: "ready" })).toBe(2);
  expect(placing.sum("varve_scheduler_call_seconds_count", { call: "schedule", outcome: "ok" })).toBe(1);

  const controller = new Registry();
  new ControllerMetrics(controller, () => true);
  const known = [...scrapes, new Scrape(await controller.metrics())].flatMap(({ names }) => names);
  const [rules, manual] = await Promise.all(
    [join(RULES, "alerts.yaml"), join(ROOT, "docs/operations.md")].map((path) => readFile(path, "utf8")),
  );
  const named = (rules + manual)
    .match(/\b(varve|process)_\w+/g)
    ?.map((name) => name.replace(/_(bucket|count|sum)$/, ""));
  expect(known).toEqual(expect.arrayContaining([...new Set(named)]));
  expect(known.filter((name) => name.startsWith("varve_") && !named?.includes(name))).toEqual([]);
  for (const [, alert] of rules.matchAll(/alert: (\w+)/g)) expect(manual).toContain(`\`${alert}\``);
});

test("each alert fires when it should, and only then", async () => {
  expect(await output("promtool", ["check", "rules", join(RULES, "alerts.yaml")])).toContain("SUCCESS");
  expect(await output("promtool", ["test", "rules", join(RULES, "alerts.test.yaml")])).toContain("SUCCESS");
});

test("a request has one ID at the gateway, at the node and in its answer", async () => {
  const [{ server }] = await nodesByOwnership();
  const { sandboxId } = sandbox;
  const answer = await gateway.request("POST", `/sandboxes/${sandboxId}/timeout`, { timeout: 600 });
  const requestId = answer.headers.get("x-request-id");
  expect(requestId).toMatch(/^[\da-f-]{36}$/);
  for (const one of [gateway.service, server]) {
    await eventually(() => expect(linesOf(one)).toContainEqual(expect.objectContaining({ requestId, sandboxId })));
    expect(one.log).not.toContain(cluster.token);
  }
});

test("'varve top' shows every node, and a log's end follows its sandbox to another", async () => {
  const { sandboxId } = sandbox;
  const { stdout } = await gateway.cli("top", "--output", "table");
  for (const id of [...cluster.nodes.map(({ id }) => id), sandboxId]) expect(stdout).toContain(id);

  const [owner, other] = await nodesByOwnership();
  await sandbox.pause();
  const backlog = async (): Promise<number> => (await Scrape.of(owner.server)).sum("varve_upload_backlog_snapshots");
  await eventually(async () => expect(await backlog()).toBe(0));
  const { logs } = await eventually(() => other.server.get(`/v2/sandboxes/${sandboxId}/logs`));
  expect(JSON.stringify(logs)).toMatch(/created.*paused.*taken over/);
});
