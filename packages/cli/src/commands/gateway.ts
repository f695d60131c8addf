import { once } from "node:events";
import type { Command } from "commander";
import { collectList, durationBetween } from "../arguments.ts";
import { type DiscoveryFlags, schedulerOptionsOf, withDiscoveryOptions } from "../cluster-options.ts";
import { type ListenFlags, printVariables, tlsFilesOf, withListenOptions } from "../listener.ts";
import { type ObserveFlags, withObserveOptions } from "../observe-options.ts";

const DEFAULT_STOP_SECONDS = 10;

interface Flags extends ListenFlags, DiscoveryFlags, ObserveFlags {
  readonly stopTimeout?: number;
}

async function runGateway(flags: Flags): Promise<void> {
  const [{ Gateway }, { openScheduler }, { ApiServer }, { Observer }] = await Promise.all([
    import("@varve/cluster/gateway"),
    import("@varve/cluster/scheduler"),
    import("@varve/e2b-api"),
    import("../observer.ts"),
  ]);
  using observer = await Observer.start("gateway", flags);
  const { logger, registry } = observer;
  const options = schedulerOptionsOf(flags, logger);
  await using server = await ApiServer.listen(flags.host, flags.port, tlsFilesOf(flags));
  await using scheduler = await openScheduler(options);
  const { domain = `localhost:${server.port}`, stopTimeout = DEFAULT_STOP_SECONDS } = flags;
  await using gateway = new Gateway({ scheduler, access: options.access, domain, logger, registry });
  server.handle({ domain, logger }, gateway);
  observer.readyWhen(() => gateway.isReady);
  const signalled = Promise.race([once(process, "SIGTERM"), once(process, "SIGINT")]);
  printVariables("The gateway is ready, and takes any key of the cluster.", flags, server.port);
  await signalled;
  await gateway.finish(1000 * stopTimeout);
}

export function addGatewayCommand(program: Command): void {
  const command = withListenOptions(program.command("gateway").description("serve a cluster's nodes at one address"))
    .option("--scheduler <url>", "use these schedulers, not one of its own (repeatable, or with commas)", collectList)
    .option(
      "--stop-timeout <duration>",
      "how long open requests get to end at SIGTERM (default: 10s)",
      durationBetween("0s", "1d"),
    );
  withObserveOptions(withDiscoveryOptions(command)).action(runGateway);
}
