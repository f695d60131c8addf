import { z } from "zod";

export const digestSchema = z.string().regex(/^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})$/, "not a valid digest");

/** What vouches for the digests of a layer's chunks. Only a layer that has it is taken from peers. */
export const sealSchema = z.string().max(100_000);

const HOST_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?";
const PATH_COMPONENT = "[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*";
export const REGISTRY_PATTERN = new RegExp(
  `^(?:${HOST_LABEL}(?:\\.${HOST_LABEL})*|\\[[0-9a-fA-F:]+\\])(?::\\d{1,5})?$`,
);
export const REPOSITORY_PATTERN = new RegExp(`^${PATH_COMPONENT}(?:/${PATH_COMPONENT})*$`);

const registryAccessSchema = z.object({
  /** Used instead of whatever the auth file holds. */
  credentials: z.object({ username: z.string(), password: z.string() }).optional(),
  /** A file in the form of Docker's `config.json`. */
  authFile: z.string().optional(),
  /** URLs of registries to try first, in order. A path is put before the repository's name. */
  mirrors: z.array(z.url({ protocol: /^https?$/ })).optional(),
  /** Allows plain HTTP beyond loopback. */
  plainHttp: z.boolean().optional(),
  /** Holds `HOST[:PORT]/*.crt`, as Docker's `certs.d` does. */
  certificateDirectory: z.string().optional(),
  /**
   * For a reference that a stranger chose. It may name no file, gets none of this machine's logins or client
   * certificates, and reaches only public addresses, the mirrors and `internalHosts`.
   */
  restricted: z.boolean().optional(),
  /** `HOST[:PORT]` */
  internalHosts: z.array(z.string()).optional(),
});

/** How to reach a registry. It travels with a location, because another process may be the one to read it. */
export type RegistryAccess = z.infer<typeof registryAccessSchema>;

export const layerLocationSchema = z.discriminatedUnion("type", [
  z.object({ type: z.literal("file"), path: z.string().min(1) }),
  z.object({
    type: z.literal("registry"),
    registry: z.string().max(255).regex(REGISTRY_PATTERN),
    repository: z.string().max(255).regex(REPOSITORY_PATTERN),
    digest: digestSchema,
    size: z.int().nonnegative(),
    chunks: sealSchema.optional(),
    access: registryAccessSchema.optional(),
  }),
  z.object({
    type: z.literal("s3"),
    bucket: z.string().min(1).max(2048),
    key: z.string().min(1).max(1024),
    digest: digestSchema,
    size: z.int().nonnegative(),
    chunks: sealSchema.optional(),
    /** For a service other than AWS. Buckets are then addressed by path. */
    endpoint: z.url({ protocol: /^https?$/ }).optional(),
    region: z.string().optional(),
    /** By default, the reading process finds them as every AWS tool does. */
    credentials: z
      .object({ accessKeyId: z.string(), secretAccessKey: z.string(), sessionToken: z.string().optional() })
      .optional(),
  }),
]);

/** Where a layer's bytes are, as plain JSON. It may hold a password: show it only through `withoutSecrets`. */
export type LayerLocation = z.infer<typeof layerLocationSchema>;

export type RemoteLocation = Exclude<LayerLocation, { type: "file" }>;

/** In S3 the table of a layer's chunk digests has the layer's key with this after it. */
export const TABLE_SUFFIX = ".chunks";

export function tableLocation(
  layer: RemoteLocation,
  { digest, size }: { digest: string; size: number },
): RemoteLocation {
  const table = { ...layer, digest, size, chunks: undefined };
  return table.type === "s3" ? { ...table, key: table.key + TABLE_SUFFIX } : table;
}

/** Equal for locations that are known to hold the same bytes. It holds no secret. */
export function layerIdentity(location: LayerLocation): string {
  // A range cannot be checked against a digest, so one server's word for a digest is not taken for another's.
  if (location.type === "file") return `file:${location.path}`;
  if (location.type === "registry") return `registry:${location.registry}@${location.digest}`;
  return `s3:${location.endpoint ?? ""}/${location.bucket}@${location.digest}`;
}

export function withoutSecrets(location: LayerLocation): LayerLocation {
  if (location.type === "s3") {
    const { credentials: _, ...rest } = location;
    return rest;
  }
  if (location.type !== "registry" || !location.access?.credentials) return location;
  const { credentials: _, ...access } = location.access;
  return { ...location, access };
}
