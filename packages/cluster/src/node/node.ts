import { hostname } from "node:os";
import { type ClusterLink, type Front, recordOfServerKey } from "@varve/e2b-api/internal";
import { type Runtime, RuntimeError } from "@varve/runtime";
import { Background } from "@varve/runtime/internal";
import type { Logger } from "pino";
import type { Registry } from "prom-client";
import { type ClusterAccess, tokenCheck } from "../access.ts";
import { NodeClient } from "../calls.ts";
import { Etcd } from "../etcd/etcd.ts";
import { Mirror } from "../etcd/mirror.ts";
import type { EtcdSettings } from "../etcd/settings.ts";
import { joinPeers } from "../peers/join.ts";
import { BINDINGS, type NodeRecord, OWNED } from "../records.ts";
import { Announcer } from "./announcer.ts";
import { Bindings } from "./bindings.ts";
import { type Handlers, NodeFront } from "./front.ts";
import { gatewayHandlers } from "./gateway-handlers.ts";
import { clusterLink } from "./link.ts";
import { addMembershipMetrics } from "./metrics.ts";
import { Mover } from "./mover.ts";
import { NodeKeys } from "./node-keys.ts";
import { Presence } from "./presence.ts";
import { Reaper } from "./reaper.ts";
import { Seat } from "./seat.ts";
import { TeamUse } from "./team-use.ts";

const DEFAULT_TIMEOUT_MS = 60_000;

export interface NodeOptions {
  readonly runtime: Runtime;
  readonly etcd: EtcdSettings;
  readonly access: ClusterAccess;
  /** Where gateways and other nodes reach it. */
  readonly url: string;
  /** By default the host's. */
  readonly name?: string;
  readonly labels?: Readonly<Record<string, string>>;
  /** How long after its last sign of life its running sandboxes are lost. */
  readonly timeoutMs?: number;
  /** The server's own, which becomes an admin key of the cluster. */
  readonly apiKey: string;
  readonly logger: Logger;
  readonly registry: Registry;
  /** Cuts every client's connection. */
  disconnect(): void;
}

/** Makes a runtime one node of a cluster. Disposal leaves its sandboxes its own, for a restart to carry on with. */
export class ClusterNode implements AsyncDisposable {
  readonly keys: NodeKeys;
  readonly front: Front;
  readonly link: ClusterLink;
  readonly #resources = new AsyncDisposableStack();
  readonly #presence: Presence;
  readonly #announcer: Announcer;
  readonly #seat: Seat;
  readonly #runtime: Runtime;
  readonly #mover: Mover;
  #accepting = false;
  #leaving = false;

  constructor(options: NodeOptions) {
    const { runtime, access, logger, timeoutMs = DEFAULT_TIMEOUT_MS } = options;
    const { id, dataDirectory } = runtime.node();
    const { url, name = hostname(), labels = {} } = options;
    const isToken = tokenCheck(access);
    if (!runtime.cluster.repository.shared) {
      const message = "A node needs the repository that its cluster shares. Give --repository s3://BUCKET[/PREFIX].";
      throw new RuntimeError("BAD_REQUEST", message);
    }
    const resources = this.#resources;
    const etcd = resources.use(new Etcd(options.etcd));
    const seat = new Seat(etcd, id);
    const client = resources.use(new NodeClient(access));
    const peers = resources.use(joinPeers({ runtime, etcd, access, nodeId: id, logger }));
    const background = new Background(logger);
    const bindings = new Bindings(seat);
    const hasQuota = (team: string): boolean => keys.quotas.has(team);
    const use = new TeamUse({ seat, sandboxes: runtime.sandboxes, background, hasQuota });
    const keys = resources.use(
      new NodeKeys(seat, background, dataDirectory, (team) => use.changed(team, { quota: true })),
    );
    const mover = new Mover({ runtime, seat, client, background, logger });
    const isDraining = (): boolean => mover.draining || !this.#accepting;
    const describe = (): NodeRecord => ({ id, name, url, labels, vmm: runtime.cluster.vmm, draining: isDraining() });
    const cachedLayers = async (): Promise<string[]> =>
      (await runtime.snapshots.layers.cached()).map(({ digest }) => digest);
    const announcer = new Announcer({ runtime, seat, background, describe, cachedLayers });
    const presence = new Presence({
      ...{ runtime, seat, bindings, background, logger, timeoutMs, describe },
      announcements: (lease) => announcer.writes(lease),
      onPermitEnd: options.disconnect,
      onSeated: async (first) => {
        await keys.offer(recordOfServerKey(options.apiKey, `node ${name}`), first);
        for (const team of keys.quotas.keys()) use.changed(team);
      },
    });
    resources.use(presence);
    resources.use(background);
    resources.use(
      new Reaper({ runtime, seat, bindings, background, logger, isDraining, wake: (id) => mover.wake(id) }),
    );
    const onChange = (key: string, binding: unknown): void => {
      const sandbox = key.slice(id.length + 1);
      if (!binding) background.retry(`give up sandbox ${sandbox}`, () => runtime.cluster.recheck(sandbox));
    };
    resources.use(new Mirror(etcd, OWNED, { start: `${id}/`, onChange }));

    runtime.cluster.onUseChange((team) => use.changed(team));
    runtime.cluster.attach({
      record: (sandbox, holding) => bindings.record(sandbox, holding),
      add: (sandbox, holding) => bindings.add(sandbox, holding),
      find: async (sandbox) => {
        const found = await bindings.find(sandbox);
        return found && (mover.draining || this.#leaving) ? { ...found, take: undefined } : found;
      },
      admit: async (team, take) => {
        if (mover.draining) throw new RuntimeError("NODE_FULL", `The node ${name} is being drained. Try a gateway.`);
        if (this.#leaving) throw new RuntimeError("NODE_FULL", `The node ${name} is stopping. Try a gateway.`);
        return await use.admit(team, take);
      },
      settle: (team) => use.settle(team),
      spread: (needs, count) => mover.spread(needs, count),
    });
    runtime.volumes.guardWith(() => {
      if (!presence.mayAnswer) throw new RuntimeError("CLUSTER_UNAVAILABLE", "This node is cut off from its cluster.");
    });

    const handlers: Handlers = {
      ...gatewayHandlers(runtime, keys, options.apiKey),
      lookUp: async ({ sandbox }) => ({ binding: (await etcd.get(BINDINGS, sandbox))?.value }),
      status: () => ({
        node: describe(),
        load: announcer.load(),
        layers: announcer.layers,
        problem: this.#accepting ? mover.problem : "It is starting.",
      }),
      needs: ({ sandbox }) => runtime.cluster.needsOfSandbox(sandbox),
      drain: async ({ draining }) => {
        seat.check();
        mover.setDraining(draining);
        return await announcer.announce().then(() => ({}));
      },
      take: ({ sandbox }) => runtime.cluster.take(sandbox).then(() => ({})),
      fork: ({ seed, count, timeoutMs }) => runtime.cluster.forkFrom(seed, count, timeoutMs),
    };
    this.front = new NodeFront({ seat, logger, handlers, peers, isToken, mayAnswer: () => presence.mayAnswer });
    this.link = clusterLink({ nodeId: id, etcd, client, isToken, isDraining: () => mover.draining });
    addMembershipMetrics(options.registry, { isConnected: () => seat.connected, isDraining: () => mover.draining });
    this.keys = keys;
    this.#seat = seat;
    this.#runtime = runtime;
    this.#mover = mover;
    this.#presence = presence;
    this.#announcer = announcer;
  }

  /** False while it is cut off from its cluster, and refuses every request. */
  get mayAnswer(): boolean {
    return this.#presence.mayAnswer;
  }

  /** Waits for etcd, unless the node was a member before. Until `accept`, schedulers give it no work. */
  async join(): Promise<void> {
    await this.keys.load();
    await this.#presence.start();
    if (this.#seat.connected) await this.keys.ready;
  }

  async accept(): Promise<void> {
    this.#accepting = true;
    await this.#announcer.announce().catch(() => {});
    for (const sandbox of this.#runtime.cluster.restoredIds()) this.#mover.wake(sandbox);
  }

  /** Takes no more work, and leaves every sandbox paused and published, for any node to resume. */
  async leave(): Promise<void> {
    this.#accepting = false;
    this.#leaving = true;
    await this.#announcer.announce().catch(() => {});
    try {
      await this.#runtime.pauseAll();
    } finally {
      await this.#runtime.publishAll();
      await this.#runtime.cluster.flush();
    }
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#resources.disposeAsync();
  }
}
