import type { Command } from "commander";
import { keyFromEnvironment, keyFromFile } from "../api-key.ts";
import { collectList, durationBetween, textOfFile } from "../arguments.ts";
import { DEFAULT_URL, parseUrl } from "../credentials.ts";
import { CliError } from "../errors.ts";
import { type ObserveFlags, withObserveOptions } from "../observe-options.ts";

const DEFAULT_LABEL_DOMAIN = "sandbox.users.io";

interface Flags extends ObserveFlags {
  readonly url: string;
  readonly apiKeyFile?: string;
  readonly caFile?: string;
  readonly kubeconfig?: string;
  readonly leaseNamespace?: string;
  readonly leaseSeconds: number;
  readonly resyncSeconds: number;
  readonly labelDomain?: string[];
}

async function control(flags: Flags): Promise<void> {
  const stop = new AbortController();
  for (const signal of ["SIGTERM", "SIGINT"]) process.once(signal, () => stop.abort());
  const url = parseUrl(flags.url, "--url");
  const key = flags.apiKeyFile ? keyFromFile(flags.apiKeyFile) : keyFromEnvironment();
  if (!key) throw new CliError("Give an admin key in VARVE_API_KEY or --api-key-file: 'varve key create --admin'.");
  const ca = textOfFile("--ca-file", flags.caFile);
  const [{ runController }, { Observer }] = await Promise.all([import("@varve/kube"), import("../observer.ts")]);
  using observer = await Observer.start("controller", flags);
  await runController({
    varve: { url, key, ca: ca ? [ca] : undefined },
    kubeconfig: flags.kubeconfig,
    leaseNamespace: flags.leaseNamespace,
    leaseDurationMs: 1000 * flags.leaseSeconds,
    resyncMs: 1000 * flags.resyncSeconds,
    labelDomains: flags.labelDomain ?? [DEFAULT_LABEL_DOMAIN],
    logger: observer.logger,
    registry: observer.registry,
    signal: stop.signal,
    onReady: () => observer.readyWhen(() => true),
  });
}

export function addControllerCommand(program: Command): void {
  const command = program
    .command("controller")
    .description("run a Kubernetes cluster's sandboxes, pools and claims")
    .option("--url <url>", "a server or a gateway", DEFAULT_URL)
    .option("--api-key-file <file>", "holds an admin key, unless VARVE_API_KEY does")
    .option("--ca-file <file>", "the PEM certificate that it is checked against")
    .option("--kubeconfig <file>", "the cluster (default: that of the pod)")
    .option("--lease-namespace <name>", "where controllers elect their leader (default: the context's)")
    .option("--lease-seconds <duration>", "how long a silent leader keeps its place", durationBetween("2s", "1h"), 15)
    .option("--resync-seconds <duration>", "how often each sandbox is checked", durationBetween("1s", "1h"), 15)
    .option(
      "--label-domain <domain>",
      `one that claims may put labels in (default: ${DEFAULT_LABEL_DOMAIN})`,
      collectList,
    );
  withObserveOptions(command).action(control);
}
