// What a machine starts from. The local records and the repository's documents both hold this shape.
import { z } from "zod";
import { vmmIdentitySchema } from "./vmm/vmm.ts";

export const textMapSchema = z.record(z.string(), z.string());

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
  const { disk, memory, traces } = content;
  return {
    ...content,
    disk: disk.map((blob) => map(blob, "disk")),
    memory: memory && {
      ...memory,
      layers: memory.layers.map((blob) => map(blob, "memory")),
      state: map(memory.state, "file"),
    },
    traces: traces.map((blob) => map(blob, "file")),
  };
}

export function blobsOf<Blob>({ disk, memory, traces }: Content<Blob>): Blob[] {
  return [...disk, ...(memory ? [...memory.layers, memory.state] : []), ...traces];
}
