// What sandboxes are. The local records and the repository's documents both hold these shapes.
import { z } from "zod";
import { textMapSchema } from "./content.ts";
import { bandwidthSchema, networkPolicySchema, resolvedNamesSchema } from "./network/policy.ts";

/** What a sandbox keeps through every pause, wherever it resumes. */
export const settingsSchema = z.object({
  templateId: z.string(),
  templateName: z.string().optional(),
  team: z.string(),
  metadata: textMapSchema,
  env: textMapSchema,
  accessToken: z.string().optional(),
  trafficToken: z.string().optional(),
  onTimeout: z.enum(["kill", "pause", "pause-disk"]),
  wakeOnTraffic: z.boolean(),
  /** In a cluster: whether another node carries on from its last published pause or snapshot. By default it is lost. */
  onNodeLoss: z.enum(["lose", "restore"]).optional(),
  /** It is killed once a pause has lasted this long. */
  retentionMs: z.int().optional(),
  network: networkPolicySchema.optional(),
  bandwidth: bandwidthSchema.optional(),
  resolvedNames: resolvedNamesSchema.optional(),
  diskLimits: z.object({ bytesPerSecond: z.int().optional(), operationsPerSecond: z.int().optional() }).optional(),
  /** The proxy sends this as the Host header, and speaks TLS to those ports. */
  maskRequestHost: z.string().optional(),
  httpsPorts: z.array(z.int()).readonly().optional(),
  extensionParams: z.record(z.string(), z.unknown()).optional(),
  bootArguments: z.array(z.string()).optional(),
  /** The request that made it, so that a repeat makes no second one. */
  request: z.object({ key: z.string(), digest: z.string() }).optional(),
});

export type Settings = z.infer<typeof settingsSchema>;

/** A capture outlives the server once `captured`, a power loss once `synced`, and is in the repository once `published`. */
export type Durability = "captured" | "synced" | "published";
