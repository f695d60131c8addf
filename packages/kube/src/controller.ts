import { once } from "node:events";
import { KubeConfig } from "@kubernetes/client-node";
import type { Logger } from "pino";
import type { Registry } from "prom-client";
import type { Context } from "./context.ts";
import { KubeClient, KubeError } from "./control/kube-client.ts";
import { Leadership } from "./control/leadership.ts";
import { Manager } from "./control/manager.ts";
import type { KubeObject } from "./control/objects.ts";
import { extensions } from "./extensions.ts";
import { Metrics } from "./metrics.ts";
import { Adoption } from "./pools/adoption.ts";
import { ClaimReconciler } from "./pools/claim-reconciler.ts";
import { indexByOwner } from "./pools/members.ts";
import { PoolReconciler } from "./pools/pool-reconciler.ts";
import { SandboxReconciler } from "./sandboxes/reconciler.ts";
import { sweep } from "./sandboxes/sweep.ts";
import { isVarveStatus, type VarveAddress, VarveClient, VarveError } from "./varve/client.ts";
import { Images } from "./varve/images.ts";
import { Machines } from "./varve/machines.ts";

const LEASE_NAME = "varve-controller";

export interface ControllerOptions {
  readonly varve: VarveAddress;
  /** A file. Without one, the service account of the pod that this runs in. */
  readonly kubeconfig?: string;
  /** By default the namespace of the kubeconfig's context, or the pod's. */
  readonly leaseNamespace?: string;
  readonly leaseDurationMs: number;
  /** How often each machine is compared with its Sandbox, and strays are looked for. */
  readonly resyncMs: number;
  /** Where a claim's own labels may be. */
  readonly labelDomains: readonly string[];
  readonly logger: Logger;
  readonly registry: Registry;
  /** Stops the controller. Sandboxes run on. */
  readonly signal: AbortSignal;
  /** Called once it leads, or is able to. */
  onReady(): void;
}

function loadConfig(path: string | undefined): KubeConfig {
  const config = new KubeConfig();
  if (path === undefined && !process.env.KUBERNETES_SERVICE_HOST)
    throw new KubeError(0, "This is not a pod. Name a cluster with --kubeconfig.");
  try {
    if (path === undefined) config.loadFromCluster();
    else config.loadFromFile(path);
  } catch (error) {
    // The parser's own words would quote the file, which has credentials.
    throw new KubeError(
      0,
      `Cannot read the kubeconfig ${path} (${(error as NodeJS.ErrnoException).code ?? "it is not valid"}).`,
    );
  }
  return config;
}

/** A server that is away may come back, but a wrong key stays wrong. */
async function checkKey(address: VarveAddress, signal: AbortSignal, logger: Logger): Promise<void> {
  using varve = new VarveClient(address, { signal: AbortSignal.any([signal, AbortSignal.timeout(5000)]), check() {} });
  await varve.call("GET", "/varve/keys").catch((error: Error) => {
    if (isVarveStatus(error, 401, 403))
      throw new VarveError(
        error.status,
        "Varve refuses the key. Set VARVE_API_KEY to an admin key: 'varve key create --admin'.",
      );
    logger.warn(error.message);
  });
}

async function lead(context: Context, machines: Machines, options: ControllerOptions): Promise<void> {
  const { manager, signal } = context;
  const hooks = extensions(context);
  const owned = indexByOwner(manager);
  new SandboxReconciler(context, hooks, machines, options.resyncMs).register();
  new PoolReconciler(manager, owned).register();
  new ClaimReconciler(manager, hooks, owned, new Adoption(manager, hooks, owned, options.labelDomains)).register();
  await manager.start(signal);
  manager.log.info("The controller leads");
  await sweep(context, machines, options.resyncMs);
  signal.throwIfAborted();
}

/** Waits for the Lease, and reconciles until `signal` aborts. It rejects if it loses the Lease. */
export async function runController(options: ControllerOptions): Promise<void> {
  const { logger, signal: stop } = options;
  const config = loadConfig(options.kubeconfig);
  using unfenced = new KubeClient(config);
  const namespace =
    options.leaseNamespace ?? config.getContextObject(config.getCurrentContext())?.namespace ?? "default";
  await using leadership = new Leadership(unfenced, { namespace, name: LEASE_NAME }, options.leaseDurationMs, logger);
  void once(stop, "abort").then(() => leadership.resign());
  const metrics = new Metrics(options.registry, () => leadership.isHeld);
  // That namespace lasts as long as its cluster, so its UID tells this cluster's machines from another's.
  const cluster = await unfenced.request<KubeObject>("GET", "/api/v1/namespaces/kube-system");
  await checkKey(options.varve, stop, logger);
  options.onReady();
  logger.info(`Waiting for the Lease ${namespace}/${LEASE_NAME}`);

  const { signal } = leadership;
  using kube = new KubeClient(config, leadership);
  using varve = new VarveClient(options.varve, leadership);
  const context = {
    manager: new Manager(kube, logger, metrics),
    varve,
    images: new Images(kube, varve, signal),
    signal,
  };
  try {
    stop.throwIfAborted();
    await leadership.acquire();
    await lead(context, new Machines(varve, cluster.metadata.uid), options);
  } catch (error) {
    if (!stop.aborted) throw error;
  }
}
