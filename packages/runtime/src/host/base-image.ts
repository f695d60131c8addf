import type { CacheOptions } from "./cache.ts";
import { type DebianImage, ensureDebianImage, versionOf } from "./debian-image.ts";

/** The other built-in images add to this one. */
export const BASE_IMAGE: DebianImage = {
  name: "base",
  packages: [
    "ca-certificates",
    "curl",
    "dbus",
    "git",
    "iproute2",
    "jq",
    "kmod",
    "mount",
    "procps",
    "python-is-python3",
    "python3",
    "sudo",
    "systemd",
  ],
  files: [
    { name: "etc/sudoers.d/user", mode: 0o440, content: "user ALL=(ALL:ALL) NOPASSWD: ALL\n" },
    { name: "etc/hosts", mode: 0o644, content: "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n" },
    // mmdebstrap copies these two from the host.
    { name: "etc/hostname", mode: 0o644, content: "sandbox\n" },
    { name: "etc/resolv.conf", mode: 0o644, content: "" },
  ],
};

/** When it changes, servers build `base` again. */
export const BASE_IMAGE_VERSION = versionOf(BASE_IMAGE);

/** Gives the OCI layout of `base`: a layer of Debian's packages, and one of what a sandbox adds. */
export function ensureBaseImage(cache: CacheOptions): Promise<string> {
  return ensureDebianImage(cache, BASE_IMAGE);
}
