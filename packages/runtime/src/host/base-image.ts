import { join } from "node:path";
import { writeOciLayout } from "@varve/oci-lazy";
import { pack } from "tar-stream";
import { type CacheOptions, ensureCached } from "./cache.ts";
import { runProgram } from "./programs.ts";

export const DEBIAN_SUITE = "bookworm";
/** Raise it with any change below, and servers build `base` again. */
export const BASE_IMAGE_VERSION = 1;

const PACKAGES = [
  "ca-certificates",
  "curl",
  "git",
  "iproute2",
  "mount",
  "procps",
  "python-is-python3",
  "python3",
  "sudo",
];
const LEFT_OUT = ["doc", "info", "locale", "man"].map((name) => `/usr/share/${name}/*`);

const SANDBOX_FILES = [
  { name: "etc/sudoers.d/user", mode: 0o440, text: "user ALL=(ALL:ALL) NOPASSWD: ALL\n" },
  { name: "etc/hosts", mode: 0o644, text: "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n" },
  // mmdebstrap copies these two from the host.
  { name: "etc/hostname", mode: 0o644, text: "sandbox\n" },
  { name: "etc/resolv.conf", mode: 0o644, text: "" },
];

function sandboxLayer(): AsyncIterable<Uint8Array> {
  const tar = pack();
  for (const { name, mode, text } of SANDBOX_FILES) tar.entry({ name, mode }, text);
  tar.finalize();
  return tar as AsyncIterable<Uint8Array>;
}

/** Gives the OCI layout of `base`: a layer of Debian's packages, and one of what a sandbox adds. */
export function ensureBaseImage(cache: CacheOptions): Promise<string> {
  return ensureCached(cache, `base-image-${BASE_IMAGE_VERSION}`, async (output, scratch) => {
    cache.report(`making the base image from Debian ${DEBIAN_SUITE} with ${PACKAGES.join(", ")} (about a minute)`);
    const debian = join(scratch, "debian.tar");
    const args = [
      "--variant=apt",
      `--include=${PACKAGES.join(",")}`,
      ...LEFT_OUT.map((path) => `--dpkgopt=path-exclude=${path}`),
      "--dpkgopt=path-include=/usr/share/doc/*/copyright",
      "--dpkgopt=path-include=/usr/share/man/man[0-9]",
      '--customize-hook=chroot "$1" useradd --create-home --shell /bin/bash --groups sudo user',
    ];
    await runProgram("mmdebstrap", [...args, DEBIAN_SUITE, debian], { signal: cache.signal });
    const env = ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8"];
    await writeOciLayout(output, {
      layers: [debian, sandboxLayer()],
      config: { env, user: "user", workingDir: "/home/user" },
    });
  });
}
