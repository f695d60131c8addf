import { hash } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { LRUCache } from "lru-cache";
import { z } from "zod";
import { Problem } from "../control/conditions.ts";
import type { KubeClient } from "../control/kube-client.ts";
import { type Login, loginsFor } from "../pod/pull-secrets.ts";
import { badConfig, Sources } from "../pod/sources.ts";
import { isVarveStatus, segment, unless, type VarveClient } from "./client.ts";

/** An image that starts with this names one of Varve's templates. */
const TEMPLATE_SCHEME = "varve://";
/** Templates keep no entry point, so theirs is stored as a variable, which their snapshots inherit. */
const CONFIG_VARIABLE = "VARVE_IMAGE_CONFIG";
const POLL_MS = 250;
/** How long an outcome serves, so that a burst of sandboxes asks the registry once. */
const KEPT_MS = { made: 60_000, firstFailure: 2000 };
const KEPT_MAX = 10_000;

export interface ImageRequest {
  readonly namespace: string;
  readonly image: string;
  /** Names of Secrets in the namespace. */
  readonly pullSecrets: readonly string[];
  readonly pullPolicy: "Always" | "IfNotPresent" | "Never";
  readonly cpuCount?: number;
  readonly memoryMB?: number;
  readonly diskSizeMB?: number;
  readonly runAsUser?: number;
  readonly runAsGroup?: number;
  readonly runAsNonRoot?: boolean;
  readonly workingDir?: string;
}

export const imageConfigSchema = z.object({
  entrypoint: z.array(z.string()).default([]),
  cmd: z.array(z.string()).default([]),
});

/** Something to start a sandbox from. */
export interface Origin {
  /** A template's name or a snapshot's ID, as the namespace's team knows it. */
  readonly template: string;
  readonly config: z.infer<typeof imageConfigSchema>;
  readonly user: string;
}

interface Inspected {
  readonly template?: string;
  readonly env: string[];
  readonly entrypoint: string[];
  readonly cmd: string[];
  readonly user?: string;
}

type From = { readonly template: string } | { readonly image: string; readonly login?: Login & { type: "registry" } };

function userOf({ runAsUser, runAsGroup }: ImageRequest, imageUser: string): string {
  const user = runAsUser === undefined ? imageUser : `${runAsUser}`;
  return runAsGroup === undefined ? user : `${user.split(":")[0]}:${runAsGroup}`;
}

export function checkedUser({ runAsNonRoot }: ImageRequest, origin: Origin): Origin {
  if (!runAsNonRoot || !/^(0+|root|)(:|$)/.test(origin.user)) return origin;
  throw badConfig("runAsNonRoot is set, but the image runs as root. Set runAsUser.");
}

/** Makes each image a template, once for each namespace and shape. None is shared, since an image may be private. */
export class Images {
  readonly #kube: KubeClient;
  readonly #varve: VarveClient;
  readonly #signal: AbortSignal;
  readonly #outcomes = new LRUCache<string, Promise<Origin>>({ max: KEPT_MAX });
  readonly #failures = new LRUCache<string, number>({ max: KEPT_MAX });

  constructor(kube: KubeClient, varve: VarveClient, signal: AbortSignal) {
    this.#kube = kube;
    this.#varve = varve;
    this.#signal = signal;
  }

  /** May take minutes. Equal requests join. */
  async obtain(request: ImageRequest): Promise<Origin> {
    const key = JSON.stringify(request);
    let outcome = this.#outcomes.get(key);
    if (!outcome) {
      outcome = request.image.startsWith(TEMPLATE_SCHEME) ? this.#fromTemplate(request) : this.#fromImage(request);
      this.#outcomes.set(key, outcome);
      const keep = (failures: number): void => {
        const ttl = Math.min(KEPT_MS.made, failures ? KEPT_MS.firstFailure * 2 ** (failures - 1) : Infinity);
        this.#failures.set(key, failures);
        this.#outcomes.set(key, outcome, { ttl });
      };
      outcome.then(
        () => keep(0),
        () => keep((this.#failures.get(key) ?? 0) + 1),
      );
    }
    return checkedUser(request, await outcome);
  }

  /** For a template that turned out to be deleted. */
  forget(request: ImageRequest): void {
    this.#outcomes.delete(JSON.stringify(request));
  }

  /** What a template or a snapshot of the namespace's team runs, if there is one. */
  async describe(namespace: string, template: string): Promise<(Origin & { readonly id: string }) | undefined> {
    // The second route would take an unknown name for an image, and ask a registry.
    if (!(await this.#varve.call("GET", `/templates/aliases/${segment(template)}`, { namespace }).catch(unless(404))))
      return undefined;
    const { env, user = "", template: id = template } = await this.#inspect(namespace, { from: template });
    const stored = env.find((entry) => entry.startsWith(`${CONFIG_VARIABLE}=`))?.slice(CONFIG_VARIABLE.length + 1);
    return { template, id, user, config: imageConfigSchema.parse(JSON.parse(stored ?? "{}")) };
  }

  #inspect(namespace: string, body: object): Promise<Inspected> {
    return this.#varve.call("POST", "/varve/origins", { namespace, body });
  }

  async #fromTemplate(request: ImageRequest): Promise<Origin> {
    const { namespace, image, runAsUser, runAsGroup, workingDir, cpuCount, memoryMB, diskSizeMB } = request;
    const base = await this.describe(namespace, image.slice(TEMPLATE_SCHEME.length));
    if (!base) throw new Problem("ErrImagePull", `${image}: the namespace's team has no such template.`);
    if ([runAsUser, runAsGroup, workingDir, cpuCount, memoryMB, diskSizeMB].every((it) => it === undefined))
      return base;
    const name = nameOf(request, base.id);
    const user = runAsUser === undefined && runAsGroup === undefined ? base.user : userOf(request, base.user || "0");
    const origin = { template: name, config: base.config, user };
    return (await this.describe(namespace, name)) ?? this.#build(request, { template: base.id }, origin);
  }

  async #fromImage(request: ImageRequest): Promise<Origin> {
    const { namespace, pullPolicy, pullSecrets } = request;
    const name = nameOf(request, request.image);
    const known = pullPolicy === "Always" ? undefined : await this.describe(namespace, name);
    if (known) return known;
    if (pullPolicy === "Never")
      throw new Problem("ErrImageNeverPull", `${request.image} is not a template yet, and imagePullPolicy is Never.`);
    // With the scheme, no name can mean a template or a file of the server's.
    const image = `docker://${request.image}`;
    const logins = await loginsFor(new Sources(this.#kube, namespace), pullSecrets, request.image);
    let refusal = "";
    for (const given of [...logins, undefined]) {
      const login = given && ({ type: "registry", ...given } as const);
      const found = await this.#inspect(namespace, { from: image, login }).catch((error) => {
        if (!isVarveStatus(error, 400, 403, 404, 422)) throw error;
        refusal ||= error.message;
      });
      if (!found) continue;
      const config = { entrypoint: found.entrypoint, cmd: found.cmd };
      return this.#build(
        request,
        { image, login },
        { template: name, config, user: userOf(request, found.user || "0") },
      );
    }
    throw new Problem("ErrImagePull", refusal);
  }

  /** A server joins equal builds, so one that an earlier leader began is not done twice. */
  async #build(request: ImageRequest, from: From, origin: Origin): Promise<Origin> {
    const { namespace, cpuCount, memoryMB, diskSizeMB, workingDir } = request;
    const steps = [
      { type: "env", label: "The image's command", values: [[CONFIG_VARIABLE, JSON.stringify(origin.config)]] },
      ...(workingDir ? [{ type: "workdir", label: "workingDir", path: workingDir }] : []),
      ...(origin.user ? [{ type: "user", label: "runAsUser", name: origin.user }] : []),
    ];
    const { templateID, buildID } = await this.#varve
      .call<{ templateID: string; buildID: string }>("POST", "/v3/templates", {
        namespace,
        body: { name: origin.template, cpuCount, memoryMB, diskSizeMB },
      })
      .catch((error) => {
        throw isVarveStatus(error, 400) ? new Problem("InvalidSpec", `resources: ${error.message}`) : error;
      });
    const path = `/templates/${segment(templateID)}/builds/${segment(buildID)}`;
    await this.#varve.call("POST", `/varve${path}`, { namespace, body: { stages: [{ from, steps }] } });
    for (;;) {
      type Progress = { status: string; reason?: { message: string } };
      const { status, reason } = await this.#varve.call<Progress>("GET", `${path}/status?limit=0`, { namespace });
      if (status === "ready") return origin;
      if (status === "error") throw new Problem("ErrImagePull", `${request.image}: ${reason?.message}`);
      await sleep(POLL_MS, undefined, { signal: this.#signal });
    }
  }
}

/** Stored templates are found by it, so it must stay as it is. */
function nameOf(request: ImageRequest, source: string): string {
  const { cpuCount, memoryMB, diskSizeMB, runAsUser, runAsGroup, workingDir } = request;
  const identity = JSON.stringify([source, cpuCount, memoryMB, diskSizeMB, runAsUser, runAsGroup, workingDir]);
  return `kube-${hash("sha256", identity).slice(0, 32)}`;
}
