// The repository's keys and documents. No object but a `used/`, `images/` or `build-logs/` one is ever rewritten, so a
// deletion cannot destroy another server's later write.
import { z } from "zod";
import { contentSchema } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import { settingsSchema } from "../model.ts";
import { detailsSchema } from "../snapshots/details.ts";
import { logEntrySchema } from "../store/logs.ts";

export const REPOSITORY_VERSION = 1;

const version = z.literal(REPOSITORY_VERSION);
const digest = z.string().regex(/^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})$/);

export const publishedBlobSchema = z.object({
  digest,
  size: z.int().min(0),
  /** The seal of its chunks' digests, without which no peer is asked for it. */
  chunks: z.string().optional(),
  /** A layer of an overlaybd image stays in its registry. */
  origin: z.object({ registry: z.string(), repository: z.string(), plainHttp: z.boolean().optional() }).optional(),
});

export type PublishedBlob = z.infer<typeof publishedBlobSchema>;

export const headerSchema = z.object({ version, id: z.string() });

export const snapshotDocumentSchema = z.object({
  version,
  kind: z.enum(["template", "snapshot"]),
  createdAt: z.number(),
  sandboxId: z.string().optional(),
  /** Says what a template was made from, so that making it again can be skipped. */
  recipe: z.string().optional(),
  team: z.string().optional(),
  details: detailsSchema.optional(),
  content: contentSchema(publishedBlobSchema),
});

export const pausedDocumentSchema = z.object({
  version,
  createdAt: z.number(),
  startedAt: z.number(),
  settings: settingsSchema,
  content: contentSchema(publishedBlobSchema),
  /** The end of the sandbox's log, which is not worth refusing a pause for. */
  log: z.array(logEntrySchema).optional().catch(undefined),
});

export const imageDocumentSchema = z.object({ version, layer: publishedBlobSchema });

export const sweepDocumentSchema = z.object({ version, endsAt: z.number(), digests: z.array(digest) });

export type SnapshotDocument = z.infer<typeof snapshotDocumentSchema>;
export type PausedDocument = z.infer<typeof pausedDocumentSchema>;

export interface Binding {
  readonly name: string;
  /** Of a name's bindings, the latest holds. */
  readonly boundAt: number;
  readonly snapshotId: string;
}

/** A name has no `+` or `=` of its own. */
const nameFolder = (name: string): string => `names/${name.replace("/", "+").replace(":", "=")}/`;

export const keys = {
  header: "repository.json",
  blob: (digest: string): string => `blobs/${digest.replace(":", "/")}`,
  snapshot: (id: string): string => `snapshots/${id}`,
  nameFolder,
  binding: ({ name, boundAt, snapshotId }: Binding): string => `${nameFolder(name)}${boundAt}-${snapshotId}`,
  pausedFolder: (sandboxId: string): string => `paused/${sandboxId}/`,
  paused: (sandboxId: string, snapshotId: string): string => `paused/${sandboxId}/${snapshotId}`,
  claim: (snapshotId: string): string => `claims/${snapshotId}`,
  image: (key: string): string => `images/${key}`,
  buildLog: (id: string): string => `build-logs/${id}`,
  used: (snapshotId: string): string => `used/${snapshotId}`,
  hold: (serverId: string, digest: string, holder: string): string =>
    `holds/${serverId}/${digest.replace(":", "-")}.${holder}`,
  volumeId: (id: string): string => `volume-ids/${id}`,
  volumeFolder: (team: string, name: string): string => `volumes/${team}/${name}/`,
  /** Padded, so that a listing in pages meets a later version after an earlier one. */
  volume: (team: string, name: string, sequence: number): string =>
    `volumes/${team}/${name}/${`${sequence}`.padStart(12, "0")}`,
  sweep: (id: string): string => `sweeps/${id}`,
};

export const lastPart = (key: string): string => key.slice(key.lastIndexOf("/") + 1);

export const digestOfBlobKey = (key: string): string => key.slice("blobs/".length).replace("/", ":");

export function parseHoldKey(key: string): { serverId: string; digest: string } {
  const [, serverId, name = ""] = key.split("/");
  return { serverId, digest: name.split(".")[0].replace("-", ":") };
}

export function parseBindingKey(key: string): Binding | undefined {
  const match = /^names\/([^/]+)\/(\d+)-([a-z0-9]+)$/.exec(key);
  if (!match) return undefined;
  return { name: match[1].replace("+", "/").replace("=", ":"), boundAt: Number(match[2]), snapshotId: match[3] };
}

export function encodeDocument(document: object): Buffer {
  return Buffer.from(JSON.stringify({ version: REPOSITORY_VERSION, ...document }));
}

export function decodeDocument<T>(schema: z.ZodType<T>, bytes: Buffer, place: string): T {
  let document: unknown;
  try {
    document = JSON.parse(bytes.toString());
  } catch {}
  const parsed = schema.safeParse(document);
  if (parsed.success) return parsed.data;
  const found = z.object({ version: z.number() }).safeParse(document).data?.version ?? 0;
  if (found > REPOSITORY_VERSION) {
    throw new RuntimeError("UNKNOWN_FORMAT", `${place} has format ${found}, from a later release. Upgrade Varve.`);
  }
  throw new RuntimeError("SNAPSHOT_DAMAGED", `${place} is damaged. Restore it from a backup, or delete it.`);
}
