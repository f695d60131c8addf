import { setTimeout } from "node:timers/promises";
import { Runtime, type VmmChoice } from "@varve/runtime";
import { createLogger } from "./logger.ts";

const POLL_MS = 50;
/** A server that is killed loses nothing, so it is not waited for long. */
const GRACE_MS = 60_000;

async function endServer(dataDirectory: string): Promise<void> {
  const startedAt = Date.now();
  for (let signalled = ""; ; await setTimeout(POLL_MS)) {
    const pid = Runtime.serverOf(dataDirectory);
    if (pid === undefined) return;
    const signal = Date.now() - startedAt < GRACE_MS ? "SIGTERM" : "SIGKILL";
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

/** Ends the server, takes its place for long enough to pause its sandboxes, and leaves nothing running. */
export async function stop(flags: StopFlags): Promise<void> {
  await endServer(flags.dataDir);
  let paused: number;
  {
    await using runtime = await Runtime.open({
      dataDirectory: flags.dataDir,
      vmm: flags.vmm,
      poolSize: 0,
      logger: createLogger(),
    });
    paused = await runtime.pauseAll();
    if (flags.wait) await runtime.publishAll();
  }
  console.log(`Stopped. Sandboxes paused: ${paused}.`);
}
