import { randomBytes, randomUUID } from "node:crypto";
import { availableParallelism } from "node:os";
import { messageOf } from "@varve/native/portable";
import type { ImageConfig } from "@varve/oci-lazy";
import { RuntimeError, storageFull } from "../errors.ts";
import type { Host } from "../machine/host.ts";
import type { WarmPools } from "../machine/pool.ts";
import type { Catalog } from "../snapshots/catalog.ts";
import { type Draft, fingerprintOf, type Templates } from "../snapshots/templates.ts";
import { checkedName, splitName, taggedName } from "../store/names.ts";
import { ARCHIVE_BYTES_MAX, archiveTooLarge, BuildCache } from "./cache.ts";
import type { FellowListener, Fellows } from "./fellows.ts";
import { checkedShape, type ImageAccess, type Shape } from "./image-content.ts";
import { BuildLog, type BuildLogEntry } from "./log.ts";
import { make } from "./make.ts";
import { imageConfig } from "./origins.ts";
import { type BuildPlan, checkPlan, type Origin } from "./plan.ts";
import { TeamQueue } from "./queue.ts";
import { type BuildInfo, BuildRecords } from "./records.ts";
import { credentialsOf } from "./registry-login.ts";
import { SharedBuilds } from "./shared-builds.ts";
import { Tags } from "./tags.ts";

const CONCURRENT_RESOLVES = 8;
const TEAM_BUILDS_MAX = 1000;
const TAGS_MAX = 100;
const LISTED_BUILDS_MAX = 100;
const TIDY_MS = 3600_000;
const INTERRUPTED = "The server stopped during the build. Build again: the steps that had finished are cached.";
const OVERTAKEN = "A build that was asked for later has the name already, so this one is not kept.";

export interface BuildRequest extends Shape {
  readonly team: string;
  /** As it is stored, with its team's prefix. It may have a tag. */
  readonly name: string;
  readonly tags?: readonly string[];
}

/** The work of all the identical builds that are under way. */
interface Job {
  readonly log: BuildLog;
  readonly members: Set<string>;
  readonly cancel: AbortController;
  readonly held: AsyncDisposable;
  readonly made: Promise<Draft>;
  /** Lets no more builds join. */
  close(): void;
}

interface Parts {
  readonly host: Host;
  readonly catalog: Catalog;
  readonly templates: Templates;
  readonly pools: WarmPools;
}

/** Builds templates in the background. A name moves only once its build is ready. */
export class Builds {
  readonly tags: Tags;
  readonly #parts: Parts;
  readonly #records: BuildRecords;
  readonly #resolving = new TeamQueue(CONCURRENT_RESOLVES);
  readonly #booting = new TeamQueue(Math.max(2, Math.floor(availableParallelism() / 2)));
  /** By what is to be built. A job leaves once it has failed, or a later build would find its template. */
  readonly #joinable = new Map<string, Job>();
  readonly #running = new Map<string, { build: BuildInfo; job: Job }>();
  readonly #starting = new Set<string>();
  readonly #secret = randomBytes(32);
  #shared: SharedBuilds | undefined;

  /** Call it after machines are recovered. It settles the builds that an earlier server left. */
  constructor(parts: Parts) {
    const { store, background } = parts.host;
    this.#parts = parts;
    this.#records = new BuildRecords(store.database);
    this.tags = new Tags(parts, this.#records);
    const interrupted = this.#records.building().filter((build) => this.#isOwn(build));
    background.retry("settle interrupted builds", this.#settler(interrupted));
    background.every(TIDY_MS, "expire old builds", async () => {
      await store.repository.fellows?.remove(this.#records.expired());
      this.#records.prune();
      await background.abandonable(Promise.all([BuildCache.expire(store), this.#shared?.sweepLogs()]));
    });
  }

  /** Signs the addresses of uploads. */
  get uploadSecret(): Uint8Array {
    return this.#parts.host.store.repository.fellows?.secret ?? this.#secret;
  }

  /** Shares builds, templates and conversions with a cluster from now on. It is for `@varve/cluster` alone. */
  join(fellows: Fellows): FellowListener {
    this.#parts.host.store.repository.fellows = fellows;
    this.#shared = new SharedBuilds({
      ...this.#parts,
      fellows,
      records: this.#records,
      isRunning: (id) => this.#running.has(id) || this.#starting.has(id),
      onDeleted: () => this.#cancelDeleted(),
    });
    return this.#shared;
  }

  /** In a cluster, learns what the other servers have done to templates so far, and to this build. */
  async catchUp(id?: string): Promise<void> {
    await this.#shared?.catchUp(id);
  }

  /** Records a build, which waits for `start`. */
  async register({ team, name, tags: moreTags = [], cpuCount, memoryMiB, diskMiB }: BuildRequest): Promise<BuildInfo> {
    checkedShape(this.#parts.host, { cpuCount, memoryMiB, diskMiB });
    const { template, tag } = splitName(checkedName(name));
    const given = name.includes(":") || moreTags.length === 0 ? [tag, ...moreTags] : moreTags;
    const tags = [...new Set(given.map((tag) => splitName(taggedName(template, tag)).tag))];
    if (tags.length > TAGS_MAX) throw new RuntimeError("BAD_REQUEST", `A build may have ${TAGS_MAX} tags.`);
    const head = { id: randomUUID(), status: "waiting", createdAt: Date.now() } as const;
    const { fellows, serverId } = this.#parts.host.store.repository;
    const build = { ...head, node: fellows && serverId, team, template, tags, cpuCount, memoryMiB, diskMiB };
    await fellows?.write(build, undefined);
    this.#records.put(build);
    return build;
  }

  /** Starting a build again does nothing, since clients repeat a request whose answer they missed. */
  async start(id: string, plan: BuildPlan, { anonymous }: Pick<ImageAccess, "anonymous"> = {}): Promise<void> {
    const { background, store } = this.#parts.host;
    background.signal.throwIfAborted();
    checkPlan(plan);
    const waiting = this.#records.get(id);
    if (waiting?.status !== "waiting" || this.#starting.has(id)) return;
    if ([...this.#running.values()].filter(({ build }) => build.team === waiting.team).length >= TEAM_BUILDS_MAX) {
      throw new RuntimeError("UNAVAILABLE", `A team may have ${TEAM_BUILDS_MAX} builds under way. Try again later.`);
    }
    const { fellows, serverId } = store.repository;
    const build = { ...waiting, status: "building", node: waiting.node && serverId } as const;
    if (fellows && waiting.node) {
      this.#starting.add(id);
      if (!(await fellows.write(build, "waiting").finally(() => this.#starting.delete(id)))) return;
      background.signal.throwIfAborted();
    }
    this.#records.update(build);
    const job = this.#jobFor(build, plan, anonymous);
    job.members.add(id);
    this.#running.set(id, { build, job });
    background.run(`record the build ${id}`, () => this.#see(build, job));
  }

  get(id: string): BuildInfo | undefined {
    return this.#records.get(id);
  }

  /** A template's recent builds, newest first. */
  of(template: string): BuildInfo[] {
    return this.#records.of(template, LISTED_BUILDS_MAX);
  }

  async log(id: string): Promise<readonly BuildLogEntry[]> {
    const build = this.#records.get(id);
    if (this.#shared && build && !this.#isOwn(build)) return this.#shared.log(id);
    return this.#running.get(id)?.job.log.entries ?? this.#records.log(id);
  }

  /** Deletes a template with all its tags and builds, and ends those under way. Its sandboxes are not affected. */
  async delete(template: string): Promise<void> {
    await this.#parts.host.store.repository.fellows?.remove(this.#records.of(template, -1).map(({ id }) => id));
    this.#records.deleteAll(template);
    this.#cancelDeleted();
    await this.tags.remove(template);
  }

  async hasArchive(team: string, key: string): Promise<boolean> {
    const { store, background } = this.#parts.host;
    using lease = store.blobs.lease();
    return (await new BuildCache(store, team).findArchive(key, lease, background.signal)) !== undefined;
  }

  /** Stores the tar archive that COPY steps know by `key`. */
  async putArchive(team: string, key: string, bytes: AsyncIterable<Uint8Array>, statedSize = 0): Promise<void> {
    if (statedSize > ARCHIVE_BYTES_MAX) throw archiveTooLarge();
    const { store, background } = this.#parts.host;
    await new BuildCache(store, team).keepArchive(key, bytes, background.signal).catch((error) => {
      throw storageFull(error, store.directory.root) ?? error;
    });
  }

  /** The settings that a stage would start with. */
  async configOf(
    origin: Exclude<Origin, { stage: number } | { scratch: true }>,
    access: ImageAccess,
  ): Promise<ImageConfig> {
    const { host, templates } = this.#parts;
    const { signal } = host.background;
    if ("image" in origin)
      return imageConfig(origin.image, { ...access, credentials: await credentialsOf(origin.login, signal) }, signal);
    const { env, user, workingDir } = (await templates.obtain(origin.template)).content.defaults;
    return { env: Object.entries(env).map((pair) => pair.join("=")), user, workingDir, entrypoint: [], cmd: [] };
  }

  #isOwn({ node }: BuildInfo): boolean {
    return node === undefined || node === this.#parts.host.store.repository.serverId;
  }

  #cancelDeleted(): void {
    for (const { job } of this.#running.values()) {
      if (job.members.values().every((id) => !this.#records.get(id)))
        job.cancel.abort(new RuntimeError("NOT_FOUND", "The template was deleted."));
    }
  }

  #jobFor({ team, cpuCount, memoryMiB, diskMiB }: BuildInfo, plan: BuildPlan, anonymous?: boolean): Job {
    const { host } = this.#parts;
    const request = { team, anonymous, cpuCount, memoryMiB, diskMiB };
    // With the logins, so that none joins a build of an image that it could not read.
    const key = fingerprintOf([request, plan]);
    const twin = this.#joinable.get(key);
    if (twin && !twin.cancel.signal.aborted) return twin;
    const [log, cancel, held] = [new BuildLog(), new AbortController(), new AsyncDisposableStack()];
    const lease = held.use(host.store.blobs.lease());
    const signal = AbortSignal.any([host.background.signal, cancel.signal]);
    const limits = { resolving: this.#resolving, booting: this.#booting };
    const made = make({ ...this.#parts, ...limits, team, request, log, lease, held, signal }, plan);
    const close = (): unknown => this.#joinable.get(key) === job && this.#joinable.delete(key);
    const job: Job = { log, cancel, held, made, close, members: new Set<string>() };
    this.#joinable.set(key, job);
    return job;
  }

  async #see(build: BuildInfo, job: Job): Promise<void> {
    const { store, background } = this.#parts.host;
    const { log } = job;
    await using _leave = {
      [Symbol.asyncDispose]: async () => {
        this.#running.delete(build.id);
        job.members.delete(build.id);
        if (job.members.size === 0) await job.held[Symbol.asyncDispose]();
      },
    };
    const copying = this.#shared?.follow(build.id, log.entries);
    let outcome: Pick<BuildInfo, "status" | "snapshotId" | "failure">;
    try {
      outcome = { status: "ready", snapshotId: await this.tags.adopt(build, await job.made) };
    } catch (error) {
      const cause = error instanceof SuppressedError ? error.suppressed : error;
      const message = background.signal.aborted
        ? INTERRUPTED
        : messageOf(storageFull(cause, store.directory.root) ?? cause);
      outcome = { status: "error", failure: { message, step: log.step } };
    }
    job.close();
    const finishedAt = Date.now();
    const isOvertaken = outcome.status === "ready" && outcome.snapshotId === undefined;
    const ending = isOvertaken ? [{ at: finishedAt, level: "warn", message: OVERTAKEN, step: log.step } as const] : [];
    const [ended, entries] = [{ ...build, ...outcome, finishedAt }, [...log.entries, ...ending]];
    // Whoever sees the outcome must find the whole log.
    await copying?.end(entries);
    // On a full disk it would be under way until the next restart.
    background.insist(`record the end of the build ${build.id}`, () => {
      this.#records.update(ended, entries);
      this.#shared?.finish(ended);
    });
    await this.#parts.pools.trim();
  }

  /** It retries, since a full disk must not keep the server from starting. */
  #settler(interrupted: readonly BuildInfo[]): () => Promise<void> {
    const { snapshots, database } = this.#parts.host.store;
    return async () =>
      database.transaction(() => {
        for (const build of interrupted) {
          const made = snapshots.ofBuild(build.id);
          const isNamed = made && snapshots.bindingsTo(made.id).length > 0;
          const outcome = isNamed
            ? ({ status: "ready", snapshotId: made.id } as const)
            : ({ status: "error", failure: { message: INTERRUPTED } } as const);
          this.#records.update({ ...build, ...outcome, finishedAt: Date.now() });
        }
      });
  }
}
