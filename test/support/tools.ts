// The servers and programs that set-up installs from conda-forge.
import type { ChildProcess } from "node:child_process";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";

const START_MS = 60_000;

export const tool = (name: string): string => join(process.env.VARVE_CACHE_DIR ?? "", "tools/bin", name);

/** Says why tests that need these cannot run, if they cannot. In CI that is a failure. */
export function whyMissing(...names: string[]): string | undefined {
  const missing = names.find((name) => !existsSync(tool(name)));
  const reason = missing && `${missing} is missing. Install micromamba, and run 'npm test' again.`;
  if (reason && process.env.CI === "true") throw new Error(reason);
  return reason;
}

export async function untilHealthy(server: ChildProcess, url: string): Promise<void> {
  for (
    const deadline = Date.now() + START_MS;
    server.exitCode === null && Date.now() < deadline;
    await setTimeout(25)
  ) {
    if ((await fetch(url).catch(() => undefined))?.ok) return;
  }
  throw new Error(`${server.spawnfile} did not start.`);
}
