// The settings that nodes, gateways and schedulers share.
import type { ClusterAccess, EtcdSettings } from "@varve/cluster";
import type { SchedulerOptions } from "@varve/cluster/scheduler";
import { type Command, Option } from "commander";
import type { Logger } from "pino";
import { collectList, textOfFile } from "./arguments.ts";
import { CliError } from "./errors.ts";

export interface ClusterFlags {
  readonly etcd?: string[];
  readonly etcdPrefix?: string;
  readonly etcdCa?: string;
  readonly etcdCert?: string;
  readonly etcdKey?: string;
  readonly etcdUser?: string;
  readonly etcdPasswordFile?: string;
  readonly clusterTokenFile?: string;
  readonly clusterCa?: string;
}

export interface DiscoveryFlags extends ClusterFlags {
  readonly node?: string[];
  readonly nodeService?: string;
  readonly kubeconfig?: string;
  readonly strategy: SchedulerOptions["strategy"];
  readonly scheduler?: string[];
}

export function withClusterOptions(command: Command): Command {
  return command
    .option("--etcd <url>", "the cluster's etcd (repeatable, or with commas)", collectList)
    .option("--etcd-prefix <prefix>", "where in etcd the cluster keeps its records (default: /varve)")
    .option("--etcd-ca <file>", "the PEM authority of etcd's certificate")
    .option("--etcd-cert <file>", "a PEM client certificate for etcd")
    .option("--etcd-key <file>", "its PEM key")
    .option("--etcd-user <name>", "a user of etcd")
    .option("--etcd-password-file <file>", "holds that user's password (default: VARVE_ETCD_PASSWORD)")
    .option(
      "--cluster-token-file <file>",
      "holds the secret that the cluster's parts share (default: VARVE_CLUSTER_TOKEN)",
    )
    .option("--cluster-ca <file>", "the PEM authority of the nodes' and schedulers' certificates");
}

export function withDiscoveryOptions(command: Command): Command {
  return withClusterOptions(command)
    .option("--node <url>", "find the nodes by this list, not by etcd (repeatable, or with commas)", collectList)
    .option(
      "--node-service <[https://]namespace/name[:port]>",
      "find the nodes by a Kubernetes Service's EndpointSlices",
    )
    .option("--kubeconfig <file>", "for --node-service, outside a pod")
    .addOption(
      new Option("--strategy <name>", "how a node is chosen")
        .choices(["weighted", "round-robin", "random"])
        .default("weighted"),
    );
}

/** A secret is never a flag, which every user of the host could read. */
const secretOf = (flag: string, path: string | undefined, variable: string): string | undefined =>
  (textOfFile(flag, path) ?? process.env[variable])?.trim() || undefined;

export function accessOf(flags: ClusterFlags): ClusterAccess {
  const token = secretOf("--cluster-token-file", flags.clusterTokenFile, "VARVE_CLUSTER_TOKEN");
  if (token) return { token, ca: textOfFile("--cluster-ca", flags.clusterCa) };
  throw new CliError(
    "A cluster needs a token. Make one with 'openssl rand -hex 32', and give it to every node, gateway and scheduler in VARVE_CLUSTER_TOKEN or --cluster-token-file.",
  );
}

export function etcdOf(flags: ClusterFlags): EtcdSettings | undefined {
  if (!flags.etcd) return undefined;
  return {
    endpoints: flags.etcd,
    prefix: flags.etcdPrefix,
    ca: textOfFile("--etcd-ca", flags.etcdCa),
    cert: textOfFile("--etcd-cert", flags.etcdCert),
    key: textOfFile("--etcd-key", flags.etcdKey),
    user: flags.etcdUser,
    password: secretOf("--etcd-password-file", flags.etcdPasswordFile, "VARVE_ETCD_PASSWORD"),
  };
}

export function schedulerOptionsOf(flags: DiscoveryFlags, logger: Logger): SchedulerOptions {
  const { node: nodes, nodeService: service, scheduler: remotes, kubeconfig, strategy } = flags;
  // One configuration file may serve nodes and gateways, so etcd gives way to any other source.
  const etcd = nodes || service || remotes ? undefined : etcdOf(flags);
  return { etcd, nodes, service, remotes, kubeconfig, strategy, access: accessOf(flags), logger };
}
