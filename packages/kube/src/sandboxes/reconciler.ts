import type { Context, Hooks } from "../context.ts";
import { condition, conditionOf, isTrue } from "../control/conditions.ts";
import { type Condition, keyOf } from "../control/objects.ts";
import { FINALIZER, LABELS, nameHash, SANDBOX, type Sandbox, TEMPLATE } from "../kinds.ts";
import { UNMANAGED } from "../pod/network.ts";
import { podOf } from "../pod/spec.ts";
import { teamOf } from "../varve/client.ts";
import { attemptOf, hasEgress, type Machine, type Machines } from "../varve/machines.ts";
import { deleteVolumes } from "../varve/volumes.ts";
import { Containers, notReady } from "./containers.ts";
import { launch, networkFor, templateNameOf } from "./launch.ts";

const BUILD_POLL_MS = 200;
const NOT_SUSPENDED = condition("Suspended", false, "NotSuspended");
const SCHEDULED = condition("PodScheduled", true, "PodScheduled");
const UNSCHEDULED: Condition = { type: "PodScheduled", status: "Unknown", reason: "PodSchedulingUnknown", message: "" };

/** Gives each Sandbox one machine, in the state that it asks for. */
export class SandboxReconciler {
  readonly #context: Context;
  readonly #hooks: Hooks;
  readonly #machines: Machines;
  readonly #containers: Containers;
  readonly #resyncMs: number;

  constructor(context: Context, hooks: Hooks, machines: Machines, resyncMs: number) {
    this.#context = context;
    this.#hooks = hooks;
    this.#machines = machines;
    this.#containers = new Containers(context);
    this.#resyncMs = resyncMs;
  }

  register(): void {
    const { manager } = this.#context;
    const sandboxes = manager.watch(SANDBOX);
    const ofTemplate = sandboxes.index((it) =>
      keyOf({ namespace: it.metadata.namespace, name: templateNameOf(it) ?? "" }),
    );
    manager.reconcile(SANDBOX, (sandbox) => this.#reconcile(sandbox));
    sandboxes.onChange((after, before) => {
      if (before && !after) this.#containers.drop(before);
    });
    manager.watch(TEMPLATE).onChange((after) => {
      for (const { metadata } of after ? ofTemplate(keyOf(after.metadata)) : []) manager.enqueue(SANDBOX, metadata);
    });
  }

  async #reconcile(given: Sandbox): Promise<number | undefined> {
    const { manager } = this.#context;
    if (given.metadata.deletionTimestamp) return this.#finalize(given);
    const sandbox = await manager.setFinalizer(SANDBOX, given, FINALIZER, true);
    const leftMs = Date.parse(sandbox.spec.shutdownTime ?? "") - Date.now();
    if (leftMs <= 0) return this.#expire(sandbox);
    // Now, so that the time holds for a Sandbox that fails below too.
    if (leftMs > 0) manager.enqueue(SANDBOX, sandbox.metadata, leftMs);
    if (isTrue(sandbox, "Finished")) return undefined;
    const id = sandbox.status?.sandboxID ?? (await this.#machines.unrecorded(sandbox));
    const machine = id === undefined ? undefined : await this.#machines.get(sandbox, id);
    if (id !== undefined && !machine) return this.#recordLoss(sandbox, id);
    if (sandbox.spec.operatingMode === "Suspended") return this.#suspend(sandbox, machine);
    return machine ? this.#run(sandbox, machine) : this.#launch(sandbox);
  }

  async #launch(sandbox: Sandbox): Promise<number> {
    const pod = podOf(sandbox.spec);
    const ready = conditionOf(sandbox, "Ready");
    // The cause of a failure stays in sight through the retries.
    if (!ready || ready.observedGeneration !== sandbox.metadata.generation)
      await this.#report(sandbox, {}, notReady("The sandbox is starting."), NOT_SUSPENDED);
    const sandboxID = await launch(this.#context, this.#hooks, this.#machines, sandbox, pod);
    if (sandboxID === undefined) return BUILD_POLL_MS;
    await this.#report(sandbox, { sandboxID }, notReady("The sandbox is starting."), SCHEDULED);
    return 0;
  }

  async #run(sandbox: Sandbox, machine: Machine): Promise<number | undefined> {
    const placed = { sandboxID: machine.sandboxID, nodeName: machine.nodeID };
    if (!sandbox.status?.sandboxID) await this.#report(sandbox, placed, SCHEDULED);
    const network = networkFor(this.#context, sandbox);
    const egress = network === UNMANAGED ? undefined : network?.egress;
    const obeys = !egress || hasEgress(machine, egress);
    // To look into a shelved machine would wake it.
    if (machine.shelved && isTrue(sandbox, "Ready") && obeys) {
      this.#containers.drop(sandbox);
      return this.#untilResync();
    }
    await this.#machines.keepRunning(machine);
    if (!obeys) await this.#machines.restrict(machine, egress);
    const pod = podOf(sandbox.spec);
    await this.#hooks.prepare(sandbox, machine.sandboxID);
    const { container, ready, finished, waitMs } = await this.#containers.advance(sandbox, pod, machine);
    // Like a finished pod it then takes no room. Unlike one it keeps its files.
    if (finished) await this.#machines.pause({ ...machine, state: "running" });
    await this.#report(
      sandbox,
      { ...placed, container },
      ready,
      NOT_SUSPENDED,
      SCHEDULED,
      ...(finished ? [finished] : []),
    );
    return finished ? undefined : Math.min(waitMs ?? Infinity, this.#untilResync());
  }

  async #suspend(sandbox: Sandbox, machine: Machine | undefined): Promise<number | undefined> {
    const ready = condition("Ready", false, "SandboxSuspended", "The sandbox is suspended.");
    const fields = { sandboxID: machine?.sandboxID };
    this.#containers.drop(sandbox);
    if (machine?.state === "running" || machine?.shelved) {
      await this.#report(
        sandbox,
        fields,
        ready,
        condition("Suspended", false, "PodTerminating", "The sandbox is pausing."),
      );
      await this.#machines.pause(machine);
    }
    const message = machine ? "The sandbox is paused, with its memory." : "The sandbox has not started.";
    await this.#report(
      sandbox,
      { ...fields, nodeName: undefined },
      ready,
      condition("Suspended", true, "PodTerminated", message),
    );
    return machine && this.#untilResync();
  }

  async #recordLoss(sandbox: Sandbox, id: string): Promise<number> {
    const message = `The sandbox ${id} was killed or lost, with its memory and its disk.`;
    const { restartPolicy } = sandbox.spec.podTemplate.spec as { restartPolicy?: unknown };
    const failed = [condition("Ready", false, "PodFailed", message), condition("Finished", true, "PodFailed", message)];
    this.#containers.drop(sandbox);
    await this.#reportGone(sandbox, ...(restartPolicy === "Never" ? failed : [notReady(`${message} Another starts.`)]));
    this.#context.manager.event(SANDBOX, sandbox, "Warning", "SandboxLost", message);
    return 0;
  }

  async #expire(sandbox: Sandbox): Promise<undefined> {
    const { manager } = this.#context;
    if (sandbox.spec.shutdownPolicy === "Delete") await manager.delete(SANDBOX, sandbox);
    else if (conditionOf(sandbox, "Ready")?.reason !== "SandboxExpired") {
      await this.#release(sandbox);
      await this.#reportGone(sandbox, condition("Ready", false, "SandboxExpired", "Its shutdownTime has passed."));
    }
  }

  async #finalize(sandbox: Sandbox): Promise<undefined> {
    const { manager, varve } = this.#context;
    if (!sandbox.metadata.finalizers?.includes(FINALIZER)) return;
    await this.#release(sandbox);
    await deleteVolumes(varve, sandbox);
    await manager.setFinalizer(SANDBOX, sandbox, FINALIZER, false);
  }

  /** One that a list misses, because it is still starting or its node is silent, is left to the sweep. */
  async #release(sandbox: Sandbox): Promise<void> {
    await this.#containers.stop(sandbox);
    const listed = (await this.#machines.list(sandbox)).map(({ sandboxID }) => sandboxID);
    for (const id of new Set([sandbox.status?.sandboxID, ...listed]))
      if (id !== undefined) await this.#machines.kill(id, sandbox.metadata.namespace);
  }

  #reportGone(sandbox: Sandbox, ...conditions: Condition[]): Promise<unknown> {
    const fields = { sandboxID: undefined, nodeName: undefined, container: undefined, attempt: attemptOf(sandbox) + 1 };
    return this.#report(sandbox, fields, UNSCHEDULED, ...conditions);
  }

  #report(sandbox: Sandbox, fields: NonNullable<Sandbox["status"]>, ...conditions: Condition[]): Promise<unknown> {
    const { name, namespace } = sandbox.metadata;
    const constant = { team: teamOf(namespace), selector: `${LABELS.name}=${nameHash(name)}` };
    return this.#context.manager.setStatus(SANDBOX, sandbox, { ...constant, ...fields }, conditions);
  }

  #untilResync(): number {
    return this.#resyncMs * (1 - Math.random() / 4);
  }
}
