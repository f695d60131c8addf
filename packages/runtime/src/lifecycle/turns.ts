import { takeIfFree } from "../cluster/takeover.ts";
import type { Host } from "../machine/host.ts";
import type { Catalog } from "../snapshots/catalog.ts";
import type { SandboxRecord } from "../store/sandbox-records.ts";
import { checkAllowed, needsMachine, type Operation, sandboxMoved, sandboxNotFound } from "./states.ts";
import type { Transitions } from "./transitions.ts";

export interface TurnParts {
  readonly host: Host;
  readonly transitions: Transitions;
  readonly catalog: Catalog;
}

/** Also finds a sandbox that another server paused. */
export async function recordOf(parts: TurnParts, id: string): Promise<SandboxRecord | undefined> {
  const { host, catalog } = parts;
  const known = host.store.sandboxes.get(id);
  if (known) return known;
  await (host.store.ownership.enabled ? takeIfFree(parts, id) : catalog.findPaused(id));
  return host.store.sandboxes.get(id);
}

/**
 * Runs `work` in the sandbox's turn, if its state allows the operation. `work` gives `undefined` if another server had
 * taken the sandbox, which may have paused it again since. Nothing is done if `signal` aborts before the turn comes.
 */
export function inTurn<T>(
  parts: TurnParts,
  operation: Operation,
  id: string,
  work: (record: SandboxRecord) => Promise<T | undefined> | T,
  signal?: AbortSignal,
): Promise<T> {
  const { host, transitions } = parts;
  const attempt = async (record: SandboxRecord | undefined): Promise<T | undefined> => {
    // To its owner, a shelved sandbox is running.
    if (record?.standing.state !== "paused" || !transitions.residents.isShelved(id)) {
      return work(checkAllowed(operation, id, record));
    }
    if (!needsMachine(operation)) return work(record);
    return (await transitions.resume(record, 0, true)) ? attempt(host.store.sandboxes.get(id)) : undefined;
  };
  return transitions.turns.run(id, async () => {
    host.background.signal.throwIfAborted();
    signal?.throwIfAborted();
    const result = await attempt(await recordOf(parts, id));
    if (result !== undefined) return result;
    const again = await recordOf(parts, id);
    const retried = again && (await attempt(again));
    if (retried !== undefined) return retried;
    // Nodes that are all asked to resume it can take it from each other more than once.
    if (again && host.store.ownership.enabled) throw sandboxMoved(id);
    throw sandboxNotFound(id, "Another server has resumed or killed it.");
  });
}
