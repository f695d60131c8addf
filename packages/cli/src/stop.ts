import { setTimeout } from "node:timers/promises";
import { Runtime, type VmmChoice } from "@varve/runtime";
import { codeOf } from "@varve/runtime/internal";
import { CliError } from "./errors.ts";
import { createLogger } from "./logger.ts";

const POLL_MS = 50;
/** A server that is killed loses nothing, so it is not waited for long. */
const QUICKLY = { first: "SIGTERM", graceMs: 60_000 } as const;
/** Only the server is in touch with its cluster, so at this signal a node pauses and publishes before it ends. */
const PUBLISHING = { first: "SIGUSR2", graceMs: 15 * 60_000 } as const;

async function endServer(dataDirectory: string, { first, graceMs }: typeof QUICKLY | typeof PUBLISHING): Promise<void> {
  const startedAt = Date.now();
  for (let signalled = ""; ; await setTimeout(POLL_MS)) {
    const pid = Runtime.serverOf(dataDirectory);
    if (pid === undefined) return;
    const signal = Date.now() - startedAt < graceMs ? first : "SIGKILL";
    // A server that has just taken the lock has not yet written its number.
    if (!(pid > 1) || signalled === `${signal} ${pid}`) continue;
    signalled = `${signal} ${pid}`;
    try {
      process.kill(pid, signal);
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code !== "ESRCH") throw error;
    }
  }
}

export interface StopFlags {
  readonly dataDir: string;
  readonly vmm: VmmChoice;
  readonly wait?: boolean;
}

/** Says what became of the sandboxes of a cluster's node, of which its server had left `paused` running. */
async function leave(runtime: Runtime, paused: number, { wait }: StopFlags): Promise<string> {
  const risk =
    "The cluster gives up what it has not heard of, unless this node starts again within its --node-timeout.";
  if (!wait) return `Sandboxes paused: ${paused}. ${risk}`;
  try {
    await runtime.publishAll();
    if (paused === 0) return "Any node can resume its sandboxes.";
  } catch (error) {
    if (codeOf(error) !== "CLUSTER_UNAVAILABLE") throw error;
  }
  throw new CliError(`The sandboxes are paused, but the server was not running or could not tell etcd. ${risk}`);
}

/** Ends the server, takes its place for long enough to pause its sandboxes, and leaves nothing running. */
export async function stop(flags: StopFlags): Promise<void> {
  await endServer(flags.dataDir, flags.wait ? PUBLISHING : QUICKLY);
  let outcome: string;
  {
    await using runtime = await Runtime.open({
      dataDirectory: flags.dataDir,
      vmm: flags.vmm,
      poolSize: 0,
      logger: createLogger("warn"),
    });
    const paused = await runtime.pauseAll();
    outcome = `Sandboxes paused: ${paused}.`;
    if (runtime.cluster.membership) outcome = await leave(runtime, paused, flags);
    else if (flags.wait) await runtime.publishAll();
  }
  console.log(`Stopped. ${outcome}`);
}
