import { z } from "zod";
import { waitAtMost } from "../async/settle.ts";
import type { Host } from "../machine/host.ts";
import { encodeDocument, keys, lastPart, REPOSITORY_VERSION } from "../repository/documents.ts";
import type { Catalog } from "../snapshots/catalog.ts";
import type { FellowListener, Fellows, LockOptions } from "./fellows.ts";
import { type BuildLogEntry, buildLogEntrySchema } from "./log.ts";
import type { BuildInfo, BuildRecords } from "./records.ts";

const LOG_MS = 1000;
/** Its record may not have been heard of here yet. */
const UNCLAIMED_LOG_MS = 3600_000;
const REFRESH_WAIT_MS = 5000;
const ORPHANED = "The node that ran the build is gone. Build again: the steps that had finished are cached.";

const logSchema = z.object({ version: z.literal(REPOSITORY_VERSION), entries: z.array(buildLogEntrySchema) });

interface Parts {
  readonly host: Host;
  readonly catalog: Catalog;
  readonly records: BuildRecords;
  readonly fellows: Fellows;
  /** Whether this server is running the build, or about to. */
  isRunning(id: string): boolean;
  onDeleted(): void;
}

/** Keeps this server's records of builds in step with a cluster's. Their logs go by the repository. */
export class SharedBuilds implements FellowListener {
  readonly #parts: Parts;
  #stale = false;
  #refreshing: Promise<void> = Promise.resolve();

  constructor(parts: Parts) {
    this.#parts = parts;
  }

  onBuild(id: string, build: BuildInfo | undefined): void {
    const { host, records, isRunning, onDeleted } = this.#parts;
    host.background.run(`record the build ${id}`, async () => {
      if (!build) {
        records.delete(id);
        return onDeleted();
      }
      // Others may have ended it, while they took this server for gone.
      if (isRunning(id) && !build.finishedAt) return;
      const own = records.get(id);
      const isOwn = build.status === "building" && build.node === host.store.repository.serverId;
      // The cluster's record may be older than what this server wrote of a build that it ran.
      if (!isOwn) return own?.finishedAt && !build.finishedAt ? undefined : records.put(build);
      // It ended here while the others could not be told, or its start never got further than their records.
      const ended = own?.finishedAt === undefined ? orphaned(build) : own;
      records.put(ended);
      this.finish(ended);
    });
  }

  onListed(ids: ReadonlySet<string>): void {
    const { host, records, isRunning } = this.#parts;
    host.background.run("forget deleted builds", async () => {
      for (const id of records.shared()) if (!ids.has(id) && !isRunning(id)) records.delete(id);
    });
  }

  onAnnouncement(): void {
    if (this.#stale) return;
    this.#stale = true;
    const { host, catalog } = this.#parts;
    this.#refreshing = this.#refreshing.then(() => {
      this.#stale = false;
      // The periodic refresh makes up for one that fails.
      return host.background.abandonable(catalog.refreshAnew()).catch(() => undefined);
    });
  }

  /** Learns what the others have done so far, and ends the build, or any, whose server is gone. */
  async catchUp(id?: string): Promise<void> {
    const { host, records, fellows } = this.#parts;
    await fellows.catchUp();
    await waitAtMost(REFRESH_WAIT_MS, this.#refreshing);
    const builds = id === undefined ? records.building() : [records.get(id)];
    const underWay = builds.flatMap((build) => (build?.status === "building" ? [build] : []));
    for (const [node, its] of Map.groupBy(underWay, ({ node }) => node)) {
      if (!node || node === host.store.repository.serverId || !(await fellows.isGone(node).catch(() => false)))
        continue;
      for (const build of its) await fellows.write(orphaned(build), "building");
    }
  }

  /** Copies a growing log to the repository. `end` copies its last form. */
  follow(id: string, growing: readonly BuildLogEntry[]): { end(whole: readonly BuildLogEntry[]): Promise<void> } {
    let entries = growing;
    let [written, writing] = [0, undefined as Promise<void> | undefined];
    const write = async (): Promise<void> => {
      const { length } = entries;
      if (length === written) return;
      await this.#parts.host.store.repository.objects.put(keys.buildLog(id), encodeDocument({ entries }));
      written = length;
    };
    const flush = (): Promise<void> =>
      (writing ??= write()
        .catch(() => undefined)
        .finally(() => {
          writing = undefined;
        }));
    const timer = setInterval(flush, LOG_MS);
    return {
      async end(whole) {
        clearInterval(timer);
        await writing;
        entries = whole;
        await flush();
      },
    };
  }

  async log(id: string): Promise<readonly BuildLogEntry[]> {
    return (await this.#parts.host.store.repository.read(keys.buildLog(id), logSchema))?.entries ?? [];
  }

  finish(build: BuildInfo): void {
    const { host, fellows } = this.#parts;
    host.background.retry(`tell the cluster of the build ${build.id}`, () => fellows.write(build, "building"));
  }

  /** Deletes the logs whose builds are gone. */
  async sweepLogs(): Promise<void> {
    const { host, records } = this.#parts;
    const { objects } = host.store.repository;
    // A record is written before its log, so it is read after.
    const logs = await objects.list(keys.buildLog(""));
    await this.catchUp();
    for (const { key, modifiedAt } of logs) {
      if (!records.get(lastPart(key)) && Date.now() - modifiedAt > UNCLAIMED_LOG_MS) await objects.delete(key);
    }
  }
}

function orphaned(build: BuildInfo): BuildInfo {
  return { ...build, status: "error", finishedAt: Date.now(), failure: { message: ORPHANED } };
}

/** Runs a change to a template in its turn among all servers, on what they have published, and then tells them. */
export async function inClusterTurn<T>(
  { host, catalog }: Pick<Parts, "host" | "catalog">,
  name: string,
  work: () => Promise<T>,
  options: Partial<LockOptions> = {},
): Promise<T> {
  const { fellows } = host.store.repository;
  if (!fellows) return work();
  const signal = AbortSignal.any([host.background.signal, ...(options.signal ? [options.signal] : [])]);
  await using _lock = await fellows.lock(name, { ...options, signal });
  await catalog.refreshAnew();
  const result = await work();
  // The change is made, and periodic work finishes and spreads it in any case.
  await host.store.removals.drain().catch(() => undefined);
  await fellows.announce().catch(() => undefined);
  return result;
}
