import { createHmac, randomUUID } from "node:crypto";
import { setTimeout } from "node:timers/promises";
import type { BuildInfo, Builds } from "@varve/runtime";
import { z } from "zod";
import type { ClusterAccess } from "../access.ts";
import { type Etcd, put, remove, unchanged, type Write } from "../etcd/etcd.ts";
import { Mirror } from "../etcd/mirror.ts";
import { folder, MEMBERS } from "../records.ts";
import { Locks } from "./locks.ts";

type Fellows = Parameters<Builds["join"]>[0];

const CATCH_UP_MS = 2000;
const POLL_MS = 10;
const REMOVALS_MAX = 100;
/** It changes with every other key, so a mirror that has it has them all. */
const LATEST = "latest";
/** It changes with the repository's templates. */
const NAMES = "names";

const buildSchema = z.object({
  id: z.string(),
  team: z.string(),
  template: z.string(),
  tags: z.array(z.string()).readonly(),
  status: z.enum(["waiting", "building", "ready", "error"]),
  node: z.string().optional(),
  createdAt: z.number(),
  finishedAt: z.number().optional(),
  snapshotId: z.string().optional(),
  failure: z.object({ message: z.string(), step: z.string().optional() }).optional(),
  cpuCount: z.int().optional(),
  memoryMiB: z.int().optional(),
  diskMiB: z.int().optional(),
});

/** By build, beside the two stamps. */
const BUILDS = folder("builds", z.object({ build: buildSchema.optional(), stamp: z.string().optional() }));

const stamp = (key: string): Write => put(BUILDS, key, { stamp: randomUUID() });

/** Makes a node's builds and templates the cluster's, through etcd. */
export class EtcdFellows implements Fellows, AsyncDisposable {
  readonly secret: Uint8Array;
  readonly #etcd: Etcd;
  readonly #locks: Locks;
  readonly #mirror: Mirror<z.infer<typeof BUILDS.schema>>;

  constructor(etcd: Etcd, builds: Pick<Builds, "join">, { token }: ClusterAccess, nodeId: string) {
    this.#etcd = etcd;
    this.#locks = new Locks(etcd, nodeId);
    this.secret = createHmac("sha256", token).update("uploads").digest();
    const listener = builds.join(this);
    this.#mirror = new Mirror(etcd, BUILDS, {
      onChange(key, value) {
        if (key === NAMES) listener.onAnnouncement();
        else if (key !== LATEST) listener.onBuild(key, value?.build);
      },
    });
    void this.#mirror.ready.then(() => listener.onListed(new Set(this.#mirror.values.keys())));
  }

  lock(name: string, options: Parameters<Fellows["lock"]>[1]): Promise<AsyncDisposable> {
    return this.#locks.take(name, options);
  }

  async write(build: BuildInfo, from: BuildInfo["status"] | undefined): Promise<boolean> {
    const now = from && (await this.#etcd.get(BUILDS, build.id));
    if (now?.value.build?.status !== from) return false;
    const conditions = [unchanged(BUILDS, build.id, now?.revision ?? 0)];
    const revision = await this.#etcd.transact(conditions, [put(BUILDS, build.id, { build }), stamp(LATEST)]);
    if (revision) this.#mirror.learn({ key: build.id, value: { build }, revision });
    return revision !== undefined;
  }

  async remove(ids: readonly string[]): Promise<void> {
    for (let at = 0; at < ids.length; at += REMOVALS_MAX) {
      const removals = ids.slice(at, at + REMOVALS_MAX).map((id) => remove(BUILDS, id));
      await this.#etcd.transact([], [...removals, stamp(LATEST)]);
    }
  }

  async announce(): Promise<void> {
    await this.#etcd.transact([], [stamp(NAMES), stamp(LATEST)]);
  }

  async catchUp(): Promise<void> {
    for (const end = performance.now() + CATCH_UP_MS; this.#etcd.reachable && performance.now() < end; ) {
      const latest = await this.#etcd.get(BUILDS, LATEST).catch(() => undefined);
      if (!latest || latest.value.stamp === this.#mirror.values.get(LATEST)?.stamp) return;
      await setTimeout(POLL_MS);
    }
  }

  async isGone(node: string): Promise<boolean> {
    if (!this.#etcd.reachable) return false;
    return this.#etcd.get(MEMBERS, node).then(
      (member) => !member || member.value.fenced,
      () => false,
    );
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#mirror[Symbol.asyncDispose]();
  }
}
