// What sandboxes are. The local records and the repository's documents both hold these shapes.
import { z } from "zod";
import { textMapSchema } from "./content.ts";

/** What a sandbox keeps through every pause, wherever it resumes. */
export const settingsSchema = z.object({
  templateId: z.string(),
  templateName: z.string().optional(),
  metadata: textMapSchema,
  env: textMapSchema,
  accessToken: z.string().optional(),
  trafficToken: z.string().optional(),
  onTimeout: z.enum(["kill", "pause", "pause-disk"]),
  wakeOnTraffic: z.boolean(),
});

export type Settings = z.infer<typeof settingsSchema>;

/** A capture outlives the server once `captured`, a power loss once `synced`, and is in the repository once `published`. */
export type Durability = "captured" | "synced" | "published";
