import { RuntimeError } from "@varve/runtime";
import type { Logger } from "pino";
import type { ClusterAccess } from "../access.ts";
import type { EtcdSettings } from "../etcd/settings.ts";
import { RemoteScheduler } from "./grpc-client.ts";
import { LeaseDiscovery } from "./lease-discovery.ts";
import { Placer, type Strategy } from "./placement.ts";
import { PolledDiscovery } from "./polled-discovery.ts";
import { localScheduler, type Scheduler } from "./scheduler.ts";

/** Exactly one of the first four says where the nodes are learnt from. */
export interface SchedulerOptions {
  readonly etcd?: EtcdSettings;
  /** Their addresses. */
  readonly nodes?: readonly string[];
  /** A Kubernetes Service: `[https://]NAMESPACE/NAME[:PORT-NAME]`. */
  readonly service?: string;
  /** The addresses of schedulers that run elsewhere. */
  readonly remotes?: readonly string[];
  readonly kubeconfig?: string;
  readonly strategy?: Strategy;
  readonly access: ClusterAccess;
  readonly logger: Logger;
}

export async function openScheduler(options: SchedulerOptions): Promise<Scheduler> {
  const { etcd, nodes, service, remotes, access, logger } = options;
  if ([etcd, nodes, service, remotes].filter(Boolean).length !== 1) {
    const message = "Give exactly one of --etcd, --node, --node-service and, to a gateway, --scheduler.";
    throw new RuntimeError("BAD_REQUEST", message);
  }
  if (remotes) return new RemoteScheduler(remotes, access);
  const placer = new Placer({ strategy: options.strategy });
  if (etcd) return localScheduler(placer, new LeaseDiscovery(etcd, placer));
  if (nodes?.some((url) => !/^https?:$/.test(URL.parse(url)?.protocol ?? ""))) {
    throw new RuntimeError("BAD_REQUEST", "--node takes addresses such as http://10.0.0.2:8000.");
  }
  // Kubernetes' client takes half a second to load.
  const source = service
    ? (await import("./endpoint-slices.ts")).endpointSlices(service, options.kubeconfig)
    : async () => nodes ?? [];
  return localScheduler(placer, new PolledDiscovery({ source, placer, access, logger }));
}
