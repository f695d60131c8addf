// What the server needs on the host's disks.
import { spawnSync } from "node:child_process";
import { join } from "node:path";
import { checkCompiled, findFirecracker, findProgram, findRclone, PACKAGES, type Program } from "@varve/runtime/host";
import { DEFAULT_CACHE_BYTES } from "../arguments.ts";
import { formatBytes } from "../output.ts";
import { type Finding, fail, ok, warn } from "./finding.ts";
import type { Host } from "./host.ts";

const GIB = 2 ** 30;
/** Room for the base template and a few sandboxes, or for making the kernel and the base image. */
const FREE_BYTES_MIN = 2 * GIB;
const FREE_BYTES_ADVISED = 10 * GIB;
const RCLONE_MINOR_MIN = 73;
const RCLONE_ANSWER_MS = 30_000;
const UNFIT_FILE_SYSTEMS = new Map([
  [0x01021994, "tmpfs, which a reboot empties"],
  [0x6969, "NFS, where locks and SQLite are not safe"],
]);
const IMAGE_PROGRAMS: readonly Program[] = ["mmdebstrap", "depmod", "dpkg-deb", "zstd", "xz"];

export function checkAddons(): Finding {
  try {
    checkCompiled();
    return ok("compiled");
  } catch (error) {
    const [detail, mend] = (error as Error).message.split(/\. (?=Run )/);
    return fail(detail, mend);
  }
}

export function checkFirecracker(cacheDirectory: string, isRequired: boolean): Promise<Finding> {
  const mend = "Run 'varve setup', or name a copy in the setting firecracker.";
  return findFirecracker(cacheDirectory).then(
    ({ firecracker, version }) => ok(`${firecracker}, ${version}`),
    (error) => (isRequired ? fail(error.message, mend) : warn(`${error.message}, so guests run in QEMU`, mend)),
  );
}

function isInstalled(name: Program): boolean {
  try {
    return Boolean(findProgram(name));
  } catch {
    return false;
  }
}

export function checkPrograms(needs: { qemu: boolean; images: boolean }, has = isInstalled): Finding {
  const wanted: Program[] = [...(needs.qemu ? (["qemu-system-x86_64"] as const) : []), ...IMAGE_PROGRAMS];
  const missing = wanted.filter((name) => !has(name));
  if (missing.length === 0) return ok(wanted.join(", "));
  const mend = `Run 'apt-get install ${missing.map((name) => PACKAGES[name]).join(" ")}'.`;
  const detail = `there is no ${missing.join(", ")}`;
  if (needs.images || missing.includes("qemu-system-x86_64")) return fail(detail, mend);
  return warn(`${detail}, so no further built-in image can be made`, mend);
}

export function checkRclone(find = findRclone): Finding {
  const mend = `Put rclone 1.${RCLONE_MINOR_MIN} or later on the PATH, as from conda-forge.`;
  try {
    const path = find();
    const { stdout } = spawnSync(path, ["version"], { encoding: "utf8", timeout: RCLONE_ANSWER_MS });
    const [release, major, minor] = /(?<=^rclone v)(\d+)\.(\d+)/.exec(stdout ?? "") ?? [];
    if (!release) return fail(`${path} does not run as rclone`, mend);
    const detail = `${path}, ${release}`;
    return Number(major) > 1 || Number(minor) >= RCLONE_MINOR_MIN ? ok(detail) : fail(`${detail}, is too old`, mend);
  } catch {
    return fail("shared workspaces need it", mend);
  }
}

export function checkGuestFiles(host: Host, cacheDirectory: string, isFilled: boolean): Finding {
  if (isFilled) return ok(`the kernel and the base image are in ${cacheDirectory}`);
  const { freeBytes } = host.fileSystemOf(cacheDirectory);
  const detail = `${cacheDirectory} lacks the kernel or the base image`;
  if (freeBytes >= FREE_BYTES_MIN) return warn(`${detail}, so the first start takes minutes`, "Run 'varve setup'.");
  const mend = `Free ${formatBytes(FREE_BYTES_MIN)} there, or set cache-dir. Then run 'varve setup'.`;
  return fail(`${detail}, and has only ${formatBytes(freeBytes)} free`, mend);
}

export function checkDisk(host: Host, dataDirectory: string, cacheBytes = DEFAULT_CACHE_BYTES): Finding {
  const { type, freeBytes, isFile } = host.fileSystemOf(dataDirectory);
  if (isFile) return fail(`a file is in the way of ${dataDirectory}`, "Set data-dir to a directory.");
  const detail = `${formatBytes(freeBytes)} free for ${dataDirectory}`;
  if (freeBytes < FREE_BYTES_MIN) {
    return fail(`only ${detail}`, "Free space, as with 'varve gc', or set data-dir to a larger disk.");
  }
  const unfit = UNFIT_FILE_SYSTEMS.get(type);
  if (unfit) return warn(`${dataDirectory} is on ${unfit}`, "Set data-dir to a local disk.");
  // A cache that is in use may have taken its room already.
  const stillCached = host.has(join(dataDirectory, "block/cache")) ? 0 : cacheBytes;
  if (freeBytes >= stillCached + FREE_BYTES_ADVISED) return ok(detail);
  const mend = `Keep ${formatBytes(FREE_BYTES_ADVISED)} free beside the cache of ${formatBytes(cacheBytes)}, or lower cache-size.`;
  return warn(`only ${detail}`, mend);
}
