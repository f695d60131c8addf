// What a cluster keeps in etcd. Each value is JSON with the format's version in `v`.
import { vmmIdentitySchema } from "@varve/runtime/internal";
import { z } from "zod";

export const FORMAT_VERSION = 1;

/** The keys under one prefix, and what each holds. */
export interface Folder<T> {
  readonly prefix: string;
  readonly schema: z.ZodType<T>;
}

export const folder = <T>(name: string, schema: z.ZodType<T>): Folder<T> => ({ prefix: `${name}/`, schema });

export const nodeSchema = z.object({
  /** Its data directory's. */
  id: z.string(),
  name: z.string(),
  /** Where gateways and other nodes reach it. */
  url: z.string(),
  labels: z.record(z.string(), z.string()),
  vmm: vmmIdentitySchema,
  draining: z.boolean(),
});

export type NodeRecord = z.infer<typeof nodeSchema>;

export const loadSchema = z.object({
  totalBytes: z.number(),
  availableBytes: z.number(),
  /** The nominal sizes of all VMs, and their limit. */
  committedBytes: z.number(),
  commitLimitBytes: z.number(),
  running: z.int(),
  starting: z.int(),
  paused: z.int(),
});

export type Load = z.infer<typeof loadSchema>;

/** What a start asks of a node. */
export const needsSchema = z.object({
  memoryMiB: z.int(),
  /** What saved its memory. Without it the start is a boot, which any node can do. */
  vmm: vmmIdentitySchema.optional(),
  layers: z.array(z.object({ digest: z.string(), size: z.number() })),
});

export type Needs = z.infer<typeof needsSchema>;

export const bindingSchema = z.object({
  node: z.string(),
  team: z.string(),
  state: z.enum(["running", "paused", "lost"]),
  /** Paused: its pause, once that is published. Any node may then take the sandbox. */
  pause: z.string().optional(),
  /** An earlier published pause, which is what remains if the node dies. */
  fallback: z.string().optional(),
  /** Its node paused it unasked, so to its owner it runs until this time. */
  shelvedUntil: z.int().optional(),
  /** It asked to be restored if its node dies, and this is its deadline. */
  restoreUntil: z.int().optional(),
  /** Lost: why. */
  reason: z.string().optional(),
});

export type Binding = z.infer<typeof bindingSchema>;

const memberSchema = z.object({
  epoch: z.string(),
  name: z.string(),
  timeoutMs: z.int(),
  fenced: z.boolean(),
  /** It gave up its lease, so the time that the lease would have lasted is still due to it. */
  left: z.boolean().optional(),
});

export type Member = z.infer<typeof memberSchema>;

/** By node, under its lease. */
export const NODES = folder("nodes", nodeSchema);
export const LOADS = folder("loads", loadSchema);
/** Apart from the load, as it is larger and changes less often. */
export const LAYERS = folder("layers", z.object({ summary: z.string() }));
/** By node, from its joining until it is cleared away. Every write of a node's depends on this key being unchanged. */
export const MEMBERS = folder("members", memberSchema);
/** By sandbox. */
export const BINDINGS = folder("sandboxes", bindingSchema);
/** The same by `NODE/SANDBOX`, written in the same transactions. */
export const OWNED = folder("owned", bindingSchema);
/** By dead node, under the lease of the one that is clearing it away. */
export const CLEARING = folder("clearing", z.object({ node: z.string() }));
/** By `TEAM/NODE`, for teams that have a quota. */
export const USES = folder("uses", z.object({ sandboxes: z.int(), cpuCount: z.int(), memoryMiB: z.int() }));
/** The one key `identity`, which the first node writes. */
export const CLUSTER = folder("cluster", z.object({ id: z.string(), repository: z.string() }));
