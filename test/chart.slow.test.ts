// The chart's nodes and gateway, run as their pods say, each in process, mount and network namespaces of its own.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempDisposable, readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { NetworkNamespace } from "@varve/native";
import { Sandbox } from "e2b";
import { afterAll, beforeAll, describe, expect, onTestFailed, test, vi } from "vitest";
import { containerOf, DEPLOY, probesOf, processOf, renderChart } from "./support/chart.ts";
import { TestEtcd } from "./support/etcd.ts";
import { BUCKET, Minio } from "./support/minio.ts";
import { addBridge, entering, HOST, shell, TestNetwork } from "./support/network.ts";
import { VARVE } from "./support/run.ts";
import { whyMissing } from "./support/tools.ts";

const PODS = "10.77.0";
const HUB = `${PODS}.1`;
/** Public, as some clusters' are, so that Varve's own block on private ranges does not cover them. */
const [MACHINE, SERVICE] = ["198.51.100.1", "192.0.2.1"];
const SECRET = { "api-key": `e2b_${"5".repeat(40)}`, "cluster-token": "the-token-of-this-test" };
const PATIENTLY = { timeout: 100_000, interval: 100 };

interface Pod {
  readonly url: string;
  readonly dataDirectory: string;
  /** Resolves once all its probes pass. */
  start(): Promise<void>;
  /** Signals the container's first process, and gives its exit status. */
  end(signal: NodeJS.Signals): Promise<number | null>;
  /** Runs a script among its processes. */
  exec(script: string): Promise<string>;
}

const skipped = whyMissing("etcd", "minio", "helm");

describe.skipIf(skipped)(skipped ?? "the chart's pods", () => {
  const resources = new AsyncDisposableStack();
  let network: TestNetwork;
  let minio: Minio;
  let manifests: string;
  let directory: string;
  let log = "";
  let pods = 1;
  let nodes: Record<string, Pod>;
  let gateway: Pod;
  let sandbox: Sandbox;

  async function makePod(component: string, machine: string): Promise<Pod> {
    const link = `pod${++pods}`;
    const address = `${PODS}.${pods}`;
    const namespace = resources.adopt(await NetworkNamespace.create(join(directory, link)), (it) => it.remove());
    await shell(network.host, `ip link add ${link} type veth peer eth0 netns ${namespace.path}`);
    await shell(network.host, `ip link set ${link} master br0 up`);
    await shell(namespace, `ip address add ${address}/24 dev eth0; ip link set lo up; ip link set eth0 up`);
    await shell(namespace, `ip route add default via ${HUB}`);
    const container = containerOf(manifests, component);
    const fields = { "status.podIP": address, "status.hostIP": MACHINE, "spec.nodeName": machine };
    const { argv, env } = processOf(container, { ...fields, ...SECRET });
    const dataDirectory = join(directory, `${link}-data`);
    const PATH = [DEPLOY, dirname(VARVE), process.env.PATH].join(":");
    const reach = async (port: string | number): Promise<string> =>
      `http://127.0.0.1:${await network.expose(address, Number(port))}`;
    const probes = await Promise.all(probesOf(container).map(async (url) => (await reach(url.port)) + url.pathname));
    let running: { pid?: number; ended: Promise<number | null> } | undefined;
    const firstProcess = async (): Promise<number> =>
      Number(await readFile(`/proc/${running?.pid}/task/${running?.pid}/children`, "utf8").catch(() => 0));
    const pod: Pod = {
      url: await reach(container.ports?.find(({ name }) => name === "api")?.containerPort ?? 0),
      dataDirectory,
      async start() {
        const [program, ...args] = [...entering(namespace), "unshare", "--pid", "--kill-child", "--mount-proc"];
        const child = spawn(program, [...args, ...argv], {
          env: { PATH, ...minio.env, ...env, ...(env.VARVE_DATA_DIR && { VARVE_DATA_DIR: dataDirectory }) },
          stdio: ["ignore", "ignore", "pipe"],
        });
        running = { pid: child.pid, ended: once(child, "exit").then(([status]) => status) };
        child.stderr.setEncoding("utf8").on("data", (text: string) => {
          log += `${machine} ${component}: ${text}`;
        });
        const passes = async (url: string): Promise<boolean> => (await fetch(url).catch(() => undefined))?.ok ?? false;
        const isSettled = async (): Promise<boolean> =>
          child.exitCode !== null || (await Promise.all(probes.map(passes))).every(Boolean);
        await vi.waitUntil(isSettled, PATIENTLY);
        expect(child.exitCode, log).toBe(null);
      },
      async end(signal) {
        const pid = await firstProcess();
        if (pid > 1) process.kill(pid, signal);
        return (await running?.ended) ?? null;
      },
      exec: async (script) => shell(namespace, `nsenter --target ${await firstProcess()} --pid --mount ${script}`),
    };
    return pod;
  }

  const sdk = () => ({ apiKey: SECRET["api-key"], apiUrl: gateway.url, sandboxUrl: gateway.url, domain: "localhost" });

  async function get<Result>(path: string): Promise<Result> {
    return (await (await fetch(gateway.url + path, { headers: { "x-api-key": SECRET["api-key"] } })).json()) as Result;
  }

  async function machineOfSandbox(): Promise<string> {
    const { nodeID } = await get<{ nodeID: string }>(`/sandboxes/${sandbox.sandboxId}`);
    return (
      (await get<{ nodeID: string; name: string }[]>("/varve/nodes")).find((it) => it.nodeID === nodeID)?.name ?? ""
    );
  }

  /** Only the guest's memory has this. */
  const recall = (): Promise<string> => sandbox.files.read("/dev/shm/note").catch(String);

  beforeAll(async () => {
    directory = resources.use(await mkdtempDisposable(join(tmpdir(), "varve-chart-"))).path;
    const etcd = resources.use(await TestEtcd.start());
    minio = resources.use(await Minio.start());
    await minio.seed("chart");
    network = resources.use(await TestNetwork.start());
    await addBridge(network.host, `${HUB}/24`);
    await shell(network.host, `ip address add ${MACHINE}/32 dev lo; ip address add ${SERVICE}/32 dev lo`);
    for (const { port } of [etcd, minio]) network.bring(network.host, port);
    network.serve(
      network.host,
      80,
      createServer((_, response) => response.end("reached")),
    );
    manifests = await renderChart({
      clusterCIDRs: [`${PODS}.0/24`, "192.0.2.0/24"],
      etcd: { endpoints: [`http://${HUB}:${etcd.port}`] },
      repository: { url: `s3://${BUCKET}/chart?endpoint=http://${HUB}:${minio.port}` },
      node: {
        labels: { zone: "a" },
        network: { dns: [HUB], allow: ["10.0.0.0/8"] },
        extraArgs: ["--pool-size=0"],
      },
    });
    nodes = { one: await makePod("node", "one"), two: await makePod("node", "two") };
    gateway = await makePod("gateway", "one");
    const all = [...Object.values(nodes), gateway];
    resources.defer(async () => void (await Promise.all(all.map((pod) => pod.end("SIGTERM")))));
    await Promise.all(all.map((pod) => pod.start()));
    sandbox = await Sandbox.create({ ...sdk(), timeoutMs: 3_600_000 });
    await sandbox.files.write("/dev/shm/note", "remembered");
  });
  afterAll(async () => {
    await sandbox?.kill().catch(() => {});
    await resources.disposeAsync();
  });
  const showLogOnFailure = (): void => onTestFailed(() => console.error(log));

  test("join under their machines' names, with their labels", async () => {
    const listed = await get<{ name: string }[]>("/varve/nodes");
    expect(listed.toSorted((a, b) => a.name.localeCompare(b.name))).toMatchObject(
      ["one", "two"].map((name) => ({ name, status: "ready", labels: { zone: "a" } })),
    );
    expect(log).not.toContain("is no setting");
  });

  test("keep guests from pods, services and the machine, whatever is allowed", async () => {
    const script = `for to in ${HOST.public} ${HOST.private} ${HUB} ${SERVICE} ${MACHINE}; do
      (: </dev/tcp/$to/80) 2>/dev/null && echo $to; done; true`;
    const { stdout } = await sandbox.commands.run(script, { timeoutMs: 0 });
    expect(stdout.trim().split("\n")).toEqual([HOST.public, HOST.private]);
  });

  test("start a dead server again, under its VMs", async () => {
    showLogOnFailure();
    const node = nodes[await machineOfSandbox()];
    const pid = Number.parseInt(await readFile(join(node.dataDirectory, "server.lock"), "utf8"), 10);
    await node.exec(`kill -KILL ${pid}`);
    await expect.poll(recall, PATIENTLY).toBe("remembered");
    expect(log).toContain("the server ended with status 137");
  });

  test("move their sandboxes away before they stop, and pause those that have nowhere to go", async () => {
    showLogOnFailure();
    const first = await machineOfSandbox();
    expect(await nodes[first].end("SIGTERM")).toBe(0);
    const second = await machineOfSandbox();
    expect(second).not.toBe(first);
    expect(await recall()).toBe("remembered");

    expect(await nodes[second].end("SIGTERM")).toBe(0);
    await nodes[first].start();
    await expect
      .poll(() => Sandbox.connect(sandbox.sandboxId, sdk()).then(recall, String), PATIENTLY)
      .toBe("remembered");
    expect(await machineOfSandbox()).toBe(first);
  });
});
