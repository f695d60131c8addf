import type { MemoryReport } from "./density/capacity.ts";
import type { Transitions } from "./lifecycle/transitions.ts";
import type { Host } from "./machine/host.ts";

export interface NodeInfo {
  /** The data directory's, for as long as it exists. */
  readonly id: string;
  /** New at each start of the server, as are the counts of creates. */
  readonly instanceId: string;
  readonly startedAt: number;
  readonly dataDirectory: string;
  readonly running: number;
  readonly starting: number;
  readonly paused: number;
  readonly createSuccesses: number;
  readonly createFails: number;
  /** Of the running sandboxes. */
  readonly allocated: { readonly cpuCount: number; readonly memoryMiB: number };
  readonly memory: MemoryReport;
}

export function describeNode(
  { store, capacity }: Host,
  { residents, counts }: Transitions,
): Omit<NodeInfo, "instanceId" | "startedAt"> {
  const contents = residents.entries().map(([, machine]) => machine.content);
  const sum = (key: "cpuCount" | "memoryMiB"): number => contents.reduce((total, content) => total + content[key], 0);
  return {
    ...counts,
    id: store.repository.serverId,
    dataDirectory: store.directory.root,
    running: contents.length,
    paused: store.sandboxes.count({ state: "paused" }),
    allocated: { cpuCount: sum("cpuCount"), memoryMiB: sum("memoryMiB") },
    memory: capacity.report(),
  };
}
