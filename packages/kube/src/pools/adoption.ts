import type { Hooks } from "../context.ts";
import { Problem } from "../control/conditions.ts";
import { isKubeStatus } from "../control/kube-client.ts";
import type { Manager } from "../control/manager.ts";
import { controllerOf, ownedBy } from "../control/objects.ts";
import {
  CLAIM,
  LABELS,
  POOL,
  SANDBOX,
  type Sandbox,
  type SandboxClaim,
  type SandboxTemplate,
  type SandboxWarmPool,
} from "../kinds.ts";
import { blueprintFor, checkMetadata } from "./additions.ts";
import {
  byAge,
  checkTemplate,
  isLive,
  isOnItsWay,
  isReady,
  metadataFor,
  mustBeReplaced,
  type Owned,
  revisionOf,
  templateOf,
} from "./members.ts";

const TRIES_MAX = 3;

/** Ready ones first, then those of the node with the most spares, then the oldest. */
function bestOf(spares: readonly Sandbox[]): Sandbox | undefined {
  const byNode = Map.groupBy(spares, ({ status }) => status?.nodeName);
  const company = ({ status }: Sandbox): number => byNode.get(status?.nodeName)?.length ?? 0;
  const order = (a: Sandbox, b: Sandbox): number =>
    Number(isReady(b)) - Number(isReady(a)) || company(b) - company(a) || byAge(a, b);
  return spares.reduce<Sandbox | undefined>((best, next) => (best && order(best, next) <= 0 ? best : next), undefined);
}

/**
 * Finds a claim its Sandbox. The one record of that is the Sandbox's owner, which changes in a single write that names
 * the version it saw. So two claims never get the same one, and no crash leaves a step half done.
 */
export class Adoption {
  readonly #manager: Manager;
  readonly #hooks: Hooks;
  readonly #owned: Owned;
  readonly #labelDomains: readonly string[];
  /** UIDs of members that are being taken, so that a burst of claims does not fight over the best. */
  readonly #reserved = new Set<string>();

  constructor(manager: Manager, hooks: Hooks, owned: Owned, labelDomains: readonly string[]) {
    this.#manager = manager;
    this.#hooks = hooks;
    this.#owned = owned;
    this.#labelDomains = labelDomains;
  }

  async provide(claim: SandboxClaim): Promise<Sandbox> {
    const { namespace } = claim.metadata;
    const { warmPoolRef, env, volumeClaimTemplates } = claim.spec;
    const pool = this.#manager.watch(POOL).get({ namespace, name: warmPoolRef.name });
    if (!pool)
      throw new Problem("WarmPoolNotFound", `The SandboxWarmPool "${warmPoolRef.name}" was not found.`, {
        retry: false,
      });
    const template = templateOf(this.#manager, pool);
    checkMetadata(claim, template, this.#labelDomains);
    const annotations = this.#hooks.coldStart(claim);
    const isCold = annotations || env?.length || volumeClaimTemplates?.length || pool.metadata.deletionTimestamp;
    const warm = isCold ? undefined : await this.#takeSpare(claim, pool, template);
    if (warm) return warm;
    checkTemplate(template);
    const labels = { [LABELS.claim]: claim.metadata.uid, [LABELS.launchType]: "cold" };
    const metadata = {
      ...metadataFor(template, ownedBy(CLAIM, claim), labels, annotations),
      name: claim.metadata.name,
    };
    return this.#manager
      .create(SANDBOX, namespace, { metadata, spec: blueprintFor(claim, template) })
      .catch(async (error) => {
        if (!isKubeStatus(error, 409)) throw error;
        const existing = await this.#reread(claim, claim.metadata.name);
        if (existing) return existing;
        throw new Problem(
          "SandboxCreatePending",
          `Another Sandbox has the name "${claim.metadata.name}", and no spare is left.`,
        );
      });
  }

  async #takeSpare(
    claim: SandboxClaim,
    pool: SandboxWarmPool,
    template: SandboxTemplate,
  ): Promise<Sandbox | undefined> {
    const revision = revisionOf(template);
    const isSpare = (member: Sandbox): boolean =>
      isLive(member) &&
      !this.#reserved.has(member.metadata.uid) &&
      (isReady(member) || (isOnItsWay(member) && member.metadata.labels?.[LABELS.templateContent] === revision)) &&
      !mustBeReplaced(member, pool, revision);
    for (let tries = 0; tries < TRIES_MAX; tries++) {
      const spare = bestOf(this.#owned(pool).filter(isSpare));
      const taken = spare && (await this.#take(claim, spare));
      if (taken || !spare) return taken;
    }
    throw new Problem("AdoptionConflict", "The pool's members kept changing. The claim tries again.");
  }

  async #take(claim: SandboxClaim, spare: Sandbox): Promise<Sandbox | undefined> {
    const { uid, name, ownerReferences = [] } = spare.metadata;
    const { additionalPodMetadata } = claim.spec;
    const metadata = {
      ownerReferences: [...ownerReferences.filter(({ controller }) => !controller), ownedBy(CLAIM, claim)],
      labels: { [LABELS.pool]: null, [LABELS.claim]: claim.metadata.uid },
    };
    const spec = additionalPodMetadata && { podTemplate: { metadata: additionalPodMetadata } };
    this.#reserved.add(uid);
    try {
      return await this.#manager.patch(SANDBOX, spare, { metadata, spec });
    } catch (error) {
      if (!isKubeStatus(error, 0, 404, 409, 500, 504)) throw error;
      if (error.status === 404) this.#manager.watch(SANDBOX).forget(spare);
      return await this.#reread(claim, name);
    } finally {
      this.#reserved.delete(uid);
    }
  }

  /** After a write that failed or got no answer: the Sandbox, if it is the claim's after all. */
  async #reread({ metadata: { namespace, uid } }: SandboxClaim, name: string): Promise<Sandbox | undefined> {
    const found = await this.#manager.kube.get(SANDBOX, { namespace, name });
    const sandbox = found && this.#manager.watch(SANDBOX).absorb(found);
    return sandbox && isLive(sandbox) && controllerOf(sandbox)?.uid === uid ? sandbox : undefined;
  }
}
