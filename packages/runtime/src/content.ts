// What a machine starts from. The local records and the repository's documents both hold this shape.
import { z } from "zod";
import { vmmIdentitySchema } from "./vmm/vmm.ts";

export const textMapSchema = z.record(z.string(), z.string());

const mountSchema = z.object({
  /** In the guest. */
  path: z.string(),
  /** The directory of the drive that shows there. By default its root. */
  subPath: z.string().optional(),
  /** A read-only drive's mounts are read-only without this. */
  readOnly: z.boolean().optional(),
});

export type Mount = z.infer<typeof mountSchema>;

/** `port` is where the guest reaches it, and `served` names the server and the directory that its file handles are of. */
const workspaceMountSchema = mountSchema.extend({
  team: z.string(),
  name: z.string(),
  port: z.int(),
  served: z.string(),
  /** While the guest mounts or unmounts it. After a crash, nobody knows whether it has. */
  unsettled: z.boolean().optional(),
});

export type WorkspaceMount = z.infer<typeof workspaceMountSchema>;

/** An ext4 file system in a bay of the machine's rack, which the guest knows as `/dev/vdbBAY`. */
function driveSchema<Blob extends z.ZodType>(blob: Blob) {
  return z.object({
    name: z.string(),
    bay: z.int().min(1),
    sizeMiB: z.int().min(1),
    /** Bottom first. */
    layers: z.array(blob).min(1),
    /** How many of the bottom layers compaction leaves alone. */
    sharedLayers: z.int().min(0),
    readOnly: z.boolean(),
    mounts: z.array(mountSchema),
    /** The drive is this volume in the sandbox `holder`. In any other it is a private copy. */
    volume: z.object({ id: z.string(), holder: z.string(), writes: z.boolean(), generation: z.int() }).optional(),
  });
}

export type Drive<Blob = string> = z.infer<ReturnType<typeof driveSchema<z.ZodType<Blob>>>>;

/** All that it takes to start a machine. `blob` is how it refers to a file: by a local ID, or by a digest. */
export function contentSchema<Blob extends z.ZodType>(blob: Blob) {
  return z.object({
    cpuCount: z.int().min(1),
    memoryMiB: z.int().min(1),
    diskMiB: z.int().min(1),
    image: z.object({ source: z.string(), digest: z.string() }),
    defaults: z.object({ env: textMapSchema, user: z.string(), workingDir: z.string() }),
    /** What its sandboxes were created with. Apart from the image's, because it may hold secrets and is not exported. */
    env: textMapSchema,
    /** Bottom first. */
    disk: z.array(blob).min(1),
    /** How many of the disk's bottom layers are the template's, which many share and compaction leaves alone. */
    sharedDiskLayers: z.int().min(0),
    drives: z.array(driveSchema(blob)).optional(),
    workspaces: z.array(workspaceMountSchema).optional(),
    /** Without it, a start is a boot. */
    memory: z
      .object({ layers: z.array(blob).min(1), state: blob, vmm: vmmIdentitySchema, agentProtocol: z.int() })
      .optional(),
    /** The template's start, and then what the captured machine had touched. */
    traces: z.array(blob),
  });
}

export type Content<Blob = string> = z.infer<ReturnType<typeof contentSchema<z.ZodType<Blob>>>>;

export type BlobKind = "disk" | "memory" | "file";

export function mapBlobs<From, To>(content: Content<From>, map: (blob: From, kind: BlobKind) => To): Content<To> {
  const { disk, drives, memory, traces } = content;
  return {
    ...content,
    disk: disk.map((blob) => map(blob, "disk")),
    drives: drives?.map((drive) => ({ ...drive, layers: drive.layers.map((blob) => map(blob, "disk")) })),
    memory: memory && {
      ...memory,
      layers: memory.layers.map((blob) => map(blob, "memory")),
      state: map(memory.state, "file"),
    },
    traces: traces.map((blob) => map(blob, "file")),
  };
}

export function blobsOf<Blob>({ disk, drives = [], memory, traces }: Content<Blob>): Blob[] {
  const driveLayers = drives.flatMap((drive) => drive.layers);
  return [...disk, ...driveLayers, ...(memory ? [...memory.layers, memory.state] : []), ...traces];
}
