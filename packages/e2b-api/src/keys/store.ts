import type { Quota } from "@varve/runtime";
import { z } from "zod";
import { teamName } from "./caller.ts";

const limit = z.int().min(0).optional();

export const quotaSchema = z.object({ sandboxes: limit, cpuCount: limit, memoryMiB: limit });

export const keyRecordSchema = z.object({
  id: z.string(),
  /** SHA-256, in hex. A key is 160 random bits, so a slow hash would add nothing. */
  digest: z.hash("sha256"),
  /** The key's last characters, by which a person knows it. */
  suffix: z.string(),
  name: z.string(),
  team: teamName,
  admin: z.boolean(),
  createdAt: z.int(),
});

export type KeyRecord = z.infer<typeof keyRecordSchema>;

/** Every request reads it, so reads come from memory. A change resolves once it is durable, and shows from then on. */
export interface KeyStore {
  /** By ID. */
  readonly keys: ReadonlyMap<string, KeyRecord>;
  /** By team. */
  readonly quotas: ReadonlyMap<string, Quota>;
  /** For a store that others write too: reads a key that may have been made a moment ago. */
  catchUp?(id: string): Promise<void>;
  /** `undefined` deletes. */
  setKey(id: string, record: KeyRecord | undefined): Promise<void>;
  /** `change` is given the quota as every earlier change has left it. */
  changeQuota(team: string, change: (before: Quota) => Quota): Promise<void>;
}
