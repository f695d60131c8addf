import { mkdirSync, writeFileSync } from "node:fs";
import { rmdir } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { codeOf } from "@varve/native/portable";
import type { CgroupPlace } from "./cgroup-layout.ts";
import type { Step } from "./launcher.ts";

const CPU_PERIOD_US = 100_000;
/** A process's last thread leaves its cgroup a moment after it has been reported dead. */
const REMOVAL_WAITS_MS = [1, 10, 100, 1000];

export interface CgroupLimits {
  readonly memoryBytes: number;
  readonly cores: number;
  readonly threads: number;
}

/** One VM's cgroup, in every hierarchy that has one of its controllers. */
export class Cgroup {
  readonly #place: CgroupPlace;

  constructor(place: CgroupPlace) {
    this.#place = place;
  }

  static within({ version, directories: { memory, cpu, pids } }: CgroupPlace, name: string): Cgroup {
    const directories = { memory: join(memory, name), cpu: join(cpu, name), pids: join(pids, name) };
    return new Cgroup({ version, directories });
  }

  get #directories(): string[] {
    return [...new Set(Object.values(this.#place.directories))];
  }

  /** The launcher's steps that fork into it. Moving one thread is instant in version 1, and moving a process is not. */
  get entry(): Step[] {
    if (this.#place.version === 2) return [["fork", this.#place.directories.memory]];
    return [["fork", ""], ...this.#directories.map((directory): Step => ["write", join(directory, "tasks"), "0"])];
  }

  create({ memoryBytes, cores, threads }: CgroupLimits): void {
    for (const directory of this.#directories) mkdirSync(directory, { recursive: true });
    const { memory, cpu, pids } = this.#place.directories;
    const quota = cores * CPU_PERIOD_US;
    set(pids, "pids.max", threads);
    // The files for swap are missing where the kernel does not count it.
    if (this.#place.version === 2) {
      set(memory, "memory.max", memoryBytes);
      set(memory, "memory.swap.max", memoryBytes, "ENOENT");
      set(cpu, "cpu.max", `${quota} ${CPU_PERIOD_US}`);
    } else {
      set(memory, "memory.limit_in_bytes", memoryBytes);
      set(memory, "memory.memsw.limit_in_bytes", memoryBytes, "ENOENT");
      // It is refused where the server's own quota is lower, which then holds for the VM too.
      set(cpu, "cpu.cfs_quota_us", quota, "EINVAL");
    }
  }

  /** Never rejects. What stays is swept up when a server starts. */
  async remove(): Promise<void> {
    const removeOne = async (directory: string): Promise<void> => {
      for (const waitMs of REMOVAL_WAITS_MS) {
        if ((await rmdir(directory).catch(codeOf)) !== "EBUSY") return;
        await setTimeout(waitMs);
      }
    };
    await Promise.all(this.#directories.map(removeOne));
  }
}

function set(directory: string, name: string, value: number | string, toleratedCode?: string): void {
  try {
    writeFileSync(join(directory, name), String(value), { flag: "r+" });
  } catch (error) {
    if (!toleratedCode || codeOf(error) !== toleratedCode) throw error;
  }
}
