import { readdir, readFile, rename, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { RuntimeError } from "../errors.ts";
import { type CacheOptions, ensureCached } from "./cache.ts";
import { DEBIAN_SUITE } from "./debian-image.ts";
import { namesIn } from "./files.ts";
import { runProgram } from "./programs.ts";

const KERNEL_PACKAGE = "linux-image-6.12-cloud-amd64";

// mmdebstrap lends its own apt, which reads Debian's signed archive on Ubuntu too and leaves the host's sources alone.
const DOWNLOAD_HOOK = `cd "$VARVE_SCRATCH" && export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" &&
  apt-get download $(apt-cache depends ${KERNEL_PACKAGE} | grep -o 'linux-image-[0-9].*amd64' | grep -vx ${KERNEL_PACKAGE})`;

/** Where a bzImage keeps its compressed kernel, by the x86 boot protocol. */
const BZIMAGE = { setupSectors: 0x1f1, payloadOffset: 0x248, payloadLength: 0x24c, trailingSizeBytes: 4 };
const ZSTD_MAGIC = 0xfd2fb528;

/** A VMM enters an uncompressed kernel directly, which saves seconds under emulation. */
async function extractVmlinux(bzImage: string, output: string, scratch: string): Promise<void> {
  const image = await readFile(bzImage);
  const start = (image[BZIMAGE.setupSectors] + 1) * 512 + image.readUInt32LE(BZIMAGE.payloadOffset);
  const payload = image.subarray(start, start + image.readUInt32LE(BZIMAGE.payloadLength) - BZIMAGE.trailingSizeBytes);
  const [program, suffix] =
    payload.readUInt32LE(0) === ZSTD_MAGIC ? (["zstd", "zst"] as const) : (["xz", "xz"] as const);
  await writeFile(join(scratch, `vmlinux.${suffix}`), payload);
  await runProgram(program, ["--decompress", join(scratch, `vmlinux.${suffix}`)]);
  await rename(join(scratch, "vmlinux"), output);
}

/** Gives a directory with `vmlinux`, `release` and `modules/`, made from Debian's package if the cache lacks it. */
export function ensureKernel(cache: CacheOptions): Promise<string> {
  return ensureCached(cache, "kernel", async (output, scratch) => {
    cache.report(`fetching the guest kernel, Debian's ${KERNEL_PACKAGE}`);
    await runProgram(
      "mmdebstrap",
      ["--variant=extract", "--include=base-files", `--extract-hook=${DOWNLOAD_HOOK}`, DEBIAN_SUITE, "/dev/null"],
      { env: { VARVE_SCRATCH: scratch }, signal: cache.signal },
    );
    const archive = (await readdir(scratch)).find((name) => name.endsWith(".deb"));
    if (!archive) throw new RuntimeError("HOST_UNFIT", `Debian's archive has no ${KERNEL_PACKAGE}. Name a kernel.`);
    const root = join(scratch, "root");
    await runProgram("dpkg-deb", ["--extract", join(scratch, archive), root]);
    const [release] = await namesIn(join(root, "lib/modules"));
    await runProgram("depmod", ["--basedir", root, release]);
    await extractVmlinux(join(root, "boot", `vmlinuz-${release}`), join(output, "vmlinux"), scratch);
    await rename(join(root, "lib/modules", release), join(output, "modules"));
    await writeFile(join(output, "release"), `${release}\n`);
  });
}
