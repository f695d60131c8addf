import type { Hooks } from "../context.ts";
import { condition, conditionOf, isTrue } from "../control/conditions.ts";
import { type Manager, SETTLE_MS } from "../control/manager.ts";
import { keyOf } from "../control/objects.ts";
import { ANNOTATIONS, CLAIM, POOL, SANDBOX, type Sandbox, type SandboxClaim, TEMPLATE } from "../kinds.ts";
import type { Adoption } from "./adoption.ts";
import { byAge, followMembers, indexByTemplate, isLive, isReady, type Owned } from "./members.ts";

/** Infinity if it never ends. */
function endOf(claim: SandboxClaim): number {
  const { shutdownTime, ttlSecondsAfterFinished = Infinity } = claim.spec.lifecycle ?? {};
  const finishedAt = isTrue(claim, "Finished") ? conditionOf(claim, "Finished")?.lastTransitionTime : undefined;
  const timeOf = (text: string | undefined): number => (text ? Date.parse(text) : Infinity);
  return Math.min(timeOf(shutdownTime), timeOf(finishedAt) + 1000 * ttlSecondsAfterFinished);
}

/** Binds each claim to one Sandbox and mirrors it. Kubernetes deletes that with the claim, which so needs no finalizer. */
export class ClaimReconciler {
  readonly #manager: Manager;
  readonly #hooks: Hooks;
  readonly #owned: Owned;
  readonly #adoption: Adoption;

  constructor(manager: Manager, hooks: Hooks, owned: Owned, adoption: Adoption) {
    this.#manager = manager;
    this.#hooks = hooks;
    this.#owned = owned;
    this.#adoption = adoption;
  }

  register(): void {
    const manager = this.#manager;
    const waitingFor = manager
      .watch(CLAIM)
      .index(({ metadata, spec, status }) =>
        status?.sandbox ? undefined : keyOf({ ...metadata, ...spec.warmPoolRef }),
      );
    const poolsOf = indexByTemplate(manager);
    const wake = (pool: string): void => {
      for (const { metadata } of waitingFor(pool)) manager.enqueue(CLAIM, metadata);
    };
    manager.reconcile(CLAIM, (claim) => this.#reconcile(claim));
    manager.watch(POOL).onChange((after) => after && wake(keyOf(after.metadata)));
    manager.watch(TEMPLATE).onChange((after) => {
      for (const { metadata } of after ? poolsOf(keyOf(after.metadata)) : []) wake(keyOf(metadata));
    });
    followMembers(manager, CLAIM);
  }

  async #reconcile(claim: SandboxClaim): Promise<number | undefined> {
    if (claim.metadata.deletionTimestamp) return undefined;
    const leftMs = endOf(claim) - Date.now();
    if (leftMs <= 0) return this.#expire(claim);
    // Now, so that the time holds for a claim that fails below too.
    if (leftMs < Infinity) this.#manager.enqueue(CLAIM, claim.metadata, leftMs);
    const held = await this.#held(claim);
    if (!held && claim.status?.sandbox) {
      const missing = condition(
        "Ready",
        false,
        "SandboxMissing",
        `The Sandbox "${claim.status.sandbox.name}" was deleted.`,
      );
      await this.#manager.setStatus(CLAIM, claim, { sandbox: undefined }, [missing], "Warning");
    }
    // Its work is not done twice.
    if (!held && isTrue(claim, "Finished")) return undefined;
    const sandbox = held ?? (await this.#adoption.provide(claim));
    const mirrored = await this.#mirror(claim, sandbox);
    const { name } = sandbox.metadata;
    // Nothing rests on the annotation, so it waits until the claim's user has had the answer.
    if (mirrored.metadata.annotations?.[ANNOTATIONS.sandbox] !== name) {
      if (!held) return SETTLE_MS;
      await this.#manager.patch(CLAIM, mirrored, { metadata: { annotations: { [ANNOTATIONS.sandbox]: name } } });
    }
    return endOf(mirrored) < endOf(claim) ? 0 : undefined;
  }

  /** A write that was given up for lost can still land, and bring a second Sandbox. The one that was announced stays. */
  async #held(claim: SandboxClaim): Promise<Sandbox | undefined> {
    const all = this.#owned(claim).filter(isLive).sort(byAge);
    const kept = all.find(({ metadata }) => metadata.name === claim.status?.sandbox?.name) ?? all.at(0);
    for (const sandbox of all) if (sandbox !== kept) await this.#manager.delete(SANDBOX, sandbox);
    return kept;
  }

  async #mirror(claim: SandboxClaim, sandbox: Sandbox): Promise<SandboxClaim> {
    const sandboxID = sandbox.status?.sandboxID;
    const fields = { sandbox: { name: sandbox.metadata.name, sandboxID } };
    if (sandboxID && isReady(sandbox)) {
      await this.#hooks.prepare(sandbox, sandboxID).catch(async (error) => {
        await this.#manager.setStatus(CLAIM, claim, fields);
        throw error;
      });
    }
    const ready =
      conditionOf(sandbox, "Ready") ?? condition("Ready", false, "SandboxNotReady", "The sandbox is starting.");
    const finished = conditionOf(sandbox, "Finished");
    const conditions = [{ ...ready, lastTransitionTime: undefined }, ...(finished ? [finished] : [])];
    return this.#manager.setStatus(CLAIM, claim, fields, conditions);
  }

  async #expire(claim: SandboxClaim): Promise<undefined> {
    const policy = claim.spec.lifecycle?.shutdownPolicy ?? "Retain";
    if (policy !== "Retain") {
      await this.#manager.delete(CLAIM, claim, policy === "Delete" ? "Background" : "Foreground");
      return;
    }
    for (const sandbox of this.#owned(claim)) await this.#manager.delete(SANDBOX, sandbox);
    const expired = condition("Ready", false, "ClaimExpired", "The claim has expired, and its Sandbox is deleted.");
    await this.#manager.setStatus(CLAIM, claim, { sandbox: undefined }, [expired]);
  }
}
