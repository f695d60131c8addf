import { existsSync } from "node:fs";
import { availableParallelism } from "node:os";
import { BlockDaemon } from "@varve/ublk";
import pLimit from "p-limit";
import { type Logger, pino } from "pino";
import { Registry } from "prom-client";
import { appTemplates } from "./apps/templates.ts";
import { Background } from "./async/background.ts";
import { waitAtMost } from "./async/settle.ts";
import { Builds } from "./builds/builds.ts";
import { Member } from "./cluster/member.ts";
import { blobsOf } from "./content.ts";
import { Capacity, type CapacityOptions } from "./density/capacity.ts";
import { Pressure } from "./density/pressure.ts";
import { codeOf, messageOf, RuntimeError } from "./errors.ts";
import { lazyBootFiles } from "./host/boot-files.ts";
import { defaultCacheDirectory } from "./host/cache.ts";
import { DataDirectory } from "./host/data-directory.ts";
import { startHousekeeping } from "./housekeeping.ts";
import { newId } from "./ids.ts";
import { enforceDeadlines } from "./lifecycle/deadlines.ts";
import type { Extension } from "./lifecycle/extension.ts";
import { Monitor } from "./lifecycle/monitor.ts";
import { recover } from "./lifecycle/recovery.ts";
import { remediesOf } from "./lifecycle/relief.ts";
import { Sandboxes } from "./lifecycle/sandboxes.ts";
import { Transitions } from "./lifecycle/transitions.ts";
import { inTurn } from "./lifecycle/turns.ts";
import type { Host } from "./machine/host.ts";
import { WarmPools } from "./machine/pool.ts";
import { Prefetcher } from "./machine/prefetcher.ts";
import { addNodeMetrics } from "./metrics/node.ts";
import { OperationMetrics } from "./metrics/operations.ts";
import { Network } from "./network/network.ts";
import type { NetworkSettings } from "./network/settings.ts";
import { describeNode, type NodeInfo } from "./node-info.ts";
import type { ExpiryPolicy } from "./repository/expiry.ts";
import { BASE_TEMPLATE, hostTag } from "./snapshots/base.ts";
import { Catalog } from "./snapshots/catalog.ts";
import { type Collection, type CollectOptions, Collector, type RepositoryUsage } from "./snapshots/collector.ts";
import { Compactor } from "./snapshots/compactor.ts";
import { Library } from "./snapshots/library.ts";
import { Publisher } from "./snapshots/publisher.ts";
import { Templates } from "./snapshots/templates.ts";
import { openStore } from "./store/store.ts";
import { openVmm, type VmmChoice } from "./vmm/open.ts";
import type { Occupants } from "./volumes/content.ts";
import { Volumes } from "./volumes/volumes.ts";

/** A start does not wait out an outage. */
const CONNECT_MS = 3000;
const DEFAULT_POOL_SIZE = 2;
const DEFAULT_POOL_MEMORY_SHARE = 0.05;

export interface RuntimeOptions extends CapacityOptions {
  readonly dataDirectory: string;
  /** A directory, or `s3://BUCKET[/PREFIX]`. By default the one that the data directory had last, or one inside it. */
  readonly repository?: string;
  /** Holds `vmlinux` and `modules/`. By default Debian's cloud kernel. */
  readonly kernelDirectory?: string;
  /** The limit of the disk cache for layers in registries and S3. */
  readonly cacheBytes?: number;
  /** The least number of loaded VMs for each template in use. 0 turns pools off. */
  readonly poolSize?: number;
  readonly poolMemoryBytes?: number;
  readonly expiry?: ExpiryPolicy;
  readonly vmm?: VmmChoice;
  /** By default guests have none. */
  readonly network?: NetworkSettings;
  readonly extension?: Extension;
  /** The beginnings of the kernel arguments that a cold start may ask for. By default none. */
  readonly bootArgumentPrefixes?: readonly string[];
  /** What sandboxes may mount together: `[TEAM/]NAME=DIRECTORY` or `[TEAM/]NAME=s3://BUCKET[/PREFIX]`. */
  readonly workspaces?: readonly string[];
  /** It is a node of a cluster, which `cluster.attach` connects it to. A data directory that has joined one stays so. */
  readonly clustered?: boolean;
  readonly logger?: Logger;
  /** Gets the metrics of the node and its block daemon. */
  readonly registry?: Registry;
}

export interface Usage {
  readonly repository: RepositoryUsage & { readonly location: string };
  readonly local: { readonly unpublishedBytes: number; readonly copyBytes: number; readonly cacheBytes: number };
}

interface Parts {
  readonly host: Host;
  readonly transitions: Transitions;
  readonly catalog: Catalog;
  readonly publisher: Publisher;
  readonly pools: WarmPools;
  readonly templates: Templates;
  readonly volumes: Volumes;
  readonly collector: Collector;
  readonly monitor: Monitor;
  readonly extension: Extension | undefined;
  readonly bootArgumentPrefixes: readonly string[];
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
    const {
      logger = pino({ enabled: false }),
      registry = new Registry(),
      poolSize = DEFAULT_POOL_SIZE,
      extension,
      bootArgumentPrefixes = [],
    } = options;
    checkHost();
    await using resources = new AsyncDisposableStack();
    const vmm = await openVmm({ choice: options.vmm, cacheDirectory: defaultCacheDirectory() });
    const directory = resources.use(DataDirectory.lock(options.dataDirectory));
    const store = await openStore(directory, options.repository, resources, options);
    const network = resources.use(await Network.open({ ...options.network, directory: directory.network, logger }));
    const daemon = await BlockDaemon.start({ directory: directory.block, cacheBytes: options.cacheBytes });
    resources.defer(async () => ((await daemon.list()).length > 0 ? daemon[Symbol.asyncDispose]() : daemon.shutdown()));

    const background = new Background(logger);
    const cache = {
      directory: defaultCacheDirectory(),
      report: (text: string) => logger.info(text),
      signal: background.signal,
    };
    const compactor = new Compactor(store, background);
    const bootFiles = lazyBootFiles(cache, directory.scratch, options.kernelDirectory);
    const prefetcher = new Prefetcher(store, daemon, background);
    const capacity = new Capacity(background, options);
    const operations = new OperationMetrics(registry, logger);
    const host: Host = {
      store,
      daemon,
      vmm,
      capacity,
      network,
      compactor,
      prefetcher,
      background,
      operations,
      logger,
      bootFiles,
    };
    const catalog = new Catalog(store, background, hostTag(vmm.identity));
    const publisher = new Publisher(store, compactor, background);
    const templates = new Templates({ host, catalog, publisher, cache });
    const occupants: Occupants = {
      machineOf: (id) => transitions.residents.find(id),
      unshelve: async (id) => {
        if (transitions.residents.isShelved(id))
          await inTurn({ host, transitions, catalog }, "connect", id, () => true);
      },
    };
    const volumes = resources.use(new Volumes({ host, templates, occupants, workspaces: options.workspaces ?? [] }));
    const transitions = new Transitions({ host, publisher, catalog, extension, mounts: volumes.mounts });
    for (const template of await appTemplates()) templates.register(template);
    const collector = new Collector(store, catalog);
    const memoryBytes = options.poolMemoryBytes ?? capacity.totalBytes * DEFAULT_POOL_MEMORY_SHARE;
    const pools = resources.use(
      new WarmPools(host, {
        size: poolSize,
        memoryBytes,
        standing: () => catalog.known(BASE_TEMPLATE)?.id,
        isBusy: () => transitions.counts.starting > availableParallelism(),
      }),
    );
    resources.defer(async () => {
      const stopped = background[Symbol.asyncDispose]();
      // Requests to a repository that does not answer would hold the exit up.
      store.repository.objects[Symbol.dispose]();
      await Promise.all([stopped, transitions.turns.drained(), templates.drained()]);
      transitions.releaseAll(background.signal.reason);
      await publisher.syncAll();
    });

    await recover(host, publisher, (sandbox, machine) => transitions.adopt(sandbox, machine));
    transitions.takeOver();
    volumes.start();
    for (const { id } of store.snapshots.unpublished()) publisher.enqueue(id);
    enforceDeadlines(host, transitions);
    new Pressure(host, remediesOf(host, transitions, pools)).watch();
    const monitor = new Monitor(host, transitions.residents, transitions.journal);
    addNodeMetrics(registry, { host, transitions, pools, publisher });
    startHousekeeping(host, catalog, collector, options.expiry);
    return new Runtime(
      {
        host,
        transitions,
        catalog,
        publisher,
        pools,
        templates,
        volumes,
        collector,
        monitor,
        extension,
        bootArgumentPrefixes,
      },
      resources.move(),
      options.expiry,
    );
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

function checkHost(): void {
  if (process.getuid?.() !== 0) {
    throw new RuntimeError(
      "HOST_UNFIT",
      "The server needs root, to mount devices and read VMs' memory. Run it with sudo.",
    );
  }
  if (!existsSync("/dev/fuse")) {
    throw new RuntimeError(
      "HOST_UNFIT",
      "There is no /dev/fuse. Run 'modprobe fuse', or give the container that device.",
    );
  }
}
