import { isDeepStrictEqual } from "node:util";
import type { Strings } from "../control/objects.ts";
import type { Sandbox } from "../kinds.ts";
import type { Environment } from "../pod/environment.ts";
import type { Egress, Network } from "../pod/network.ts";
import { segment, unless, type VarveClient } from "./client.ts";
import { imageConfigSchema, type Origin } from "./images.ts";
import type { Mount } from "./volumes.ts";

/** The longest that Varve takes. A machine ends when its Sandbox says so. */
const TIMEOUT_SECONDS = 2 ** 31 - 1;

/** A machine's metadata, by which any later controller finds it. */
export const MARKS = {
  cluster: "varve.dev/cluster",
  namespace: "varve.dev/namespace",
  name: "varve.dev/sandbox",
  uid: "varve.dev/sandbox-uid",
  attempt: "varve.dev/attempt",
  image: "varve.dev/image-config",
} as const;

/** One of Varve's sandboxes. Here that word is the Kubernetes kind's. */
export interface Machine {
  readonly sandboxID: string;
  readonly team: string;
  readonly nodeID: string;
  readonly state: "running" | "paused";
  /** Paused by its node for lack of memory. Any use wakes it. */
  readonly shelved?: boolean;
  readonly endAt: string;
  readonly metadata: Strings;
  /** These two are not in lists. */
  readonly envdAccessToken?: string;
  readonly network?: Partial<Egress>;
}

export interface MachinePlan {
  readonly origin: Origin;
  readonly environment: Environment;
  readonly network: Network;
  readonly mounts: readonly Mount[];
}

export const attemptOf = ({ status }: Sandbox): number => status?.attempt ?? 0;

export const imageConfigOf = ({ metadata }: Machine): Origin["config"] =>
  imageConfigSchema.parse(JSON.parse(metadata[MARKS.image] ?? "{}"));

export const hasEgress = ({ network: { allowOut = [], denyOut = [] } = {} }: Machine, egress: Egress): boolean =>
  isDeepStrictEqual({ allowOut, denyOut }, egress);

/** The machines of one Kubernetes cluster. Other clusters may share the server. */
export class Machines {
  readonly #varve: VarveClient;
  readonly #cluster: string;

  constructor(varve: VarveClient, cluster: string) {
    this.#varve = varve;
    this.#cluster = cluster;
  }

  /** Oldest first. Without a Sandbox, the whole cluster's. */
  list(sandbox?: Sandbox): Promise<Machine[]> {
    const marks = { [MARKS.cluster]: this.#cluster, ...(sandbox && { [MARKS.uid]: sandbox.metadata.uid }) };
    const query = { metadata: `${new URLSearchParams(marks)}`, order: "asc" };
    return this.#varve.list("/v2/sandboxes", query, sandbox?.metadata.namespace);
  }

  /** Undefined only if it is certainly gone. */
  get({ metadata: { namespace } }: Sandbox, id: string): Promise<Machine | undefined> {
    return this.#varve.call<Machine>("GET", `/sandboxes/${segment(id)}`, { namespace }).catch(unless(404));
  }

  /** The ID of the machine that this attempt has made, if no controller lived to record it. */
  async unrecorded(sandbox: Sandbox): Promise<string | undefined> {
    const all = await this.list(sandbox);
    return all.find(({ metadata }) => metadata[MARKS.attempt] === `${attemptOf(sandbox)}`)?.sandboxID;
  }

  /** However often it is called, one attempt makes one machine. */
  async create(sandbox: Sandbox, { origin, environment, network, mounts }: MachinePlan): Promise<string> {
    const { namespace, name, uid } = sandbox.metadata;
    const body = {
      templateID: origin.template,
      timeout: TIMEOUT_SECONDS,
      // An SDK can shorten the deadline. That must not cost the memory.
      autoPause: true,
      envVars: Object.fromEntries(environment),
      network: { ...network.egress, allowPublicTraffic: network.allowPublicTraffic },
      volumeMounts: mounts,
      metadata: {
        [MARKS.cluster]: this.#cluster,
        [MARKS.namespace]: namespace,
        [MARKS.name]: name,
        [MARKS.uid]: uid,
        [MARKS.attempt]: `${attemptOf(sandbox)}`,
        [MARKS.image]: JSON.stringify(origin.config),
      },
    };
    const headers = { "idempotency-key": `kube-${uid}-${attemptOf(sandbox)}` };
    return (await this.#varve.call<Machine>("POST", "/v2/sandboxes", { namespace, body, headers })).sandboxID;
  }

  /** Resumes it, and lifts any deadline that an SDK has given it. */
  async keepRunning({ sandboxID, state, endAt }: Machine): Promise<void> {
    if (state === "running" && Date.parse(endAt) - Date.now() > 500 * TIMEOUT_SECONDS) return;
    await this.#varve.call("POST", `/v2/sandboxes/${segment(sandboxID)}/connect`, {
      body: { timeout: TIMEOUT_SECONDS },
    });
  }

  async restrict({ sandboxID }: Machine, egress: Egress): Promise<void> {
    await this.#varve.call("PUT", `/sandboxes/${segment(sandboxID)}/network`, { body: egress });
  }

  async pause({ sandboxID, state, shelved }: Machine): Promise<void> {
    if (state === "paused" && !shelved) return;
    await this.#varve.call("POST", `/sandboxes/${segment(sandboxID)}/pause`, { body: {} });
  }

  /** Returns only once it is certainly gone. */
  async kill(id: string, namespace?: string): Promise<void> {
    await this.#varve.call("DELETE", `/sandboxes/${segment(id)}`, { namespace }).catch(unless(404));
  }
}
