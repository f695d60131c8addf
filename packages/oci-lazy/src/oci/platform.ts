import { ImageError, quoted } from "../errors.ts";
import type { Descriptor } from "./manifest.ts";

export interface Platform {
  readonly os: string;
  readonly architecture: string;
  readonly variant?: string;
}

/** What an image says of itself. Old and hand-made images leave parts out. */
type StatedPlatform = { readonly [Field in keyof Platform]?: string | null };

const ARCHITECTURE_NAMES = new Map([
  ["x64", "amd64"],
  ["x86_64", "amd64"],
  ["x86-64", "amd64"],
  ["aarch64", "arm64"],
]);
const BASE_VARIANTS = new Map([
  ["amd64", "v1"],
  ["arm64", "v8"],
  ["arm", "v7"],
]);

function canonicalArchitecture(name: string): string {
  return ARCHITECTURE_NAMES.get(name) ?? name;
}

/** Reads `OS/ARCHITECTURE[/VARIANT]`. By default, this machine's. */
export function parsePlatform(text = `linux/${process.arch}`): Platform {
  const match = /^([a-z0-9]+)\/([\w-]+)(?:\/([\w.]+))?$/.exec(text.trim().toLowerCase());
  if (!match) throw new ImageError("IMAGE_WRONG_PLATFORM", `${quoted(text)} is not a platform such as linux/amd64.`);
  return { os: match[1], architecture: canonicalArchitecture(match[2]), ...(match[3] && { variant: match[3] }) };
}

export function formatPlatform({ os, architecture, variant }: StatedPlatform): string {
  const parts = [os || "unknown", architecture || "unknown", ...(variant ? [variant] : [])];
  return parts.map((part) => part.slice(0, 32).replace(/[^\w.-]/g, "?")).join("/");
}

export function suits(stated: StatedPlatform, wanted: Platform): boolean {
  const architecture = canonicalArchitecture(stated.architecture || wanted.architecture);
  const variantSuits = !wanted.variant || !stated.variant || stated.variant === wanted.variant;
  return (stated.os || wanted.os) === wanted.os && architecture === wanted.architecture && variantSuits;
}

export function wrongPlatform(image: string, wanted: Platform, offered: StatedPlatform[]): ImageError {
  const list = [...new Set(offered.map(formatPlatform))].slice(0, 32).join(", ") || "none";
  const message = `${image} has no image for the platform ${formatPlatform(wanted)}. Its platforms: ${list}.`;
  return new ImageError("IMAGE_WRONG_PLATFORM", message);
}

/** Picks an index's entry for a platform. Attestations and other artifacts are passed over. */
export function chooseManifest(entries: Descriptor[], wanted: Platform, image: string): Descriptor {
  const images = entries.filter(
    (entry) =>
      entry.annotations?.["vnd.docker.reference.type"] === undefined &&
      entry.platform?.os !== "unknown" &&
      (entry.platform || entry.artifactType === undefined),
  );
  const base = BASE_VARIANTS.get(wanted.architecture);
  const suitable = images.filter(({ platform }) => platform && suits(platform, wanted));
  const chosen =
    suitable.find(({ platform }) => (platform?.variant || base) === (wanted.variant ?? base)) ??
    suitable[0] ??
    images.find(({ platform }) => !platform);
  if (chosen) return chosen;
  throw wrongPlatform(
    image,
    wanted,
    images.flatMap(({ platform }) => (platform ? [platform] : [])),
  );
}
