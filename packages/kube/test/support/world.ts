import { Sandbox as Guest } from "e2b";
import { expect, onTestFailed, onTestFinished } from "vitest";
import { eventually } from "../../../../test/support/guests.ts";
import { type Daemon, TestKubernetes } from "../../../../test/support/kube.ts";
import { TestServer } from "../../../../test/support/server.ts";
import { conditionOf } from "../../src/control/conditions.ts";
import { type Kind, type KubeObject, pathOf } from "../../src/control/objects.ts";
import { CLAIM, POOL, SANDBOX, TEMPLATE } from "../../src/kinds.ts";
import { teamOf } from "../../src/varve/client.ts";
import type { Machine } from "../../src/varve/machines.ts";
import { TestRegistry } from "./registry.ts";

export const CONTROLLER_ARGS = ["--resync-seconds=1", "--metrics-port=0"];

/** What all Kubernetes tests share, since it takes long to start. */
export class World implements AsyncDisposable {
  cluster!: TestKubernetes;
  server!: TestServer;
  registry!: TestRegistry;
  controller!: Daemon;
  readonly #cleanup = new AsyncDisposableStack();
  #spaces = 0;

  async start(): Promise<void> {
    const startVarve = async (): Promise<void> => {
      this.registry = this.#cleanup.use(await TestRegistry.start());
      this.server = this.#cleanup.use(await TestServer.start({ env: { VARVE_TEAM_REGISTRIES: this.registry.host } }));
    };
    const [cluster, varve] = await Promise.allSettled([TestKubernetes.start(), startVarve()]);
    if (cluster.status === "rejected") throw cluster.reason;
    this.cluster = this.#cleanup.use(cluster.value);
    if (varve.status === "rejected") throw varve.reason;
    await this.startController();
  }

  async startController(args: readonly string[] = [], url = this.server.url): Promise<void> {
    this.controller = this.cluster.controller({ url, apiKey: this.server.apiKey }, [...CONTROLLER_ARGS, ...args]);
    await this.controller.logged("The controller leads");
  }

  /** A namespace for the running test. When that ends its sandboxes are deleted, and no machine may be left. */
  async space(name = `test-${++this.#spaces}`): Promise<Space> {
    if (name !== "default") await this.cluster.api.request("POST", "/api/v1/namespaces", { metadata: { name } });
    const space = new Space(this, name);
    onTestFailed(() => console.error(this.controller.log.slice(-6000)));
    onTestFinished(() => space.empty(), 120_000);
    return space;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#cleanup.disposeAsync();
  }
}

/** The spec of a Sandbox or a template, of the built-in `base` unless `container` says otherwise. */
export function blueprint(container: object = {}, pod: object = {}): object {
  return { podTemplate: { spec: { containers: [{ name: "main", image: "varve://base", ...container }], ...pod } } };
}

/** One namespace, and its team. */
export class Space {
  readonly name: string;
  readonly #world: World;

  constructor(world: World, name: string) {
    this.#world = world;
    this.name = name;
  }

  kubectl(...args: string[]): Promise<string> {
    return this.#world.cluster.kubectl(["--namespace", this.name, ...args]);
  }

  apply(manifest: string): Promise<string> {
    return this.#world.cluster.kubectl(["--namespace", this.name, "apply", "-f", "-"], manifest);
  }

  create<Item extends KubeObject>(kind: Kind<Item>, name: string, spec: object, metadata: object = {}): Promise<Item> {
    const body = { apiVersion: kind.apiVersion, kind: kind.kind, metadata: { name, ...metadata }, spec };
    return this.#world.cluster.api.request("POST", pathOf(kind, { namespace: this.name }), body);
  }

  patch(kind: Kind, name: string, changes: object): Promise<unknown> {
    const path = pathOf(kind, { namespace: this.name, name });
    return this.#world.cluster.api.request("PATCH", path, changes, "application/merge-patch+json");
  }

  delete(kind: Kind, name?: string): Promise<unknown> {
    return this.#world.cluster.api.request("DELETE", pathOf(kind, { namespace: this.name, name }));
  }

  get<Item extends KubeObject>(kind: Kind<Item>, name: string): Promise<Item | undefined> {
    return this.#world.cluster.api.get(kind, { namespace: this.name, name });
  }

  async list<Item extends KubeObject>(kind: Kind<Item>): Promise<Item[]> {
    return (await this.#world.cluster.api.request<{ items: Item[] }>("GET", pathOf(kind, { namespace: this.name })))
      .items;
  }

  /** Waits until the Ready condition has this reason, and its message that text. */
  reaches<Item extends KubeObject>(
    kind: Kind<Item>,
    name: string,
    reason = "DependenciesReady",
    text = "",
  ): Promise<Item> {
    return eventually(async () => {
      const item = await this.get(kind, name);
      const ready = item && conditionOf(item, "Ready");
      if (item && ready?.reason === reason && ready.message.includes(text)) return item;
      throw new Error(`${kind.kind} ${name} is not ${reason} "${text}", but ${JSON.stringify(ready)}`);
    });
  }

  gone(kind: Kind, name: string): Promise<void> {
    return eventually(async () => expect(await this.get(kind, name)).toBeUndefined());
  }

  /** A template and a pool of the same name. */
  async pool(name: string, replicas: number, template: object = blueprint(), more: object = {}): Promise<void> {
    await this.create(TEMPLATE, name, template);
    await this.create(POOL, name, { replicas, sandboxTemplateRef: { name }, ...more });
  }

  /** The SDK's handle of a Sandbox, once that is ready. */
  async connect(name: string): Promise<Guest> {
    const { status } = await this.reaches(SANDBOX, name);
    return Guest.connect(status?.sandboxID ?? "", this.#world.server.sdk);
  }

  /** What Varve has for the namespace's team. */
  async machines(): Promise<Machine[]> {
    const all: Machine[] = await this.#world.server.get("/v2/sandboxes");
    return all.filter(({ team }) => team === teamOf(this.name));
  }

  async empty(): Promise<void> {
    await Promise.all([this.delete(CLAIM), this.delete(POOL)]);
    await eventually(async () => {
      await this.delete(SANDBOX);
      expect([await this.list(SANDBOX), await this.machines()]).toEqual([[], []]);
    });
  }
}
