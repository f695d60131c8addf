import { randomBytes } from "node:crypto";
import { segment, unless, type VarveClient } from "../varve/client.ts";
import type { SandboxSnapshot } from "./kinds.ts";

export interface Capture {
  readonly snapshotID: string;
  readonly names: readonly string[];
  readonly createdAt: string;
  readonly safety: { readonly published: boolean };
}

/**
 * Varve's snapshots of one SandboxSnapshot. A leader that dies with a request under way can leave a second, so each
 * has a name of its own, which starts with the object's UID.
 */
export class Captures {
  readonly #varve: VarveClient;
  readonly #namespace: string;
  readonly #prefix: string;

  constructor(varve: VarveClient, { metadata }: SandboxSnapshot) {
    this.#varve = varve;
    this.#namespace = metadata.namespace;
    this.#prefix = `kube-${metadata.uid}-`;
  }

  /** Gives nothing if the sandbox does not run. */
  take(sandboxId: string, memory: boolean): Promise<Capture | undefined> {
    const call = { namespace: this.#namespace, body: { name: this.#prefix + randomBytes(4).toString("hex"), memory } };
    return this.#varve.call<Capture>("POST", `/sandboxes/${segment(sandboxId)}/snapshots`, call).catch(unless(404));
  }

  get(id: string): Promise<Capture | undefined> {
    const call = { namespace: this.#namespace };
    return this.#varve.call<Capture>("GET", `/snapshots/${segment(id)}`, call).catch(unless(404));
  }

  async of(sandboxID: string | undefined): Promise<Capture[]> {
    if (!sandboxID) return [];
    const all = await this.#varve.list<Capture>("/snapshots", { sandboxID }, this.#namespace);
    return all.filter(({ names }) => names.some((name) => name.includes(this.#prefix)));
  }

  async delete(id: string): Promise<void> {
    await this.#varve.call("DELETE", `/templates/${segment(id)}`, { namespace: this.#namespace }).catch(unless(404));
  }

  async deleteAllBut(keptId: string | undefined, sandboxId: string | undefined): Promise<void> {
    for (const { snapshotID } of await this.of(sandboxId)) if (snapshotID !== keptId) await this.delete(snapshotID);
  }
}
