// OCI images made from Debian's packages, with no registry.
import { createHash } from "node:crypto";
import { link, readdir, rm, stat } from "node:fs/promises";
import { join } from "node:path";
import { writeOciLayout } from "@varve/oci-lazy";
import { pack } from "tar-stream";
import { type CacheOptions, ensureCached } from "./cache.ts";
import { runProgram } from "./programs.ts";

export const DEBIAN_SUITE = "bookworm";

const LEFT_OUT = ["doc", "info", "locale", "man"].map((name) => `/usr/share/${name}/*`);
const PACKAGES_TAR = "packages.tar";
const STANDARD_ENV = ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8"];

/** Root owns it. Missing parents are made. */
export type ImageFile = { readonly name: string } & (
  | { readonly mode: number; readonly content: string | Buffer }
  | { readonly linkTo: string }
);

export interface DebianImage {
  readonly name: string;
  readonly packages: readonly string[];
  /** More of what dpkg leaves out, as patterns. */
  readonly leftOut?: readonly string[];
  /** Shell commands that run as root in the image, after the packages are installed. */
  readonly commands?: readonly string[];
  /** A layer of their own, so that changing them installs nothing again. */
  readonly files: readonly ImageFile[];
}

function shortHash(value: unknown): string {
  return createHash("sha256").update(JSON.stringify(value)).digest("hex").slice(0, 12);
}

const shellQuoted = (text: string): string => `'${text.replaceAll("'", "'\\''")}'`;

function bootstrapArguments({ packages, leftOut = [], commands = [] }: DebianImage): string[] {
  return [
    "--variant=apt",
    `--include=${packages.toSorted().join(",")}`,
    ...[...LEFT_OUT, ...leftOut].map((path) => `--dpkgopt=path-exclude=${path}`),
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
    "--dpkgopt=path-include=/usr/share/man/man[0-9]",
    ...["useradd --create-home --shell /bin/bash --groups sudo user", ...commands].map(
      (command) => `--customize-hook=chroot "$1" env HOME=/root sh -ec ${shellQuoted(command)}`,
    ),
    DEBIAN_SUITE,
  ];
}

async function ensurePackages(cache: CacheOptions, image: DebianImage): Promise<string> {
  const args = bootstrapArguments(image);
  const entry = await ensureCached(cache, `${image.name}-packages-${shortHash(args)}`, (output) => {
    cache.report(`making the image "${image.name}" from Debian ${DEBIAN_SUITE}'s packages (a minute or more)`);
    return runProgram("mmdebstrap", [...args, join(output, PACKAGES_TAR)], { signal: cache.signal });
  });
  return join(entry, PACKAGES_TAR);
}

export function layerOf(files: readonly ImageFile[]): AsyncIterable<Uint8Array> {
  const tar = pack();
  // Python compares a source's time with its compiled copy's, and some programs take zero for "missing".
  const mtime = new Date("2025-01-01T00:00:00Z");
  for (const file of files) {
    if ("linkTo" in file) tar.entry({ name: file.name, mtime, type: "symlink", linkname: file.linkTo });
    else tar.entry({ name: file.name, mtime, mode: file.mode }, file.content);
  }
  tar.finalize();
  return tar as AsyncIterable<Uint8Array>;
}

/** The layout's copy of the packages, which no other blob equals in size, becomes a link to the original. */
async function sharePackages(layout: string, packages: string): Promise<void> {
  const { size } = await stat(packages);
  const blobs = join(layout, "blobs/sha256");
  for (const name of await readdir(blobs)) {
    if ((await stat(join(blobs, name))).size !== size) continue;
    await rm(join(blobs, name));
    await link(packages, join(blobs, name));
  }
}

/** Changes with anything that the image is made from, but not with Debian's archive. */
export function versionOf(image: DebianImage): string {
  return shortHash([bootstrapArguments(image), image.files, STANDARD_ENV]);
}

/** Gives the image's OCI layout. Its default user is `user`. */
export function ensureDebianImage(cache: CacheOptions, image: DebianImage): Promise<string> {
  return ensureCached(cache, `${image.name}-image-${versionOf(image)}`, async (output) => {
    const packages = await ensurePackages(cache, image);
    await writeOciLayout(output, {
      layers: [packages, layerOf(image.files)],
      config: { env: STANDARD_ENV, user: "user", workingDir: "/home/user" },
    });
    await sharePackages(output, packages);
  });
}
