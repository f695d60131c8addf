import type { Client } from "../client.ts";
import { CliError } from "../errors.ts";

/** The API's limit for one request. */
const IDS_MAX = 100;
/** Measuring wakes a guest, so on a large cluster only the newest are measured. */
const MEASURED_MAX = 1000;

export interface NodeView {
  readonly id: string;
  readonly status: string;
  readonly sandboxCount: number;
  readonly sandboxStartingCount: number;
  readonly sandboxPausedCount: number;
  readonly metrics: {
    readonly cpuCount: number;
    readonly cpuPercent: number;
    readonly memoryUsedBytes: number;
    readonly memoryTotalBytes: number;
    readonly allocatedMemoryBytes: number;
    readonly disks: readonly { readonly usedBytes: number; readonly totalBytes: number }[];
  };
}

type Use = Readonly<Record<"cpuUsedPct" | "memUsed" | "memTotal" | "diskUsed" | "diskTotal", number>>;

export interface SandboxView {
  readonly sandboxID: string;
  readonly templateID: string;
  readonly alias?: string;
  readonly team: string;
  readonly nodeID: string;
  readonly startedAt: string;
  readonly cpuCount: number;
  /** None if its guest has not answered, or was not asked. */
  readonly metrics?: Use;
}

export interface Look {
  /** None for a key that is not an admin's. */
  readonly nodes?: readonly NodeView[];
  /** Those that did not answer, whose sandboxes are missing too. */
  readonly silentNodes: readonly string[];
  readonly sandboxes: readonly SandboxView[];
}

async function nodesOf(client: Client): Promise<NodeView[] | undefined> {
  try {
    return await client.call("GET", "/nodes");
  } catch (error) {
    if (error instanceof CliError && error.status === 403) return undefined;
    throw error;
  }
}

async function sandboxesOf(client: Client): Promise<{ sandboxes: SandboxView[]; silentNodes: string[] }> {
  const { items: running, missingNodes: silentNodes } = await client.gather<SandboxView>("/sandboxes");
  const ids = running.slice(0, MEASURED_MAX).map(({ sandboxID }) => sandboxID);
  const uses: Record<string, Use> = {};
  for (let start = 0; start < ids.length; start += IDS_MAX) {
    const path = `/sandboxes/metrics?sandbox_ids=${ids.slice(start, start + IDS_MAX).join(",")}`;
    Object.assign(uses, (await client.call<{ sandboxes: Record<string, Use> }>("GET", path)).sandboxes);
  }
  return { sandboxes: running.map((sandbox) => ({ ...sandbox, metrics: uses[sandbox.sandboxID] })), silentNodes };
}

const MEASURES = { cpu: "cpuUsedPct", memory: "memUsed", disk: "diskUsed" } as const;

/** It asks only what a gateway answers too. */
export async function look(client: Client, sort: keyof typeof MEASURES): Promise<Look> {
  const [nodes, { sandboxes, silentNodes }] = await Promise.all([nodesOf(client), sandboxesOf(client)]);
  const weight = ({ metrics }: SandboxView): number => metrics?.[MEASURES[sort]] ?? -1;
  return { nodes, silentNodes, sandboxes: sandboxes.sort((a, b) => weight(b) - weight(a)) };
}
