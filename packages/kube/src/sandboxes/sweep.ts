import { setTimeout as sleep } from "node:timers/promises";
import type { Context } from "../context.ts";
import { SANDBOX, type Sandbox } from "../kinds.ts";
import { teamOf } from "../varve/client.ts";
import { attemptOf, MARKS, type Machine, type Machines } from "../varve/machines.ts";

const isWanted = ({ metadata }: Machine, sandbox: Sandbox | undefined): boolean =>
  sandbox?.metadata.uid === metadata[MARKS.uid] && Number(metadata[MARKS.attempt]) >= attemptOf(sandbox);

async function sweepOne({ manager }: Context, machines: Machines, machine: Machine): Promise<void> {
  const { [MARKS.namespace]: namespace, [MARKS.name]: name } = machine.metadata;
  if (!namespace || !name || teamOf(namespace) !== machine.team) return;
  if (isWanted(machine, manager.watch(SANDBOX).get({ namespace, name }))) return;
  // A kill cannot be undone, so it never rests on a cache.
  if (isWanted(machine, await manager.kube.get(SANDBOX, { namespace, name }))) return;
  await machines.kill(machine.sandboxID);
  manager.log.info({ sandboxId: machine.sandboxID, namespace, name }, "Killed a sandbox that no Sandbox wants");
}

/** Kills machines that a finalizer cannot: one that came up after its Sandbox went, or whose finalizer was removed. */
export async function sweep(context: Context, machines: Machines, intervalMs: number): Promise<void> {
  const { manager, signal } = context;
  const warn = (error: Error): undefined => {
    if (!signal.aborted) manager.log.warn(`Cannot sweep stray sandboxes: ${error.message}`);
  };
  while (!signal.aborted) {
    for (const machine of (await machines.list().catch(warn)) ?? [])
      await sweepOne(context, machines, machine).catch(warn);
    await sleep(intervalMs, undefined, { signal }).catch(() => {});
  }
}
