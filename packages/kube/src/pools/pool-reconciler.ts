import { condition, conditionOf, isTrue } from "../control/conditions.ts";
import type { Manager } from "../control/manager.ts";
import { type Condition, keyOf, ownedBy } from "../control/objects.ts";
import { LABELS, nameHash, POOL, SANDBOX, type Sandbox, type SandboxWarmPool, TEMPLATE } from "../kinds.ts";
import {
  blueprintOf,
  byAge,
  checkTemplate,
  followMembers,
  indexByTemplate,
  isLive,
  isOnItsWay,
  isReady,
  metadataFor,
  mustBeReplaced,
  type Owned,
  revisionOf,
  templateOf,
} from "./members.ts";

const UNREADY_MS_MAX = 300_000;
/** A large pool fills as fast as its members come up, and does not flood the nodes or the API server. */
const STARTING_MAX = 16;

/** A member that has no machine yet is waiting for something that its successor would wait for too. */
function patienceMs(member: Sandbox): number {
  if (isReady(member) || !(member.status?.sandboxID || isTrue(member, "Finished"))) return Infinity;
  const { lastTransitionTime = "" } = conditionOf(member, "PodScheduled") ?? {};
  const since = [lastTransitionTime, conditionOf(member, "Ready")?.lastTransitionTime ?? ""].map(
    (time) => Date.parse(time) || 0,
  );
  return Math.max(...since) + UNREADY_MS_MAX - Date.now();
}

function readinessOf(members: readonly Sandbox[], wanted: number): Condition {
  if (members.filter(isReady).length >= wanted) return condition("Ready", true, "PoolReady", "Every member is ready.");
  const stuck = members.find((member) => !isReady(member) && !isOnItsWay(member));
  const cause = stuck && conditionOf(stuck, "Ready");
  return condition("Ready", false, cause?.reason ?? "PoolFilling", cause?.message ?? "Members are starting.");
}

/** Keeps each pool at its size. */
export class PoolReconciler {
  readonly #manager: Manager;
  readonly #owned: Owned;

  constructor(manager: Manager, owned: Owned) {
    this.#manager = manager;
    this.#owned = owned;
  }

  register(): void {
    const manager = this.#manager;
    const ofTemplate = indexByTemplate(manager);
    manager.reconcile(POOL, (pool) => this.#reconcile(pool));
    manager.watch(TEMPLATE).onChange((after, before) => {
      for (const pool of ofTemplate(keyOf((after ?? before)?.metadata ?? {}))) manager.enqueue(POOL, pool.metadata);
    });
    followMembers(manager, POOL);
  }

  async #reconcile(pool: SandboxWarmPool): Promise<number | undefined> {
    if (pool.metadata.deletionTimestamp) return undefined;
    const wanted = pool.spec.replicas ?? 1;
    try {
      await this.#trim(pool, wanted);
      await this.#refresh(pool, wanted);
    } catch (error) {
      await this.#report(pool);
      throw error;
    }
    const members = this.#members(pool);
    await this.#report(pool, readinessOf(members, wanted));
    const waitMs = members.reduce((least, member) => Math.min(least, patienceMs(member)), Infinity);
    return waitMs === Infinity ? undefined : Math.max(0, waitMs);
  }

  /** A deletion names the version that was seen, so it cannot hit a member that a claim has just taken. */
  async #trim(pool: SandboxWarmPool, wanted: number): Promise<void> {
    const best = this.#members(pool).sort((a, b) => Number(isReady(b)) - Number(isReady(a)) || byAge(a, b));
    for (const member of best.slice(wanted)) await this.#manager.delete(SANDBOX, member);
  }

  async #refresh(pool: SandboxWarmPool, wanted: number): Promise<void> {
    const { name, namespace } = pool.metadata;
    const template = templateOf(this.#manager, pool);
    // First, so that a bad edit costs none of the members.
    checkTemplate(template);
    const revision = revisionOf(template);
    for (const member of this.#members(pool)) {
      // One that cannot start from an older template would otherwise block its place for ever.
      const isHopeless = !isReady(member) && member.metadata.labels?.[LABELS.templateContent] !== revision;
      if (isHopeless || mustBeReplaced(member, pool, revision) || patienceMs(member) <= 0)
        await this.#manager.delete(SANDBOX, member);
    }
    const members = this.#members(pool);
    const starting = members.filter((member) => !member.status?.sandboxID).length;
    const labels = { [LABELS.pool]: nameHash(name), [LABELS.launchType]: "warm" };
    const metadata = { ...metadataFor(template, ownedBy(POOL, pool), labels), generateName: `${name}-` };
    for (let left = Math.min(wanted - members.length, STARTING_MAX - starting); left > 0; left--)
      await this.#manager.create(SANDBOX, namespace, { metadata, spec: blueprintOf(template) });
  }

  #members(pool: SandboxWarmPool): Sandbox[] {
    return this.#owned(pool).filter(isLive);
  }

  #report(pool: SandboxWarmPool, ...conditions: Condition[]): Promise<unknown> {
    const members = this.#members(pool);
    const counts = { replicas: members.length, readyReplicas: members.filter(isReady).length };
    const { name, generation: observedGeneration } = pool.metadata;
    const selector = `${LABELS.pool}=${nameHash(name)}`;
    return this.#manager.setStatus(POOL, pool, { ...counts, selector, observedGeneration }, conditions);
  }
}
