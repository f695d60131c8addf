import { availableParallelism } from "node:os";
import { codeOf, messageOf } from "@varve/native/portable";
import pLimit from "p-limit";
import { assemble, type Parts, type RuntimeOptions } from "./assembly.ts";
import { waitAtMost } from "./async/settle.ts";
import { Builds } from "./builds/builds.ts";
import { Member } from "./cluster/member.ts";
import { blobsOf } from "./content.ts";
import { RuntimeError } from "./errors.ts";
import { DataDirectory } from "./host/data-directory.ts";
import { newId } from "./ids.ts";
import { Sandboxes } from "./lifecycle/sandboxes.ts";
import { describeNode, type NodeInfo } from "./node-info.ts";
import type { ExpiryPolicy } from "./repository/expiry.ts";
import type { Collection, CollectOptions, RepositoryUsage } from "./snapshots/collector.ts";
import { Library } from "./snapshots/library.ts";
import type { Volumes } from "./volumes/volumes.ts";

/** A start does not wait out an outage. */
const CONNECT_MS = 3000;

export interface Usage {
  readonly repository: RepositoryUsage & { readonly location: string };
  readonly local: { readonly unpublishedBytes: number; readonly copyBytes: number; readonly cacheBytes: number };
}

/** One data directory's sandboxes and snapshots. Disposal leaves running sandboxes running, for the next one to adopt. */
export class Runtime implements AsyncDisposable {
  readonly sandboxes: Sandboxes;
  readonly snapshots: Library;
  readonly volumes: Volumes;
  readonly builds: Builds;
  readonly cluster: Member;
  /** What runs the guests, and why. */
  readonly vmmSummary: string;
  readonly networkSummary: string;
  readonly #instance = { instanceId: newId(), startedAt: Date.now() };
  readonly #parts: Parts;
  readonly #resources: AsyncDisposableStack;
  readonly #expiry: ExpiryPolicy | undefined;

  private constructor(parts: Parts, resources: AsyncDisposableStack, expiry: ExpiryPolicy | undefined) {
    this.#parts = parts;
    this.#resources = resources;
    this.#expiry = expiry;
    this.sandboxes = new Sandboxes(parts);
    this.snapshots = new Library(parts);
    this.volumes = parts.volumes;
    this.builds = new Builds(parts);
    this.cluster = new Member(parts);
    this.vmmSummary = parts.host.vmm.summary;
    this.networkSummary = parts.host.network.summary;
  }

  /** Locks the data directory, adopts what an earlier server left running, and finishes or undoes what it left half done. */
  static async open(options: RuntimeOptions): Promise<Runtime> {
    await using resources = new AsyncDisposableStack();
    return new Runtime(await assemble(options, resources), resources.move(), options.expiry);
  }

  /** The process of the server that holds a data directory, if one does. */
  static serverOf(dataDirectory: string): number | undefined {
    try {
      return DataDirectory.holderOf(dataDirectory);
    } catch (cause) {
      const mend = codeOf(cause) === "ENOENT" ? "No server has used it: check --data-dir." : "Run this as root.";
      throw new RuntimeError("HOST_UNFIT", `Cannot read the data directory ${dataDirectory}. ${mend}`, { cause });
    }
  }

  /** Builds `base` if it is missing or outdated, and starts to fill its pool. */
  async prepareBase(): Promise<void> {
    const { host, templates, pools } = this.#parts;
    const { content } = await templates.ensureBase();
    // The repository's form has checksums, and beside it the capture's own files only take room.
    const own = new Set(blobsOf(content));
    if (!host.store.repository.objects.offNode) await host.store.sweeper.evict((id) => own.has(id));
    await waitAtMost(CONNECT_MS, host.prefetcher.connect());
    pools.open();
  }

  /** Frees what nothing refers to. Without a policy of its own it applies the server's. */
  collect(options: Pick<CollectOptions, "dryRun" | "expiry"> = {}): Promise<Collection> {
    return this.#parts.collector.collect({ ...options, expiry: options.expiry ?? this.#expiry });
  }

  node(): NodeInfo {
    return { ...this.#instance, ...describeNode(this.#parts.host, this.#parts.transitions) };
  }

  async usage(): Promise<Usage> {
    const { host, collector } = this.#parts;
    const [repository, { cache }] = await Promise.all([collector.usage(), host.daemon.statistics()]);
    const { unpublishedBytes, copyBytes } = host.store.sweeper.usage();
    return {
      repository: { ...repository, location: host.store.repository.objects.description },
      local: { unpublishedBytes, copyBytes, cacheBytes: cache.usedBytes },
    };
  }

  /** Pauses every running sandbox, and gives how many. If one cannot be paused it runs on, and this rejects. */
  async pauseAll(): Promise<number> {
    const failures: string[] = [];
    // A shelved one would otherwise reach its deadline while the server is down.
    const running = [
      ...this.sandboxes.list({ state: "running" }).map(({ id }) => id),
      ...this.#parts.transitions.residents.shelved(),
    ];
    await pLimit(availableParallelism()).map(running, (id) =>
      this.sandboxes.pause(id).catch((error) => {
        if (this.sandboxes.find(id)?.state === "running") failures.push(`${id}: ${messageOf(error)}`);
      }),
    );
    if (failures.length === 0) return running.length;
    throw new RuntimeError("VM_FAILED", `These sandboxes could not be paused, and run on:\n${failures.join("\n")}`);
  }

  /** Resolves when the repository has every snapshot, pause and volume that there is now. */
  async publishAll(): Promise<void> {
    await this.#parts.publisher.publishAll();
    await this.volumes.publishAll();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#resources.disposeAsync();
  }
}
