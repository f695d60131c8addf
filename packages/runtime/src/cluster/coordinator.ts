// What a runtime needs of a cluster. `@varve/cluster` provides it, from etcd.
import { RuntimeError } from "../errors.ts";
import type { SandboxInfo } from "../info.ts";
import type { Quota } from "../lifecycle/quotas.ts";
import type { VmmIdentity } from "../vmm/vmm.ts";

/** What the cluster knows of a sandbox: enough for another node to carry on. */
export interface Holding {
  readonly team: string;
  readonly state: "running" | "paused" | "lost";
  /** Paused: its pause, once that is published. Any node may then take the sandbox. */
  readonly pause?: string;
  /** An earlier published pause, which is what remains if the node dies. */
  readonly fallback?: string;
  /** Its node paused it unasked, so to its owner it runs until this time. */
  readonly shelvedUntil?: number;
  /** It asked to be restored if its node dies, and this is its deadline. */
  readonly restoreUntil?: number;
  /** Lost: why. */
  readonly reason?: string;
}

export interface Found {
  readonly holding: Holding;
  readonly node: string;
  /** Whether it is this node's. */
  readonly own: boolean;
  /** Makes it this node's, unless it has changed since. A node that is draining has no such call. */
  readonly take?: () => Promise<boolean>;
}

/** What a start asks of a node. */
export interface Needs {
  readonly memoryMiB: number;
  /** What saved its memory. Without it the start is a boot, which any node can do. */
  readonly vmm?: VmmIdentity;
  readonly layers: { readonly digest: string; readonly size: number }[];
}

/** Another node's part of a fork. */
export interface ForkShare {
  readonly count: number;
  /** Gives the children that started. If it rejects, some may have. */
  start(seed: string, timeoutMs: number): Promise<SandboxInfo[]>;
}

/** A call that cannot reach the cluster fails with `CLUSTER_UNAVAILABLE`, and may yet take effect. */
export interface Coordinator {
  /** Writes a holding of this node's, or with `undefined` deletes it. Gives false if the sandbox is not this node's. */
  record(id: string, holding: Holding | undefined): Promise<boolean>;
  /** Writes the holding of a sandbox that has none. Gives false if another node has it. */
  add(id: string, holding: Holding): Promise<boolean>;
  find(id: string): Promise<Found | undefined>;
  /** Calls `take` with what the team uses on other nodes, so that no two nodes give out the same share. */
  admit(team: string, take: (elsewhere?: Quota) => Disposable): Promise<Disposable>;
  /** Resolves when other nodes can see the shares that the team has given back, or that has failed. */
  settle(team: string): Promise<void>;
  /** Says which other nodes should start some of a fork's children. */
  spread(needs: Needs, count: number): Promise<ForkShare[]>;
}

const unavailable = (): Promise<never> =>
  Promise.reject(new RuntimeError("CLUSTER_UNAVAILABLE", "This node has not joined its cluster yet. Check etcd."));

/** For a node that has not joined yet, or is only opened to be stopped. */
export const DETACHED: Coordinator = {
  record: unavailable,
  add: unavailable,
  find: unavailable,
  admit: async (_team, take) => take(),
  settle: async () => {},
  spread: async () => [],
};
