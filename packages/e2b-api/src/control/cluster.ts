// What the routes of a node need of its cluster.
import { z } from "zod";

export const clusterNodeSchema = z
  .object({
    nodeID: z.string(),
    name: z.string(),
    status: z.enum(["ready", "draining", "drained", "unreachable", "fenced"]),
    url: z.string().optional(),
    labels: z.record(z.string(), z.string()),
    vmm: z.string().optional(),
    sandboxes: z.object({ running: z.int(), starting: z.int(), paused: z.int() }).optional(),
    memory: z.object({ totalBytes: z.number(), availableBytes: z.number() }).optional(),
    problem: z.string().optional().describe("Why its drain is not getting on"),
  })
  .meta({ id: "ClusterNode" });

export type ClusterNode = z.infer<typeof clusterNodeSchema>;

/** Gives each of a team's idempotency keys to one node. */
export interface RequestClaims {
  /** Fails with `SANDBOX_MOVED` if another node must answer. */
  claim(slot: string): Promise<void>;
  /** From now on a repeat follows the sandbox. Like `release`, it never fails. */
  complete(slot: string, sandboxId: string): Promise<void>;
  release(slot: string): Promise<void>;
}

export interface ClusterLink {
  readonly requests: RequestClaims;
  isToken(given: unknown): boolean;
  /** Of this node. */
  isDraining(): boolean;
  nodes(): Promise<ClusterNode[]>;
  setDraining(node: ClusterNode, draining: boolean): Promise<void>;
}
