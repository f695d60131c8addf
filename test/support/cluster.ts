import { randomBytes } from "node:crypto";
import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { NetworkNamespace } from "@varve/native";
import { freePort } from "../../packages/oci-lazy/test/support/registry.ts";
import { TestEtcd } from "./etcd.ts";
import { Minio } from "./minio.ts";
import { addBridge, entering, shell, TestNetwork } from "./network.ts";
import { type Outcome, run, VARVE } from "./run.ts";
import { TestServer } from "./server.ts";
import { TestService } from "./service.ts";

const SUBNET = "10.77.0";
const PREFIX = "cluster";

export interface ClusterOptions {
  readonly nodes: number;
  readonly gateways?: number;
  /** Puts each node and gateway in a network namespace of its own, on one bridge with no route out. */
  readonly isolated?: boolean;
  readonly nodeArgs?: readonly string[];
  readonly gatewayArgs?: readonly string[];
}

/** Where a process listens. The same port of this process's loopback leads there. */
interface Place {
  readonly host: string;
  readonly port: number;
  readonly launcher?: readonly string[];
  readonly namespace?: NetworkNamespace;
}

export interface TestNode {
  readonly id: string;
  readonly name: string;
  readonly server: TestServer;
  /** As other nodes reach it. */
  readonly url: string;
  /** Drops its packets, without a word to either side. It needs `isolated`. */
  cutOff(from: "etcd" | "all"): Promise<void>;
  reconnect(): Promise<void>;
}

export interface TestGateway {
  readonly service: TestService;
  readonly url: string;
  /** For the SDK's calls. */
  readonly sdk: TestServer["sdk"];
  request(method: string, path: string, body?: unknown, headers?: Record<string, string>): Promise<Response>;
  cli(...args: string[]): Promise<Outcome>;
}

/** Real etcd, S3, nodes and gateways. The repository starts with `base`. Each node's key is an admin key of all. */
export class TestCluster implements AsyncDisposable {
  readonly token = randomBytes(16).toString("hex");
  readonly nodes: TestNode[] = [];
  readonly gateways: TestGateway[] = [];
  readonly etcd: TestEtcd;
  readonly minio: Minio;
  readonly #options: ClusterOptions;
  readonly #resources: AsyncDisposableStack;
  /** Ended before the rest, and together. */
  readonly #processes: AsyncDisposable[] = [];
  #network: TestNetwork | undefined;
  #directory = "";
  #places = 0;
  #named = 0;

  private constructor(options: ClusterOptions, etcd: TestEtcd, minio: Minio, resources: AsyncDisposableStack) {
    this.#options = options;
    this.etcd = etcd;
    this.minio = minio;
    this.#resources = resources;
  }

  static async start(options: ClusterOptions): Promise<TestCluster> {
    await using undo = new AsyncDisposableStack();
    const resources = undo.use(new AsyncDisposableStack());
    const etcd = resources.use(await TestEtcd.start());
    const minio = resources.use(await Minio.start());
    const cluster = undo.use(new TestCluster(options, etcd, minio, resources));
    await minio.seed(PREFIX);
    if (options.isolated) await cluster.#buildBridge();
    const all = async (count: number, add: () => Promise<unknown>): Promise<void> => {
      const started = Array.from({ length: count }, add);
      await Promise.allSettled(started);
      await Promise.all(started);
    };
    await all(options.nodes, () => cluster.addNode());
    await all(options.gateways ?? 0, () => cluster.addGateway());
    undo.move();
    return cluster;
  }

  get etcdUrl(): string {
    return this.etcd.url;
  }

  get logs(): string {
    const nodes = this.nodes.map(({ name, server }) => `--- ${name}\n${server.log}`);
    return [...nodes, ...this.gateways.map(({ service }) => `--- gateway\n${service.log}`)].join("");
  }

  async addNode(args: readonly string[] = []): Promise<TestNode> {
    const name = `node-${++this.#named}`;
    const { host, port, launcher, namespace } = await this.#place();
    const repository = this.minio.repository(PREFIX);
    const flags = { host, port, repository, etcd: this.etcdUrl, "node-name": name };
    const server = await TestServer.start({
      args: [
        ...Object.entries(flags).map(([flag, value]) => `--${flag}=${value}`),
        ...(this.#options.nodeArgs ?? []),
        ...args,
      ],
      env: { ...this.minio.env, VARVE_CLUSTER_TOKEN: this.token },
      launcher,
      seeded: false,
    });
    this.#processes.push(server);
    const filter = async (script: string): Promise<void> => {
      if (!namespace) throw new Error("Only a node of an isolated cluster can be cut off.");
      await shell(namespace, `nft -f - <<'END'\ntable inet cut\ndelete table inet cut\n${script}\nEND`);
    };
    const node: TestNode = {
      id: (await server.get("/nodes"))[0].id,
      name,
      server,
      url: `http://${host}:${port}`,
      cutOff(from) {
        // The test's own way in stays open, as for a client on the node's side of the cut.
        const ports = from === "etcd" ? [etcd.port] : [etcd.port, minio.port];
        const rules = [`tcp dport { ${ports} } drop`, from === "all" ? `oif eth0 ip daddr != ${SUBNET}.1 drop` : ""];
        return filter(`table inet cut { chain out { type filter hook output priority 0\n${rules.join("\n")}\n}\n}`);
      },
      reconnect: () => filter(""),
    };
    const { etcd, minio } = this;
    this.nodes.push(node);
    return node;
  }

  /** By default it has its own scheduler, on etcd. */
  async addGateway(source: readonly string[] = ["--etcd", this.etcdUrl]): Promise<TestGateway> {
    const { host, port, launcher } = await this.#place();
    const [url, domain, { apiKey }] = [`http://127.0.0.1:${port}`, `localhost:${port}`, this.nodes[0].server];
    const args = ["gateway", `--host=${host}`, `--port=${port}`, ...source, ...(this.#options.gatewayArgs ?? [])];
    const service = new TestService(args, { VARVE_CLUSTER_TOKEN: this.token }, launcher);
    this.#processes.push(service);
    const gateway: TestGateway = {
      service: await service.launch(),
      url,
      sdk: { apiKey, apiUrl: url, sandboxUrl: url, domain },
      request: (method, path, body, headers) =>
        fetch(url + path, {
          method,
          headers: {
            "x-api-key": apiKey,
            ...(body !== undefined && { "content-type": "application/json" }),
            ...headers,
          },
          body: body === undefined ? undefined : JSON.stringify(body),
        }),
      cli: (...args) => run(VARVE, args, { env: { VARVE_URL: url, VARVE_API_KEY: apiKey } }),
    };
    this.gateways.push(gateway);
    return gateway;
  }

  /** Starts `varve scheduler`, and gives its address for gateways. */
  async addScheduler(
    source: readonly string[] = ["--etcd", this.etcdUrl],
  ): Promise<{ url: string; service: TestService }> {
    const { host, port, launcher } = await this.#place();
    const args = ["scheduler", `--host=${host}`, `--port=${port}`, ...source];
    const service = new TestService(args, { VARVE_CLUSTER_TOKEN: this.token }, launcher);
    this.#processes.push(service);
    return { url: `http://${host}:${port}`, service: await service.launch() };
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await using _rest = this.#resources;
    // A data directory that still has VMs is opened by this process, which must look for S3's keys nowhere else.
    Object.assign(process.env, this.minio.env);
    if (this.#network) await Promise.all(this.nodes.map((node) => node.reconnect()));
    const ended = this.#processes.splice(0).map((one) => one[Symbol.asyncDispose]());
    await Promise.allSettled(ended);
    await Promise.all(ended);
  }

  async #buildBridge(): Promise<void> {
    const network = this.#resources.use(await TestNetwork.start());
    this.#network = network;
    this.#directory = this.#resources.use(await mkdtempDisposable(join(tmpdir(), "varve-cluster-"))).path;
    await addBridge(network.host, `${SUBNET}.1/24`);
  }

  async #place(): Promise<Place> {
    const network = this.#network;
    if (!network) return { host: "127.0.0.1", port: await freePort() };
    const number = 10 + this.#places++;
    const host = `${SUBNET}.${number}`;
    const namespace = await NetworkNamespace.create(join(this.#directory, `${number}`));
    this.#resources.defer(() => namespace.remove());
    const veth = `ip link add v${number} type veth peer eth0 netns ${namespace.path}`;
    await shell(network.host, `${veth}; ip link set v${number} master br0 up`);
    await shell(namespace, `ip address add ${host}/24 dev eth0; ip link set lo up; ip link set eth0 up`);
    // On loopback there as here, since this process may open a data directory, which remembers the address.
    for (const { port } of [this.etcd, this.minio]) network.bring(namespace, port);
    return { host, port: await network.expose(host), launcher: entering(namespace), namespace };
  }
}
