import { once } from "node:events";
import type { Command } from "commander";
import { integerBetween, textOfFile } from "../arguments.ts";
import { type DiscoveryFlags, schedulerOptionsOf, withDiscoveryOptions } from "../cluster-options.ts";
import { CliError } from "../errors.ts";
import { originOf, parseHost } from "../listener.ts";
import { type ObserveFlags, withObserveOptions } from "../observe-options.ts";

interface Flags extends DiscoveryFlags, ObserveFlags {
  readonly host: string;
  readonly port: number;
  readonly tlsCert?: string;
  readonly tlsKey?: string;
}

async function runScheduler(flags: Flags): Promise<void> {
  const [{ openScheduler, serveScheduler, withMetrics }, { Observer }] = await Promise.all([
    import("@varve/cluster/scheduler"),
    import("../observer.ts"),
  ]);
  using observer = await Observer.start("scheduler", flags);
  const [cert, key] = [textOfFile("--tls-cert", flags.tlsCert), textOfFile("--tls-key", flags.tlsKey)];
  if (!cert !== !key) throw new CliError("Give both --tls-cert and --tls-key, or neither.");
  const tls = cert && key ? { cert, key } : undefined;
  const options = schedulerOptionsOf(flags, observer.logger);
  await using unmeasured = await openScheduler(options);
  const scheduler = withMetrics(unmeasured, observer.registry);
  await using server = await serveScheduler({ ...options, scheduler, host: flags.host, port: flags.port, tls });
  observer.readyWhen(() =>
    unmeasured.listNodes().then(
      () => true,
      () => false,
    ),
  );
  const url = originOf(flags.host, server.port, { tls: tls !== undefined });
  console.log(`# The scheduler is ready. For gateways:\nexport VARVE_SCHEDULER=${url}`);
  await Promise.race([once(process, "SIGTERM"), once(process, "SIGINT")]);
}

export function addSchedulerCommand(program: Command): void {
  const command = program
    .command("scheduler")
    .description("run a cluster's scheduler apart from its gateways")
    .option("--port <port>", "the port of its gRPC service, or 0 for any free one", integerBetween(0, 65_535), 9090)
    .option("--host <address>", "the address to listen on", parseHost, "127.0.0.1")
    .option("--tls-cert <file>", "speak TLS, with this PEM certificate and chain")
    .option("--tls-key <file>", "its PEM key");
  withObserveOptions(withDiscoveryOptions(command)).action(runScheduler);
}
