import { ImageError, quoted } from "./errors.ts";
import { digestSchema, REGISTRY_PATTERN, REPOSITORY_PATTERN } from "./location.ts";

export const DOCKER_HUB = "docker.io";
const NAME_LENGTH_MAX = 255;
const TAG_PATTERN = /^\w[\w.-]{0,127}$/;
const FILE_TRANSPORTS = ["oci", "oci-archive", "docker-archive"] as const;
const OTHER_TRANSPORTS = /^(?:containers-storage|docker-daemon|ostree|sif|tarball):|^dir:[./]/;

export interface RegistryReference {
  readonly transport: "docker";
  readonly registry: string;
  readonly repository: string;
  /** `latest` when neither a tag nor a digest was given. */
  readonly tag?: string;
  readonly digest?: string;
}

export interface FileReference {
  readonly transport: (typeof FILE_TRANSPORTS)[number];
  readonly path: string;
  readonly tag?: string;
}

export type ImageReference = RegistryReference | FileReference;

/**
 * Reads skopeo's spellings: `docker://REF`, `oci:DIR[:TAG]`, `oci-archive:FILE[:TAG]` and `docker-archive:FILE[:REF]`.
 * Anything else is a name in a registry, as Docker reads it.
 */
export function parseImageReference(input: string): ImageReference {
  const text = input.trim();
  for (const transport of FILE_TRANSPORTS) {
    if (!text.startsWith(`${transport}:`)) continue;
    const [path, ...rest] = text.slice(transport.length + 1).split(":");
    if (path === "") throw badReference(input, `give a path, as in ${transport}:./image`);
    const tag = rest.join(":");
    return tag === "" ? { transport, path } : { transport, path, tag };
  }
  if (OTHER_TRANSPORTS.test(text)) {
    throw badReference(input, "the transports are docker://, oci:, oci-archive: and docker-archive:");
  }
  return parseRegistryReference(text.replace(/^docker:\/\//, ""));
}

export function parseRegistryReference(text: string): RegistryReference {
  if (/^https?:\/\//i.test(text)) throw badReference(text, "leave out the scheme, as in docker://HOST/NAME:TAG");
  if (/^[./~]/.test(text)) throw badReference(text, "put oci:, oci-archive: or docker-archive: before a path");
  const [tagged, digest, ...more] = text.split("@");
  if (digest !== undefined && (more.length > 0 || !digestSchema.safeParse(digest).success)) {
    throw badReference(text, "a digest is sha256: and 64 lower-case hexadecimal digits");
  }
  const colon = tagged.lastIndexOf(":");
  const hasTag = colon > tagged.lastIndexOf("/");
  const name = hasTag ? tagged.slice(0, colon) : tagged;
  const tag = hasTag ? tagged.slice(colon + 1) : digest ? undefined : "latest";
  if (tag !== undefined && !TAG_PATTERN.test(tag)) {
    throw badReference(text, "a tag is 1 to 128 letters, digits, underscores, dots and dashes");
  }
  if (name.length > NAME_LENGTH_MAX) throw badReference(text, `a name has at most ${NAME_LENGTH_MAX} characters`);

  const [first, ...rest] = name.split("/");
  const hasRegistry = rest.length > 0 && (/[.:A-Z]/.test(first) || first === "localhost");
  if (hasRegistry && !(REGISTRY_PATTERN.test(first) && URL.canParse(`https://${first}`))) {
    throw badReference(text, "the registry must be HOST or HOST:PORT");
  }
  const registry = hasRegistry ? canonicalRegistry(first) : DOCKER_HUB;
  const path = hasRegistry ? rest.join("/") : name;
  if (!REPOSITORY_PATTERN.test(path)) {
    throw badReference(
      text,
      "a name is lower-case letters and digits, with dots, dashes, underscores or slashes between",
    );
  }
  const repository = registry === DOCKER_HUB && !path.includes("/") ? `library/${path}` : path;
  return { transport: "docker", registry, repository, ...(tag && { tag }), ...(digest && { digest }) };
}

export function canonicalRegistry(host: string): string {
  const lower = host.toLowerCase();
  return lower === `index.${DOCKER_HUB}` || lower === `registry-1.${DOCKER_HUB}` ? DOCKER_HUB : lower;
}

export function formatImageReference(reference: ImageReference): string {
  const tag = reference.tag ? `:${reference.tag}` : "";
  if (reference.transport !== "docker") return `${reference.transport}:${reference.path}${tag}`;
  return `docker://${reference.registry}/${reference.repository}${tag}${reference.digest ? `@${reference.digest}` : ""}`;
}

function badReference(text: string, mend: string): ImageError {
  // A password may hold any character, so all before the last @ that starts no digest is hidden.
  const shown = text.replace(/^(\w+:\/\/)?.*@(?!sha\d+:)/s, "$1…@");
  return new ImageError("IMAGE_BAD_REFERENCE", `${quoted(shown)} is not an image reference: ${mend}.`);
}
