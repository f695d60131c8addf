import { existsSync } from "node:fs";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { ImageError } from "../errors.ts";
import type { RegistryAccess } from "../location.ts";
import { canonicalRegistry, DOCKER_HUB, type ImageReference } from "../reference.ts";

const DOCKER_CERTIFICATES = "/etc/docker/certs.d";

/**
 * Fills in what the caller left open from the environment. Paths come out absolute, because the block daemon reads
 * them from another directory and with another environment.
 */
export function resolveAccess(registry: string, given: RegistryAccess = {}, env = process.env): RegistryAccess {
  const dockerConfig = join(env.DOCKER_CONFIG || join(env.HOME || homedir(), ".docker"), "config.json");
  const authFile = given.authFile ?? (env.REGISTRY_AUTH_FILE || dockerConfig);
  if (given.authFile !== undefined && !existsSync(authFile)) {
    throw new ImageError("IMAGE_LOCAL", `The auth file ${authFile} does not exist.`);
  }
  const mirrors = (given.mirrors ?? mirrorsOf(registry, env.VARVE_REGISTRY_MIRRORS)).map(checkedMirror);
  const plainHttp = given.plainHttp ?? list(env.VARVE_PLAIN_HTTP).map(canonicalRegistry).includes(registry);
  const internalHosts = [
    ...(given.internalHosts ?? list(env.VARVE_TEAM_REGISTRIES).map(canonicalRegistry)),
    ...mirrors.map((mirror) => new URL(mirror).host),
  ];
  return {
    ...(given.credentials && { credentials: given.credentials }),
    ...(given.restricted ? { restricted: true, internalHosts } : { authFile: resolve(authFile) }),
    certificateDirectory: resolve(given.certificateDirectory ?? (env.VARVE_CERT_DIR || DOCKER_CERTIFICATES)),
    ...(mirrors.length > 0 && { mirrors }),
    ...(plainHttp && { plainHttp }),
  };
}

export function refuseFileIfRestricted({ transport }: ImageReference, access: RegistryAccess | undefined): void {
  if (transport === "docker" || !access?.restricted) return;
  const message = `Only an admin key may name the server's files, as ${transport}: does. Use a registry.`;
  throw new ImageError("IMAGE_FORBIDDEN", message);
}

function list(text = ""): string[] {
  return text.split(/[\s,]+/).filter(Boolean);
}

/** Each item is `REGISTRY=URL`, or a URL alone for Docker Hub. */
function mirrorsOf(registry: string, setting: string | undefined): string[] {
  return list(setting).flatMap((item) => {
    const [, mirrored = DOCKER_HUB, url] = /^(?:([^=/]+)=)?(.*)$/.exec(item) ?? [];
    return canonicalRegistry(mirrored) === registry ? [url] : [];
  });
}

function checkedMirror(text: string): string {
  const url = URL.parse(text);
  if (url && /^https?:$/.test(url.protocol) && !url.username && !url.password) return url.href;
  throw new ImageError(
    "IMAGE_LOCAL",
    "A mirror is a URL such as https://mirror.example, with its login in the auth file.",
  );
}
