// What the runtime tells its callers.
import type { Content } from "./content.ts";
import type { Settings } from "./model.ts";
import { isBuiltIn } from "./snapshots/base.ts";
import type { Publisher } from "./snapshots/publisher.ts";
import type { SandboxRecord } from "./store/sandbox-records.ts";
import type { SnapshotRecord } from "./store/snapshots.ts";
import type { Store } from "./store/store.ts";
import { type VolumeMount, volumeMountsOf } from "./volumes/mounts.ts";

/** How far a capture has come. From the start it survives a crash of the server. */
export interface Safety {
  readonly powerLoss: boolean;
  /** It is published, and the repository is on S3 or a network file system. */
  readonly nodeLoss: boolean;
  /** The repository has it, so it will get no safer. */
  readonly published: boolean;
  /** What keeps it from being published. The server goes on trying. */
  readonly problem?: string;
}

export interface Resources {
  readonly cpuCount: number;
  readonly memoryMiB: number;
  readonly diskMiB: number;
}

export interface SandboxInfo extends Settings, Resources {
  readonly id: string;
  readonly state: "running" | "paused";
  readonly startedAt: number;
  /** A running sandbox's deadline, or when it was paused. */
  readonly endsAt: number;
  readonly volumeMounts: readonly VolumeMount[];
  readonly pause?: {
    readonly memory: boolean;
    readonly safety: Safety;
    /** The node paused it for lack of memory. It keeps its deadline, and any use resumes it. */
    readonly shelved: boolean;
  };
}

export interface SnapshotInfo extends Resources {
  readonly id: string;
  readonly kind: "template" | "snapshot";
  readonly names: readonly string[];
  /** A built-in template has none. */
  readonly team?: string;
  /** Whether every team may start it. */
  readonly public: boolean;
  /** Of the build that made it, if one did. */
  readonly buildId?: string;
  readonly createdAt: number;
  readonly sandboxId?: string;
  readonly image: string;
  readonly memory: boolean;
  readonly diskLayers: number;
  readonly memoryLayers: number;
  readonly safety: Safety;
}

const resourcesOf = ({ cpuCount, memoryMiB, diskMiB }: Content): Resources => ({ cpuCount, memoryMiB, diskMiB });

function safetyOf({ snapshots, repository }: Store, publisher: Publisher, { id, durability }: SnapshotRecord): Safety {
  const published = durability === "published" && snapshots.bindingsTo(id).every((binding) => binding.published);
  return {
    powerLoss: durability !== "captured",
    nodeLoss: published && repository.objects.offNode,
    published,
    problem: published ? undefined : publisher.problemOf(id),
  };
}

export function describeSandbox(
  store: Store,
  publisher: Publisher,
  record: SandboxRecord,
  shelved: boolean,
): SandboxInfo | undefined {
  const { id, startedAt, endsAt, settings, standing } = record;
  if (standing.state === "lost") return undefined;
  const pause = standing.state === "paused" ? store.snapshots.get(standing.snapshotId) : undefined;
  const content = standing.state === "running" ? store.machines.get(standing.machineId)?.content : pause?.content;
  if (!content) return undefined;
  return {
    ...settings,
    ...resourcesOf(content),
    id,
    state: standing.state,
    startedAt,
    endsAt,
    volumeMounts: volumeMountsOf(id, content),
    pause: pause && { memory: content.memory !== undefined, safety: safetyOf(store, publisher, pause), shelved },
  };
}

export function describeSnapshot(store: Store, publisher: Publisher, record: SnapshotRecord): SnapshotInfo {
  const { id, createdAt, sandboxId, content } = record;
  return {
    ...resourcesOf(content),
    id,
    kind: record.kind === "template" ? "template" : "snapshot",
    names: store.snapshots.namesOf(id),
    team: record.team,
    public: isBuiltIn(record) || record.details?.public === true,
    buildId: record.details?.buildId,
    createdAt,
    sandboxId,
    image: content.image.source,
    memory: content.memory !== undefined,
    diskLayers: content.disk.length,
    memoryLayers: content.memory?.layers.length ?? 0,
    safety: safetyOf(store, publisher, record),
  };
}
