// Captures that leave their sandbox running: snapshots and forks.
import { type Fork, readSeed, spreadFork } from "../cluster/forks.ts";
import { blobsOf, type Content } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import { newId } from "../ids.ts";
import { describeSandbox, describeSnapshot, type SandboxInfo, type SnapshotInfo } from "../info.ts";
import { idOf, type StageTimer } from "../metrics/operations.ts";
import type { Publisher } from "../snapshots/publisher.ts";
import { checkedName } from "../store/names.ts";
import { childSettings, withResolvedNames } from "./identity.ts";
import { sandboxNotFound } from "./states.ts";
import { inTurn, type TurnParts } from "./turns.ts";

const FORK_CHILDREN_MAX = 100;

export interface SnapshotOptions {
  readonly name?: string;
  readonly memory?: boolean;
}

export type ForkOptions = Pick<Fork, "count" | "timeoutMs">;

interface Parts extends TurnParts {
  readonly publisher: Publisher;
}

export async function takeSnapshot(parts: Parts, id: string, options: SnapshotOptions): Promise<SnapshotInfo> {
  const { host, transitions, publisher } = parts;
  const { snapshots, ownership } = host.store;
  const name = options.name === undefined ? undefined : checkedName(options.name);
  return inTurn(parts, "snapshot", id, async (record) => {
    const head = { id: newId(), kind: "snapshot", sandboxId: id, durability: "captured", offered: false } as const;
    // What another node would restore: the same layers, with the sandbox's settings.
    const checkpointId = ownership.restores(record) ? newId() : undefined;
    let info: SnapshotInfo | undefined;
    const commit = (content: Content): void => {
      const snapshot = { ...head, team: record.settings.team, createdAt: Date.now(), content };
      snapshots.insert(snapshot);
      if (checkpointId) snapshots.insert({ ...snapshot, id: checkpointId, kind: "pause", team: undefined });
      if (name !== undefined) snapshots.bind(name, snapshot.id);
      info = describeSnapshot(host.store, publisher, snapshot);
    };
    await host.operations.time("snapshot", id, (timed) =>
      transitions.capture(record, { memory: options.memory ?? true, wholeDisk: true, timed }, commit),
    );
    publisher.enqueue(head.id);
    transitions.journal.log(id, "Snapshot taken", { fields: { snapshot: head.id } });
    return info;
  });
}

export async function forkSandbox(
  parts: Parts,
  id: string,
  options: ForkOptions,
  timed: StageTimer,
): Promise<PromiseSettledResult<SandboxInfo>[]> {
  const { host, transitions } = parts;
  const { count, timeoutMs } = options;
  if (!Number.isInteger(count) || count < 1 || count > FORK_CHILDREN_MAX) {
    throw new RuntimeError("BAD_REQUEST", `A fork has 1 to ${FORK_CHILDREN_MAX} children.`);
  }
  using lease = host.store.blobs.lease();
  const { content, settings } = await inTurn(parts, "fork", id, async (record) => {
    let captured: Content | undefined;
    await transitions.capture(record, { memory: true, wholeDisk: false, timed }, (content) => {
      host.store.blobs.pin(lease.id, blobsOf(content));
      captured = content;
    });
    transitions.journal.log(id, "Sandbox forked", { fields: { children: `${count}` } });
    const { link } = transitions.residents.machineOf(id).footprint;
    return captured && { content: captured, settings: withResolvedNames(record.settings, link) };
  });
  const fork = { content, settings, count, timeoutMs };
  return await timed("children", () => spreadFork(host, fork, (count) => startChildren(parts, { ...fork, count })));
}

/** Starts children of another node's fork, and gives those that started. */
export async function forkFromSeed(
  parts: Parts,
  seed: string,
  count: number,
  timeoutMs: number,
): Promise<SandboxInfo[]> {
  using lease = parts.host.store.blobs.lease();
  const fork = {
    ...(await readSeed(parts, seed, lease)),
    count: Math.min(count, FORK_CHILDREN_MAX),
    timeoutMs,
  };
  return (await startChildren(parts, fork)).flatMap((child) => (child.status === "fulfilled" ? [child.value] : []));
}

function startChildren(
  parts: Parts,
  { content, settings, count, timeoutMs }: Fork,
): Promise<PromiseSettledResult<SandboxInfo>[]> {
  const { host, transitions, publisher } = parts;
  const startChild = async (timed: StageTimer): Promise<SandboxInfo> => {
    const record = await transitions.create({ content, settings: childSettings(settings), timeoutMs, timed });
    const info = describeSandbox(host.store, publisher, record, false);
    if (!info) throw sandboxNotFound(record.id);
    return info;
  };
  return Promise.allSettled(Array.from({ length: count }, () => host.operations.time("fork_child", idOf, startChild)));
}
