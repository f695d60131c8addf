import { isIPv6 } from "node:net";
import { resolve } from "node:path";
import { ApiServer, httpExtension } from "@varve/e2b-api";
import { type NetworkSettings, Runtime, type VmmChoice } from "@varve/runtime";
import { generateKey, keyFileOf, keyFromEnvironment, storedKey } from "./api-key.ts";
import { type ExpiryFlags, expiryOf } from "./commands/storage.ts";
import { CliError } from "./errors.ts";
import { checkNotAMember, type NodeFlags, planNode } from "./join.ts";
import { createLogger } from "./logger.ts";

export interface ServeFlags extends ExpiryFlags, NodeFlags {
  readonly dataDir: string;
  readonly port: number;
  readonly host: string;
  readonly domain?: string;
  readonly tlsCert?: string;
  readonly tlsKey?: string;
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

const shellQuoted = (text: string): string =>
  /^[\w/.:@%+=-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`;

/** Only a terminal sees the key itself. Anything else may be a log. */
function keyExpression(key: string, dataDirectory: string): string {
  if (keyFromEnvironment()) return '"$VARVE_API_KEY"';
  return process.stdout.isTTY ? shellQuoted(key) : `"$(cat ${shellQuoted(keyFileOf(resolve(dataDirectory)))})"`;
}

/** With TLS it is a name that a wildcard certificate covers. */
function urlOf(flags: ServeFlags, port: number): string {
  if (flags.tlsCert) return flags.domain ? `https://api.${flags.domain}` : `https://localhost:${port}`;
  const host = ["0.0.0.0", "::"].includes(flags.host) ? "127.0.0.1" : flags.host;
  return `http://${isIPv6(host) ? `[${host}]` : host}:${port}`;
}

function tlsFilesOf({
  tlsCert: certificate,
  tlsKey: key,
}: ServeFlags): { certificate: string; key: string } | undefined {
  if (certificate && key) return { certificate, key };
  if (certificate === undefined && key === undefined) return undefined;
  throw new CliError("Give both --tls-cert and --tls-key, or neither.");
}

function printVariables(flags: ServeFlags, port: number, key: string): void {
  const url = shellQuoted(urlOf(flags, port));
  const variables = {
    E2B_API_URL: url,
    E2B_SANDBOX_URL: url,
    E2B_VOLUME_API_URL: url,
    E2B_DOMAIN: shellQuoted(flags.domain ?? `localhost:${port}`),
    E2B_API_KEY: keyExpression(key, flags.dataDir),
    VARVE_URL: url,
    VARVE_API_KEY: '"$E2B_API_KEY"',
  };
  const lines = Object.entries(variables).map(([name, value]) => `export ${name}=${value}`);
  console.log(["# Varve is ready. For the E2B SDKs and the varve command:", ...lines].join("\n"));
}

/** Runs until SIGTERM or SIGINT, which leave the sandboxes running for the next start. */
export async function serve(flags: ServeFlags): Promise<void> {
  const logger = createLogger();
  const givenKey = keyFromEnvironment();
  const signalled = Promise.withResolvers<false>();
  // A second signal ends the process at once, which is as safe as any crash.
  for (const signal of ["SIGTERM", "SIGINT"]) process.once(signal, () => signalled.resolve(false));

  await using server = await ApiServer.listen(flags.host, flags.port, tlsFilesOf(flags));
  const makeNode = planNode(flags, server.port);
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
    network: {
      mode: flags.network,
      range: flags.networkRange,
      allow: flags.networkAllow,
      deny: flags.networkDeny,
      dns: flags.networkDns,
    },
    extension: flags.extensionUrl === undefined ? undefined : httpExtension(flags.extensionUrl),
    bootArgumentPrefixes: flags.allowBootArg,
    workspaces: flags.workspace,
    clustered: makeNode !== undefined,
    logger,
  });
  logger.info(`Guests run in ${runtime.vmmSummary}`);
  logger.info(runtime.networkSummary);
  const apiKey = givenKey ?? storedKey(flags.dataDir) ?? generateKey(flags.dataDir);
  await using node = await makeNode?.({ runtime, apiKey, logger, disconnect: () => server.disconnect() });
  if (!node) checkNotAMember(runtime);
  const prepare = async (): Promise<true> => {
    await node?.join();
    await runtime.prepareBase();
    return true;
  };
  if (await Promise.race([prepare(), signalled.promise])) {
    await server.serve({
      runtime,
      apiKey,
      domain: flags.domain,
      logger,
      keys: node?.keys,
      front: node?.front,
      cluster: node?.link,
    });
    await node?.accept();
    printVariables(flags, server.port, apiKey);
    await signalled.promise;
  }
  const running = runtime.sandboxes.list({ state: "running" }).length;
  if (running > 0) logger.info(`${running} running sandboxes are left for the next start. 'varve stop' pauses them.`);
}
