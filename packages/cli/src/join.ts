import type { ClusterNode } from "@varve/cluster";
import type { Runtime } from "@varve/runtime";
import { type Command, InvalidArgumentError } from "commander";
import type { Logger } from "pino";
import type { Registry } from "prom-client";
import { collectPair, durationBetween } from "./arguments.ts";
import { accessOf, type ClusterFlags, etcdOf, withClusterOptions } from "./cluster-options.ts";
import { CliError } from "./errors.ts";
import { isEveryAddress, originOf } from "./listener.ts";

export interface NodeFlags extends ClusterFlags {
  readonly host: string;
  readonly tlsCert?: string;
  readonly advertiseUrl?: string;
  readonly nodeName?: string;
  readonly nodeLabel?: Record<string, string>;
  readonly nodeTimeout?: number;
}

function parseOrigin(text: string): string {
  const url = URL.parse(text);
  if (url && /^https?:$/.test(url.protocol) && url.href === `${url.origin}/`) return url.origin;
  throw new InvalidArgumentError("Give an address such as http://10.0.0.2:8000, with no path.");
}

export function withNodeOptions(command: Command): Command {
  return withClusterOptions(command)
    .option(
      "--advertise-url <url>",
      "where gateways and other nodes reach this one (default: --host and --port)",
      parseOrigin,
    )
    .option("--node-name <name>", "what 'varve node' calls it (default: the host's name)")
    .option("--node-label <key=value>", "a label of the node (repeatable)", collectPair)
    .option(
      "--node-timeout <duration>",
      "how long after its last sign of life its running sandboxes are lost (default: 60s)",
      durationBetween("8s", "1d"),
    );
}

interface Server {
  readonly runtime: Runtime;
  readonly apiKey: string;
  readonly logger: Logger;
  readonly registry: Registry;
  disconnect(): void;
}

/** Checks the settings at once, and gives what makes a node of the server. Without `--etcd` it gives nothing. */
export async function planNode(flags: NodeFlags, port: number): Promise<((server: Server) => ClusterNode) | undefined> {
  const etcd = etcdOf(flags);
  if (!etcd) return undefined;
  const { host, advertiseUrl, nodeName: name, nodeLabel: labels, nodeTimeout } = flags;
  if (!advertiseUrl && isEveryAddress(host)) {
    throw new CliError(`With --host ${host}, give --advertise-url: the address at which gateways reach this node.`);
  }
  const url = advertiseUrl ?? originOf(host, port, { tls: Boolean(flags.tlsCert) });
  const settings = { etcd, access: accessOf(flags), url, name, labels, timeoutMs: nodeTimeout && 1000 * nodeTimeout };
  // Before the runtime opens: just after a look at a socket, Node fails to resolve a package that is a link.
  const { ClusterNode } = await import("@varve/cluster");
  return (server) => new ClusterNode({ ...settings, ...server });
}

/** Outside its cluster, a node would serve sandboxes that others may have taken. */
export function checkNotAMember(runtime: Runtime): void {
  if (!runtime.cluster.membership) return;
  throw new CliError("This data directory is a node of a cluster. Give --etcd, or use a new --data-dir.");
}
