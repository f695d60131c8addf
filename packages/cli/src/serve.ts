import { resolve } from "node:path";
import { ApiServer, httpExtension } from "@varve/e2b-api";
import { type NetworkSettings, Runtime, type VmmChoice } from "@varve/runtime";
import { messageOf } from "@varve/runtime/internal";
import { generateKey, keyFileOf, keyFromEnvironment, keyFromFile, storedKey } from "./api-key.ts";
import { type ExpiryFlags, expiryOf } from "./commands/storage.ts";
import { networkOf } from "./config/checks.ts";
import { checkNotAMember, type NodeFlags, planNode } from "./join.ts";
import { type ListenFlags, printVariables, shellQuoted, tlsFilesOf } from "./listener.ts";
import type { ObserveFlags } from "./observe-options.ts";
import { Observer } from "./observer.ts";
import { takeNotifier } from "./systemd/notify.ts";

export interface ServeFlags extends ObserveFlags, ExpiryFlags, ListenFlags, NodeFlags {
  readonly dataDir: string;
  readonly apiKeyFile?: string;
  readonly extensionUrl?: string;
  readonly repository?: string;
  readonly cacheSize?: number;
  readonly poolSize?: number;
  readonly poolMemory?: number;
  readonly kernel?: string;
  readonly vmm: VmmChoice;
  readonly memoryLimit?: number;
  readonly overcommit?: number;
  readonly admissionWait?: number;
  readonly network: NetworkSettings["mode"];
  readonly networkRange?: string;
  readonly networkAllow?: string[];
  readonly networkDeny?: string[];
  readonly networkDns?: string[];
  readonly allowBootArg?: string[];
  readonly workspace?: string[];
}

/** Only a terminal sees the key itself. Anything else may be a log. */
function keyExpression(key: string, { apiKeyFile, dataDir }: ServeFlags): string {
  if (!apiKeyFile && keyFromEnvironment()) return '"$VARVE_API_KEY"';
  if (process.stdout.isTTY) return shellQuoted(key);
  // Whoever needed sudo to start the server needs it to read the key.
  const cat = process.env.SUDO_USER ? "sudo cat" : "cat";
  return `"$(${cat} ${shellQuoted(resolve(apiKeyFile ?? keyFileOf(dataDir)))})"`;
}

/** Runs until SIGTERM or SIGINT, which leave the sandboxes running for the next start. */
export async function serve(flags: ServeFlags): Promise<void> {
  const notifyReady = takeNotifier();
  using observer = await Observer.start("server", flags);
  const { logger, registry } = observer;
  const givenKey = flags.apiKeyFile ? keyFromFile(flags.apiKeyFile) : keyFromEnvironment();
  const signalled = Promise.withResolvers<string>();
  // A second signal ends the process at once, which is as safe as any crash.
  for (const signal of ["SIGTERM", "SIGINT", "SIGUSR2"]) process.once(signal, () => signalled.resolve(signal));

  await using server = await ApiServer.listen(flags.host, flags.port, tlsFilesOf(flags));
  const makeNode = await planNode(flags, server.port);
  await using runtime = await Runtime.open({
    dataDirectory: flags.dataDir,
    repository: flags.repository,
    kernelDirectory: flags.kernel,
    cacheBytes: flags.cacheSize,
    poolSize: flags.poolSize,
    poolMemoryBytes: flags.poolMemory,
    expiry: expiryOf(flags),
    vmm: flags.vmm,
    memoryLimitBytes: flags.memoryLimit,
    overcommit: flags.overcommit,
    admissionWaitMs: flags.admissionWait && 1000 * flags.admissionWait,
    network: networkOf(flags),
    extension: flags.extensionUrl === undefined ? undefined : httpExtension(flags.extensionUrl),
    bootArgumentPrefixes: flags.allowBootArg,
    workspaces: flags.workspace,
    clustered: makeNode !== undefined,
    logger,
    registry,
  });
  logger.info(`Guests run in ${runtime.vmmSummary}`);
  logger.info(runtime.networkSummary);
  const apiKey = givenKey ?? storedKey(flags.dataDir) ?? generateKey(flags.dataDir);
  await using node = makeNode?.({ runtime, apiKey, logger, registry, disconnect: () => server.disconnect() });
  if (!node) checkNotAMember(runtime);
  const prepare = async (): Promise<true> => {
    await node?.join();
    await runtime.prepareBase();
    return true;
  };
  if ((await Promise.race([prepare(), signalled.promise])) === true) {
    await server.serve({
      runtime,
      apiKey,
      domain: flags.domain,
      logger,
      registry,
      keys: node?.keys,
      front: node?.front,
      cluster: node?.link,
    });
    await node?.accept();
    observer.readyWhen(() => node?.mayAnswer ?? true);
    printVariables("Varve is ready.", flags, server.port, keyExpression(apiKey, flags));
    await notifyReady();
    const signal = await signalled.promise;
    observer.readyWhen(() => false);
    // From 'varve stop --wait', which pauses the sandboxes of any other server itself.
    if (signal === "SIGUSR2") await node?.leave().catch((error) => logger.error(messageOf(error)));
  }
  const running = runtime.sandboxes.list({ state: "running" }).length;
  if (running > 0) logger.info(`${running} running sandboxes are left for the next start. 'varve stop' pauses them.`);
}
