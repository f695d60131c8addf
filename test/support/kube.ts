import { type ChildProcess, spawn } from "node:child_process";
import { generateKeyPairSync, randomBytes } from "node:crypto";
import { once } from "node:events";
import { mkdtempDisposable, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { KubeConfig } from "@kubernetes/client-node";
import { KubeClient } from "../../packages/kube/src/control/kube-client.ts";
import { freePort } from "../../packages/oci-lazy/test/support/registry.ts";
import { CHART } from "./chart.ts";
import { TestEtcd } from "./etcd.ts";
import { type Outcome, output, run, VARVE } from "./run.ts";
import { tool, whyMissing } from "./tools.ts";

const START_MS = 120_000;
/** Where the chart's release is. */
export const SYSTEM_NAMESPACE = "varve-system";

export const whyNoKubernetes = (): string | undefined =>
  whyMissing("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm");

/** A program that runs until it is disposed of. */
export class Daemon implements AsyncDisposable {
  /** Its standard error. */
  log = "";
  readonly child: ChildProcess;
  readonly exited: Promise<unknown>;

  constructor(program: string, args: readonly string[], env: NodeJS.ProcessEnv = {}) {
    this.child = spawn(program, args, { env, stdio: ["ignore", "ignore", "pipe"] });
    this.exited = once(this.child, "close");
    this.child.stderr?.setEncoding("utf8").on("data", (text: string) => {
      this.log += text;
    });
  }

  async until(holds: () => boolean | Promise<boolean>): Promise<void> {
    for (const deadline = Date.now() + START_MS; !(await holds()); await setTimeout(50)) {
      if (this.child.exitCode !== null || Date.now() > deadline)
        throw new Error(`${this.child.spawnfile} did not get there:\n${this.log.slice(-4000)}`);
    }
  }

  logged(text: string): Promise<void> {
    return this.until(() => this.log.includes(text));
  }

  /** Gives the exit status. */
  async signal(signal: NodeJS.Signals): Promise<number | null> {
    this.child.kill(signal);
    await this.exited;
    return this.child.exitCode;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.signal("SIGKILL");
  }
}

const flagsOf = (flags: Record<string, string | number | boolean>): string[] =>
  Object.entries(flags).map(([name, value]) => `--${name}=${value}`);

/**
 * A real control plane on loopback, with RBAC, garbage collection and quotas, and the chart's CRDs and controller's
 * role. It has no kubelet.
 */
export class TestKubernetes implements AsyncDisposable {
  /** An administrator's. */
  readonly kubeconfig: string;
  /** That of the chart's service account. */
  readonly controllerKubeconfig: string;
  readonly #directory: string;
  readonly #port: number;
  readonly #cleanup: AsyncDisposableStack;
  readonly #token = randomBytes(16).toString("hex");
  #api: KubeClient | undefined;

  private constructor(directory: string, port: number, cleanup: AsyncDisposableStack) {
    this.#directory = directory;
    this.#port = port;
    this.#cleanup = cleanup;
    this.kubeconfig = join(directory, "admin.json");
    this.controllerKubeconfig = join(directory, "controller.json");
  }

  static async start(): Promise<TestKubernetes> {
    await using undo = new AsyncDisposableStack();
    const cleanup = undo.use(new AsyncDisposableStack());
    const { path } = cleanup.use(await mkdtempDisposable(join(tmpdir(), "varve-kube-")));
    const cluster = new TestKubernetes(path, await freePort(), cleanup);
    await cluster.#startApiServer(cleanup.use(await TestEtcd.start()));
    await cluster.#install();
    undo.move();
    return cluster;
  }

  /** An administrator's client, for where a run of kubectl would be too slow. */
  get api(): KubeClient {
    if (!this.#api) {
      const config = new KubeConfig();
      config.loadFromFile(this.kubeconfig);
      this.#api = this.#cleanup.use(new KubeClient(config));
    }
    return this.#api;
  }

  /** Gives the trimmed output of a command that must succeed. */
  kubectl(args: readonly string[], input?: string): Promise<string> {
    return output(tool("kubectl"), args, { env: this.#env, input });
  }

  tryKubectl(args: readonly string[], input?: string): Promise<Outcome> {
    return run(tool("kubectl"), args, { env: this.#env, input });
  }

  helm(args: readonly string[]): Promise<string> {
    return output(tool("helm"), args, { env: this.#env });
  }

  /** `varve controller`, with no rights but the chart's. It logs "The controller leads" once it does. */
  controller(server: { readonly url: string; readonly apiKey: string }, args: readonly string[] = []): Daemon {
    const flags = flagsOf({ url: server.url, kubeconfig: this.controllerKubeconfig });
    const env = { ...process.env, VARVE_API_KEY: server.apiKey };
    return this.#cleanup.use(new Daemon(VARVE, ["controller", ...flags, ...args], env));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#cleanup.disposeAsync();
  }

  get #env(): Record<string, string> {
    return { KUBECONFIG: this.kubeconfig, HOME: this.#directory };
  }

  #writeKubeconfig(path: string, token: string, namespace: string): Promise<void> {
    const cluster = {
      server: `https://127.0.0.1:${this.#port}`,
      "certificate-authority": join(this.#directory, "apiserver.crt"),
    };
    const config = {
      apiVersion: "v1",
      kind: "Config",
      clusters: [{ name: "test", cluster }],
      users: [{ name: "test", user: { token } }],
      contexts: [{ name: "test", context: { cluster: "test", user: "test", namespace } }],
      "current-context": "test",
    };
    return writeFile(path, JSON.stringify(config), { mode: 0o600 });
  }

  async #startApiServer(etcd: TestEtcd): Promise<void> {
    const [key, tokens] = [join(this.#directory, "accounts.key"), join(this.#directory, "tokens.csv")];
    await writeFile(
      key,
      generateKeyPairSync("ec", { namedCurve: "P-256" }).privateKey.export({ type: "sec1", format: "pem" }),
    );
    await writeFile(tokens, `${this.#token},admin,admin,system:masters\n`);
    await this.#writeKubeconfig(this.kubeconfig, this.#token, "default");
    const flags = flagsOf({
      "etcd-servers": etcd.url,
      "cert-dir": this.#directory,
      "bind-address": "127.0.0.1",
      "advertise-address": "127.0.0.1",
      "secure-port": this.#port,
      "endpoint-reconciler-type": "none",
      "service-cluster-ip-range": "10.96.0.0/24",
      "authorization-mode": "RBAC",
      "enable-admission-plugins": "OwnerReferencesPermissionEnforcement",
      "allow-privileged": true,
      "token-auth-file": tokens,
      "service-account-issuer": "https://kubernetes.default.svc",
      "service-account-key-file": key,
      "service-account-signing-key-file": key,
    });
    const server = this.#cleanup.use(new Daemon(tool("kube-apiserver"), flags));
    const isUp = (): Promise<boolean> =>
      this.api.request("GET", "/api/v1/namespaces/kube-system").then(Boolean, () => false);
    await server.until(isUp);
  }

  async #install(): Promise<void> {
    const only = ["--namespace", SYSTEM_NAMESPACE, "--show-only", "templates/controller-rbac.yaml"];
    const [roles] = await Promise.all([
      this.helm(["template", "varve", CHART, ...only, "--values", join(CHART, "example-values.yaml")]),
      this.api.request("POST", "/api/v1/namespaces", { metadata: { name: SYSTEM_NAMESPACE } }),
    ]);
    await this.kubectl(["create", "--namespace", SYSTEM_NAMESPACE, "-f", join(CHART, "crds"), "-f", "-"], roles);
    await this.kubectl(["wait", "--for=condition=Established", "crd", "--all", "--timeout=120s"]);
    // Only now, since it looks for new kinds just twice a minute.
    const flags = flagsOf({
      kubeconfig: this.kubeconfig,
      controllers: "garbagecollector,resourcequota,namespace",
      "leader-elect": false,
      "secure-port": 0,
      "kube-api-qps": 500,
      "kube-api-burst": 500,
    });
    this.#cleanup.use(new Daemon(tool("kube-controller-manager"), flags));
    const path = `/api/v1/namespaces/${SYSTEM_NAMESPACE}/serviceaccounts/varve-controller/token`;
    const { status } = await this.api.request<{ status: { token: string } }>("POST", path, {
      spec: { expirationSeconds: 86_400 },
    });
    await this.#writeKubeconfig(this.controllerKubeconfig, status.token, SYSTEM_NAMESPACE);
  }
}
