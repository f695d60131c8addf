import { accessSync, constants, existsSync, readFileSync, statfsSync, statSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { gunzipSync } from "node:zlib";

/** What the checks read of a host. It opens no device and writes nothing. */
export class Host {
  readonly #root: string;

  constructor(root = "/") {
    this.#root = root;
  }

  get release(): string {
    return this.read("/proc/sys/kernel/osrelease").trim();
  }

  isAtLeast(major: number, minor: number): boolean {
    const [ownMajor, ownMinor] = this.release.split(".").map((part) => Number.parseInt(part, 10));
    return ownMajor > major || (ownMajor === major && ownMinor >= minor);
  }

  has(path: string): boolean {
    return existsSync(join(this.#root, path));
  }

  /** A file that is missing or forbidden is empty. */
  read(path: string): string {
    try {
      const bytes = readFileSync(join(this.#root, path));
      return (path.endsWith(".gz") ? gunzipSync(bytes) : bytes).toString();
    } catch {
      return "";
    }
  }

  isMountedReadOnly(path: string): boolean {
    try {
      accessSync(join(this.#root, path), constants.W_OK);
      return false;
    } catch (error) {
      return (error as NodeJS.ErrnoException).code === "EROFS";
    }
  }

  /** Whether the kernel has a module, built in, loaded or loadable. A container often cannot tell. */
  hasModule(name: string, option: string): boolean | undefined {
    if (this.has(`/sys/module/${name}`)) return true;
    const listed = ["builtin", "dep"].map((list) => this.read(`/lib/modules/${this.release}/modules.${list}`)).join("");
    if (listed) return listed.includes(`/${name}.ko`);
    const built = this.read("/proc/config.gz") || this.read(`/boot/config-${this.release}`);
    const state = new RegExp(`^CONFIG_${option}=(.)`, "m").exec(built)?.[1];
    return !built || state === "m" ? undefined : state === "y";
  }

  /** The file system that a directory is on, or would be made on, and whether a file stands where a directory must. */
  fileSystemOf(directory: string): { type: number; freeBytes: number; isFile: boolean } {
    let path = resolve(directory);
    while (!this.has(path)) path = dirname(path);
    const { type, bavail, bsize } = statfsSync(join(this.#root, path));
    return { type, freeBytes: bavail * bsize, isFile: !statSync(join(this.#root, path)).isDirectory() };
  }
}
