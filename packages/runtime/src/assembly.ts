// Puts a runtime's parts together, and starts their work.
import { existsSync } from "node:fs";
import { availableParallelism } from "node:os";
import { BlockDaemon } from "@varve/ublk";
import { type Logger, pino } from "pino";
import { Registry } from "prom-client";
import { appTemplates } from "./apps/templates.ts";
import { Background } from "./async/background.ts";
import { Capacity, type CapacityOptions } from "./density/capacity.ts";
import { Pressure } from "./density/pressure.ts";
import { RuntimeError } from "./errors.ts";
import { lazyBootFiles } from "./host/boot-files.ts";
import { defaultCacheDirectory } from "./host/cache.ts";
import { DataDirectory } from "./host/data-directory.ts";
import { startHousekeeping } from "./housekeeping.ts";
import { enforceDeadlines } from "./lifecycle/deadlines.ts";
import type { Extension } from "./lifecycle/extension.ts";
import { Monitor } from "./lifecycle/monitor.ts";
import { recover } from "./lifecycle/recovery.ts";
import { remediesOf } from "./lifecycle/relief.ts";
import { Transitions } from "./lifecycle/transitions.ts";
import { inTurn } from "./lifecycle/turns.ts";
import type { Host } from "./machine/host.ts";
import { WarmPools } from "./machine/pool.ts";
import { Prefetcher } from "./machine/prefetcher.ts";
import { addNodeMetrics } from "./metrics/node.ts";
import { OperationMetrics } from "./metrics/operations.ts";
import { Network } from "./network/network.ts";
import type { NetworkSettings } from "./network/settings.ts";
import type { ExpiryPolicy } from "./repository/expiry.ts";
import { BASE_TEMPLATE, hostTag } from "./snapshots/base.ts";
import { Catalog } from "./snapshots/catalog.ts";
import { Collector } from "./snapshots/collector.ts";
import { Compactor } from "./snapshots/compactor.ts";
import { Publisher } from "./snapshots/publisher.ts";
import { Templates } from "./snapshots/templates.ts";
import { openStore } from "./store/store.ts";
import { openVmm, type VmmChoice } from "./vmm/open.ts";
import type { Occupants } from "./volumes/content.ts";
import { Volumes } from "./volumes/volumes.ts";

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

export interface Parts {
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

/** Whatever it opens goes into `resources`. */
export async function assemble(options: RuntimeOptions, resources: AsyncDisposableStack): Promise<Parts> {
  const {
    logger = pino({ enabled: false }),
    registry = new Registry(),
    poolSize = DEFAULT_POOL_SIZE,
    extension,
    bootArgumentPrefixes = [],
  } = options;
  checkHost();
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
      if (transitions.residents.isShelved(id)) await inTurn({ host, transitions, catalog }, "connect", id, () => true);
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
  return {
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
  };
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
