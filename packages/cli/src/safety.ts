import { setTimeout } from "node:timers/promises";
import type { Safety } from "./client.ts";
import { CliError } from "./errors.ts";

const POLL_MS = 100;

export const WAIT_HELP =
  "wait until it is safe from power loss and, with a repository off this machine, from node loss";

export function describeSafety(safety: Safety | undefined): string {
  if (!safety) return "";
  const level = safety.nodeLoss ? "node loss" : safety.powerLoss ? "power loss" : "server crash";
  return safety.problem ? `${level} (delayed)` : level;
}

/** Waits until the repository has it, and says once what delays that. */
export async function waitUntilPublished(read: () => Promise<{ safety?: Safety }>): Promise<void> {
  for (let shown: string | undefined; ; await setTimeout(POLL_MS)) {
    const { safety } = await read();
    if (!safety) throw new CliError("It was resumed before its pause was published.");
    if (safety.published)
      return console.error(`Safe from ${safety.nodeLoss ? "power loss and node loss" : "power loss"}.`);
    if (safety.problem && safety.problem !== shown) console.error(`Still waiting. ${safety.problem}`);
    shown = safety.problem ?? shown;
  }
}
