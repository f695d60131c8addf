import { setTimeout } from "node:timers/promises";
import { codeOf } from "@varve/native/portable";
import { within } from "../async/settle.ts";
import type { Content } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import type { Host } from "../machine/host.ts";
import { launch } from "../machine/launch.ts";
import type { Machine } from "../machine/machine.ts";
import type { NetworkLink } from "../network/link.ts";

/** An image's own programs run in these waits, and may never end. */
const ANSWER_MS = 180_000;
const ADMISSION_RETRY_MS = 1000;
const ADMISSION_MS_MAX = 3600_000;

/** `allowedMs` is what the work may take by its own limit, which only an honest guest keeps. */
export function answered<T>(work: Promise<T>, signal: AbortSignal, allowedMs = 0): Promise<T> {
  const silent = (): Error => new RuntimeError("VM_FAILED", "The image's guest stopped answering.");
  return within(allowedMs + ANSWER_MS, work, silent, signal);
}

/** A build waits up to an hour for room on a full node, where a sandbox would be refused. */
export async function launchForBuild(host: Host, content: Content, signal: AbortSignal): Promise<Machine> {
  const prepare = async (link: NetworkLink): Promise<string[]> => {
    // What is restored is a trial, in which the start command must not reach the outside a second time.
    if (!content.memory) await link.apply({});
    return [];
  };
  const endsAt = Date.now() + ADMISSION_MS_MAX;
  for (;;) {
    signal.throwIfAborted();
    try {
      return await launch(host, content, { prepare });
    } catch (error) {
      if (codeOf(error) !== "NODE_FULL" || Date.now() > endsAt) throw error;
      await setTimeout(ADMISSION_RETRY_MS, undefined, { signal });
    }
  }
}
