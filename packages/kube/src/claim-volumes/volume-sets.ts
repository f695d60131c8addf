import { annotationOf, claimOf, followAnnotation } from "../annotations.ts";
import type { Context } from "../context.ts";
import { Problem } from "../control/conditions.ts";
import { controllerOf, type Kind, type NamespacedObject } from "../control/objects.ts";
import { CLAIM, SANDBOX, type Sandbox } from "../kinds.ts";
import { podOf } from "../pod/spec.ts";
import { isVarveStatus, segment, unless } from "../varve/client.ts";
import type { Mount } from "../varve/volumes.ts";
import { checkNothingCovered, innerOf, planMounts, type VolumeSetSpec, wantedMounts } from "./plan.ts";

export interface SandboxVolumeSet extends NamespacedObject {
  readonly spec: VolumeSetSpec;
}

export const VOLUME_SET: Kind<SandboxVolumeSet> = {
  apiVersion: "varve.dev/v1beta1",
  kind: "SandboxVolumeSet",
  plural: "sandboxvolumesets",
};

const ANNOTATION = "varve.dev/volume-set";
/** On a Sandbox: the paths where sets may have mounted, encoded as in URLs and joined by commas. No other is touched. */
const PATHS = "varve.dev/mounted-paths";

const encode = (path: string): string => encodeURIComponent(path).replaceAll("%2F", "/");
const recordedPaths = ({ metadata }: Sandbox): string[] => metadata.annotations?.[PATHS]?.split(",") ?? [];

/** Keeps a running sandbox's mounts as its own SandboxVolumeSet and its claim's say. */
export class VolumeSets {
  readonly #context: Context;
  /** By UID. A Sandbox's reconciler and its claim's both come here. */
  readonly #turns = new Map<string, Promise<void>>();

  constructor(context: Context) {
    this.#context = context;
    context.manager.watch(VOLUME_SET);
    followAnnotation(context, ANNOTATION, VOLUME_SET);
  }

  async apply(sandbox: Sandbox, sandboxId: string): Promise<void> {
    const { uid } = sandbox.metadata;
    const run = (): Promise<void> => this.#apply(this.#context.manager.latest(SANDBOX, sandbox), sandboxId);
    const turn = this.#turns.get(uid)?.then(run, run) ?? run();
    this.#turns.set(uid, turn);
    try {
      await turn;
    } finally {
      if (this.#turns.get(uid) === turn) this.#turns.delete(uid);
    }
  }

  #setNamed(namespace: string, name: string | undefined): VolumeSetSpec | undefined {
    if (name === undefined) return undefined;
    const set = this.#context.manager.watch(VOLUME_SET).get({ namespace, name });
    if (set) return set.spec;
    throw new Problem("VolumeSetNotFound", `${ANNOTATION}: this namespace has no SandboxVolumeSet "${name}".`);
  }

  async #apply(sandbox: Sandbox, sandboxId: string): Promise<void> {
    const { manager, varve } = this.#context;
    const { namespace } = sandbox.metadata;
    const claim = claimOf(this.#context, sandbox);
    // Its claim is gone, and so will it be. Until then it must not get the template's volumes back.
    if (!claim && controllerOf(sandbox)?.kind === CLAIM.kind) return;
    const wanted = wantedMounts(
      this.#setNamed(namespace, annotationOf(sandbox, ANNOTATION)),
      this.#setNamed(namespace, claim?.metadata.annotations?.[ANNOTATION]),
    );
    const wantedPaths = wanted.map(({ path }) => encode(path));
    const paths = new Set([...recordedPaths(sandbox), ...wantedPaths]);
    if (paths.size === 0) return;
    checkNothingCovered(
      wanted,
      podOf(sandbox.spec).container.volumeMounts.map(({ mountPath }) => mountPath),
    );

    const route = `/sandboxes/${segment(sandboxId)}`;
    const { volumeMounts } = await varve.call<{ volumeMounts: Mount[] }>("GET", route, { namespace });
    const plan = planMounts(
      volumeMounts.filter(({ path }) => paths.has(encode(path))),
      wanted,
    );
    await this.#record(sandbox, [...paths]);
    // Forced, or a process that merely has the path as its directory would hold the claim up for good.
    const unmount = ({ name, path }: Mount): Promise<unknown> =>
      varve
        .call("DELETE", `${route}/volumes?${new URLSearchParams({ path, force: "true" })}`, { namespace })
        .catch(unless(404))
        .catch(refusal(`unmount ${name} from ${path}`));
    for (const mount of plan.unmount) {
      await unmount(mount);
      manager.event(SANDBOX, sandbox, "Normal", "Unmounted", `${mount.name} is no longer at ${mount.path}.`);
    }
    // A snapshot's copies of volumes are not listed, and an inner one would be in the outer volume's way.
    for (const mount of innerOf(plan.mount)) await unmount(mount);
    for (const mount of plan.mount) {
      await varve
        .call("POST", `${route}/volumes`, { namespace, body: mount })
        .catch(refusal(`mount ${mount.name} at ${mount.path}`));
      manager.event(SANDBOX, sandbox, "Normal", "Mounted", `${mount.name} is at ${mount.path}.`);
    }
    await this.#record(sandbox, wantedPaths);
  }

  async #record(given: Sandbox, paths: readonly string[]): Promise<void> {
    const { manager } = this.#context;
    const sandbox = manager.latest(SANDBOX, given);
    const value = paths.toSorted().join(",") || null;
    if (value === (sandbox.metadata.annotations?.[PATHS] ?? null)) return;
    await manager.patch(SANDBOX, sandbox, { metadata: { annotations: { [PATHS]: value } } });
  }
}

const refusal =
  (action: string) =>
  (error: unknown): never => {
    throw isVarveStatus(error, 400, 404, 409)
      ? new Problem("FailedMount", `Cannot ${action}: ${error.message}`)
      : error;
  };
