import { isDeepStrictEqual } from "node:util";
import pLimit from "p-limit";
import { ID_PATTERN } from "../ids.ts";
import type { SandboxInfo } from "../info.ts";
import { forkFromSeed } from "../lifecycle/branching.ts";
import { keepAsSnapshot } from "../lifecycle/loss.ts";
import { sandboxMoved, sandboxNotFound } from "../lifecycle/states.ts";
import { inTurn, recordOf, type TurnParts } from "../lifecycle/turns.ts";
import { encodeDocument, keys, pausedDocumentSchema } from "../repository/documents.ts";
import type { Publisher } from "../snapshots/publisher.ts";
import type { SandboxRecord } from "../store/sandbox-records.ts";
import type { SnapshotRecord } from "../store/snapshots.ts";
import type { VmmIdentity } from "../vmm/vmm.ts";
import type { Volumes } from "../volumes/volumes.ts";
import type { Coordinator, Holding, Needs } from "./coordinator.ts";
import { removeStaleSeeds } from "./forks.ts";
import { needsOf, needsOfLayers } from "./needs.ts";
import { CLUSTER_ID } from "./ownership.ts";
import { afterArrival, inherit } from "./takeover.ts";

const AT_ONCE = 16;
const EPOCH = "clusterEpoch";

interface Parts extends TurnParts {
  readonly publisher: Publisher;
  readonly volumes: Volumes;
}

/** A node's time in a cluster, from its joining until it is fenced. */
export interface Membership {
  readonly clusterId: string;
  readonly epoch: string;
}

const fenceKey = (serverId: string, epoch: string): string => `fences/${serverId}/${epoch}`;

/** What a cluster may ask of a runtime. It is for `@varve/cluster` alone, and changes with it. */
export class Member {
  readonly #parts: Parts;

  constructor(parts: Parts) {
    this.#parts = parts;
    removeStaleSeeds(parts.host.store);
  }

  get vmm(): VmmIdentity {
    return this.#parts.host.vmm.identity;
  }

  get repository(): { readonly id: string; readonly description: string; readonly shared: boolean } {
    const { repository, shared } = this.#parts.host.store;
    return { id: repository.id, description: repository.objects.description, shared };
  }

  /** What the data directory last joined. */
  get membership(): Membership | undefined {
    const { database } = this.#parts.host.store;
    const [clusterId, epoch] = [database.meta(CLUSTER_ID), database.meta(EPOCH)];
    return clusterId && epoch ? { clusterId, epoch } : undefined;
  }

  attach(coordinator: Coordinator): void {
    this.#parts.host.store.ownership.coordinator = coordinator;
  }

  async remember({ clusterId, epoch }: Membership): Promise<void> {
    const { database } = this.#parts.host.store;
    database.transaction(() => {
      database.setMeta(CLUSTER_ID, clusterId);
      database.setMeta(EPOCH, epoch);
    });
    await database.sync();
  }

  /** Tells a server that cannot reach etcd that it is out. */
  fence(serverId: string, epoch: string): Promise<void> {
    return this.#parts.host.store.repository.objects.put(fenceKey(serverId, epoch), encodeDocument({}));
  }

  async isFenced(epoch: string): Promise<boolean> {
    const { repository } = this.#parts.host.store;
    const [fenced] = await Promise.all([
      repository.objects.has(fenceKey(repository.serverId, epoch)),
      repository.checkIdentity(),
    ]);
    return fenced;
  }

  /** Every sandbox that is not lost, the running ones first. */
  sandboxIds(): string[] {
    const { sandboxes } = this.#parts.host.store;
    return [...sandboxes.idsIn("running"), ...sandboxes.idsIn("paused")];
  }

  /** On a first joining: claims every sandbox in the records that no other node has. */
  async offerAll(): Promise<void> {
    const { ownership } = this.#parts.host.store;
    await pLimit(AT_ONCE).map(this.sandboxIds(), async (id) => {
      const holding = ownership.holdingOf(id);
      if (holding) await ownership.coordinator.add(id, holding);
    });
  }

  /** Makes the records and the cluster agree, given what the cluster says is this node's. */
  async reconcile(owned: ReadonlyMap<string, Holding>): Promise<void> {
    const { ownership, sandboxes } = this.#parts.host.store;
    const ids = new Set([...this.sandboxIds(), ...sandboxes.idsIn("lost"), ...owned.keys()]);
    await pLimit(AT_ONCE).map(ids, async (id) => {
      const holding = ownership.holdingOf(id);
      if (isDeepStrictEqual(holding, owned.get(id))) return;
      await (holding ? this.recheck(id) : this.inherit(id, "Its node was stopped in the middle of a change to it."));
    });
  }

  /** Gives a sandbox up if it is no longer this node's. */
  async recheck(id: string): Promise<void> {
    await afterArrival(this.#parts, id);
    await this.#parts.transitions.turns.run(id, () => this.#recheck(id));
  }

  /** Ends every running sandbox, for a node that has learnt that it is fenced. */
  async abandonRunning(): Promise<void> {
    const { host, transitions } = this.#parts;
    await pLimit(AT_ONCE).map(host.store.sandboxes.idsIn("running"), (id) =>
      transitions.turns.run(id, () => this.#drop(id, (pause) => pause.offered)),
    );
  }

  /** Resolves when other nodes can see this one's snapshots, or that one, and its deletions. */
  async share(snapshotId?: string): Promise<void> {
    const { host, publisher } = this.#parts;
    const wanted = ({ id, kind }: SnapshotRecord): boolean => kind === "snapshot" && id === (snapshotId ?? id);
    const named = ({ kind, durability }: SnapshotRecord): boolean => kind === "template" && durability === "published";
    await pLimit(AT_ONCE).map(
      host.store.snapshots.unpublished().filter((one) => wanted(one) || named(one)),
      async ({ id }) => {
        await publisher.sync(id);
        await publisher.publish(id);
      },
    );
    await host.store.removals.drain();
  }

  /** Resolves when the cluster has heard of every change to this node's sandboxes. */
  flush(): Promise<void> {
    return this.#parts.host.store.ownership.flush();
  }

  /** Resolves when this node has seen all that others had shared. */
  refresh(): Promise<void> {
    return this.#parts.catalog.refreshAnew();
  }

  /** `listener` is called whenever a team's use changes other than by an admission. */
  onUseChange(listener: (team: string) => void): void {
    this.#parts.transitions.quotas.onChange = listener;
  }

  /** Gives whether the sandbox now waits to be woken. */
  async inherit(id: string, cause: string): Promise<boolean> {
    await inherit(this.#parts, id, cause);
    return this.#parts.transitions.residents.isShelved(id);
  }

  /** Those that asked to be restored, and wait to be woken. */
  restoredIds(): string[] {
    const { host, transitions } = this.#parts;
    return transitions.residents.shelved().filter((id) => host.store.ownership.holdingOf(id)?.restoreUntil);
  }

  /** Starts children of another node's fork, and gives those that started. */
  forkFrom(seed: string, count: number, timeoutMs: number): Promise<SandboxInfo[]> {
    return forkFromSeed(this.#parts, seed, count, timeoutMs);
  }

  /** Takes a published pause, and resumes it if it was only shelved. */
  async take(id: string): Promise<void> {
    if (!(await recordOf(this.#parts, id))) throw sandboxNotFound(id);
    if (this.#parts.transitions.residents.isShelved(id)) await inTurn(this.#parts, "connect", id, () => true);
  }

  /**
   * Moves a sandbox, whose requests wait meanwhile. `choose` finds a node, and gives the call that makes it take the
   * sandbox. If that fails, the sandbox carries on here.
   */
  handOver(id: string, choose: (needs: Needs) => Promise<() => Promise<unknown>>): Promise<void> {
    const { host, transitions, publisher, volumes } = this.#parts;
    const { sandboxes, snapshots } = host.store;
    return transitions.turns.run(id, async () => {
      host.background.signal.throwIfAborted();
      const sandbox = sandboxes.get(id);
      if (!sandbox || sandbox.standing.state === "lost") return;
      const wasRunning = sandbox.standing.state === "running";
      const give = await choose(this.#needsOf(sandbox));
      if (wasRunning) await transitions.pause(sandbox, { shelved: true });
      try {
        const [pause] = snapshots.pausesOf(id);
        await publisher.sync(pause.id);
        if (pause.content.drives?.some((drive) => drive.volume)) await volumes.publishAll();
        await publisher.publish(pause.id);
        await give();
      } finally {
        await this.#recheck(id);
        const kept = sandboxes.get(id);
        if (kept && wasRunning) await transitions.resume(kept, 0, true);
      }
    });
  }

  async needsOfTemplate(reference: string): Promise<Needs | undefined> {
    const snapshot = await this.#parts.catalog.find(reference);
    return snapshot && needsOf(this.#parts.host.store, snapshot.content);
  }

  /** Of a sandbox that is this node's, or a published pause. It takes nothing over. */
  async needsOfSandbox(id: string): Promise<Needs> {
    const { sandboxes, ownership, repository } = this.#parts.host.store;
    const sandbox = sandboxes.get(id);
    if (sandbox) return this.#needsOf(sandbox);
    const found = ID_PATTERN.test(id) ? await ownership.coordinator.find(id) : undefined;
    if (!found || found.holding.state === "lost") throw sandboxNotFound(id, found?.holding.reason);
    const { pause } = found.holding;
    const document = pause && (await repository.read(keys.paused(id, pause), pausedDocumentSchema));
    if (!document) throw sandboxMoved(id, found.node);
    return needsOfLayers(document.content);
  }

  #needsOf({ id, standing }: SandboxRecord): Needs {
    const { store } = this.#parts.host;
    if (standing.state === "lost") throw sandboxNotFound(id, standing.reason);
    const held =
      standing.state === "running" ? store.machines.get(standing.machineId) : store.snapshots.get(standing.snapshotId);
    if (!held) throw sandboxNotFound(id);
    return { ...needsOf(store, held.content), ...(standing.state === "running" && { vmm: this.vmm }) };
  }

  async #recheck(id: string): Promise<void> {
    const { ownership, sandboxes } = this.#parts.host.store;
    if (!sandboxes.get(id) || (await ownership.write(id))) return;
    const holding = (await ownership.coordinator.find(id))?.holding;
    await this.#drop(id, (pause) => pause.id === holding?.pause || pause.id === holding?.fallback);
  }

  /** `inUse` says which of its pauses the next owner may need. */
  #drop(id: string, inUse: (pause: SnapshotRecord) => boolean): Promise<void> {
    const { host, transitions, publisher } = this.#parts;
    const { snapshots, ownership } = host.store;
    return transitions.disown(id, (sandbox) => {
      ownership.forget(id);
      const pauses = snapshots.pausesOf(id);
      // It may have been acknowledged as safe from power loss, and nobody else has it.
      if (pauses[0] && pauses[0].durability !== "published" && !inUse(pauses[0])) {
        const name = keepAsSnapshot(host.store, publisher, sandbox, pauses[0]);
        host.logger.warn(
          { sandboxId: id },
          `Sandbox ${id} was given up for lost. Its last pause is kept as the snapshot ${name}.`,
        );
      }
      for (const pause of pauses) inUse(pause) ? snapshots.forget(pause.id) : snapshots.remove(pause);
    });
  }
}
