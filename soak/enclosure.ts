import { existsSync, globSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { rmdir } from "node:fs/promises";
import { availableParallelism } from "node:os";
import { dirname, join, relative } from "node:path";
import { setTimeout } from "node:timers/promises";
import { Cgroup } from "../packages/runtime/src/jail/cgroup.ts";
import { prepareCgroupParent } from "../packages/runtime/src/jail/cgroup-layout.ts";

const THREADS_MAX = 30_000;
/** On a busy host a cgroup otherwise gets the time of one process, however many it holds. */
const WEIGHT = 6;

/** A cgroup below this process's own. It caps the server's memory, and no process that the server starts can leave it. */
export class Enclosure implements AsyncDisposable {
  /** One in each hierarchy. */
  readonly roots: readonly string[];
  /** A command that runs the rest of its arguments inside. */
  readonly launcher: readonly string[];

  constructor(name: string, memoryBytes: number) {
    const parent = prepareCgroupParent();
    Cgroup.within(parent, name).create({ memoryBytes, cores: availableParallelism(), threads: THREADS_MAX });
    this.roots = [...new Set(Object.values(parent.directories))].map((directory) => join(directory, name));
    const [file, usual] = parent.version === 2 ? ["cpu.weight", 100] : ["cpu.shares", 1024];
    writeFileSync(join(parent.directories.cpu, name, file), `${WEIGHT * usual}`);
    // In version 2 a cgroup with children holds no process.
    const leaves = this.roots.map((root) => (parent.version === 2 ? join(root, "varve-server") : root));
    for (const leaf of leaves) mkdirSync(leaf, { recursive: true });
    const entering = leaves.map((leaf) => `echo $$ >'${leaf}/cgroup.procs'`).join("; ");
    this.launcher = ["sh", "-ec", `${entering}; exec "$@"`, "sh"];
  }

  /** Those below it, by name, once for each hierarchy. */
  cgroups(): string[] {
    return this.roots.flatMap((root) => this.#within(root).map((path) => relative(root, path))).filter(Boolean);
  }

  pids(): number[] {
    return this.#within(this.roots[0]).flatMap((path) => {
      try {
        return readFileSync(join(path, "cgroup.procs"), "utf8").split("\n").filter(Boolean).map(Number);
      } catch {
        return [];
      }
    });
  }

  /** Ends whatever a failed run has left inside. */
  async [Symbol.asyncDispose](): Promise<void> {
    for (let tries = 0; tries < 100 && this.roots.some((root) => existsSync(root)); tries++) {
      for (const pid of this.pids()) {
        try {
          process.kill(pid, "SIGKILL");
        } catch {}
      }
      const deepestFirst = this.roots.flatMap((root) => this.#within(root)).sort((a, b) => b.length - a.length);
      for (const path of deepestFirst) await rmdir(path).catch(() => setTimeout(20));
    }
  }

  #within(root: string): string[] {
    return globSync("**/cgroup.procs", { cwd: root }).map((file) => join(root, dirname(file)));
  }
}
