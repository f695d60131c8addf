import { setTimeout as sleep } from "node:timers/promises";
import type { Context, Hooks } from "../context.ts";
import { Problem } from "../control/conditions.ts";
import { ANNOTATIONS, SANDBOX, type Sandbox, TEMPLATE } from "../kinds.ts";
import { environmentOf } from "../pod/environment.ts";
import { filesOf } from "../pod/files.ts";
import { imageRequestOf } from "../pod/image-request.ts";
import { type Network, networkOf, UNMANAGED } from "../pod/network.ts";
import type { Pod } from "../pod/schema.ts";
import { Sources } from "../pod/sources.ts";
import { isVarveStatus, VarveError } from "../varve/client.ts";
import { checkedUser, type Origin } from "../varve/images.ts";
import { attemptOf, type Machines } from "../varve/machines.ts";
import { provideVolumes } from "../varve/volumes.ts";

/** A pass waits no longer for a build, so that a deletion need not either. */
const BUILD_WAIT_MS = 1000;

export const templateNameOf = ({ metadata }: Sandbox): string | undefined =>
  metadata.annotations?.[ANNOTATIONS.template];

/** Undefined if the Sandbox has no template, or no longer. */
export function networkFor({ manager }: Context, sandbox: Sandbox): Network | undefined {
  const name = templateNameOf(sandbox);
  const template = name && manager.watch(TEMPLATE).get({ namespace: sandbox.metadata.namespace, name });
  return template ? networkOf(template.spec) : undefined;
}

/** Varve would give the same answer to the same Idempotency-Key for a day. */
const isFinal = (error: unknown): boolean =>
  error instanceof VarveError &&
  ![0, 401, 421, 429, 503].includes(error.status) &&
  error.errorCode !== "idempotency_in_progress";

async function originOf(
  context: Context,
  snapshot: string | undefined,
  sandbox: Sandbox,
  pod: Pod,
): Promise<Origin | undefined> {
  const { namespace } = sandbox.metadata;
  if (snapshot === undefined) {
    const patience = sleep(BUILD_WAIT_MS, undefined, { ref: false });
    return Promise.race([context.images.obtain(imageRequestOf(namespace, pod)), patience]);
  }
  const origin = await context.images.describe(namespace, snapshot);
  if (origin) return checkedUser(imageRequestOf(namespace, pod), origin);
  throw new Problem("SnapshotNotFound", `The namespace's team has no snapshot ${snapshot}.`);
}

/** Gives the ID of the Sandbox's new machine, or nothing while its image is still becoming a template. */
export async function launch(
  context: Context,
  hooks: Hooks,
  machines: Machines,
  sandbox: Sandbox,
  pod: Pod,
): Promise<string | undefined> {
  const { manager, varve, images } = context;
  const { namespace } = sandbox.metadata;
  const network = templateNameOf(sandbox) ? networkFor(context, sandbox) : UNMANAGED;
  if (!network)
    throw new Problem(
      "TemplateNotFound",
      `The SandboxTemplate "${templateNameOf(sandbox)}" has its network policy, and is gone.`,
    );
  const snapshot = await hooks.startFrom(sandbox);
  const origin = await originOf(context, snapshot, sandbox, pod);
  if (!origin) return undefined;
  const sources = new Sources(manager.kube, namespace);
  const environment = await environmentOf(sandbox, pod, sources);
  // A missing Secret should not cost a machine.
  await filesOf(pod, sources);
  // A snapshot has its own copy of them, which new and empty ones would replace.
  const mounts = snapshot === undefined ? await provideVolumes(varve, sandbox, pod) : [];
  try {
    return await machines.create(sandbox, { origin, environment, network, mounts });
  } catch (error) {
    if (isVarveStatus(error, 404)) images.forget(imageRequestOf(namespace, pod));
    if (isFinal(error)) await manager.setStatus(SANDBOX, sandbox, { attempt: attemptOf(sandbox) + 1 });
    throw error;
  }
}
