import { createHash } from "node:crypto";
import { mkdirSync, readdirSync, readFileSync, rmdirSync, statSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { ProcessHandle } from "@varve/native";
import { codeOf, messageOf } from "@varve/native/portable";
import { waitAtMost } from "../async/settle.ts";
import { RuntimeError } from "../errors.ts";
import { Cgroup, type CgroupLimits } from "./cgroup.ts";
import { type CgroupPlace, locateCgroup, prepareCgroupParent } from "./cgroup-layout.ts";
import { Jail, LOG_PIPE } from "./jail.ts";
import { checkLauncher, launch, type Step } from "./launcher.ts";

/** Of 1000. When the host runs out of memory, the kernel takes a VM before the server or the block daemon. */
const OOM_SCORE = "500";
const JAIL_CGROUP = /^varve-[0-9a-f]{12}-/;
/** Another server's cgroup is empty for a moment after it is made. */
const ABANDONED_MS = 60_000;
const ROOT_FILES_MAX = 256;
/** A VMM that is stuck in a read dies only when its device is detached. */
const EXIT_MS = 5000;

export interface JailPlan {
  readonly directory: string;
  readonly limits: CgroupLimits;
  readonly networkNamespace: string;
  /** Taken on the host, before the VMM's process exists. */
  readonly before: readonly Step[];
  /** The tmpfs that becomes its root, by a path in `directory`, and its room beside what is copied in. */
  readonly root: { readonly path: string; readonly freeBytes: number };
  /** Taken in that root, in the jail's namespaces and cgroup. */
  readonly inside: readonly Step[];
  readonly command: readonly string[];
}

/** A VM is known by its cgroup's name, which it cannot change, and which a crash just after its launch cannot lose. */
const cgroupPrefix = (parent: string): string =>
  `varve-${createHash("sha256").update(parent).digest("hex").slice(0, 12)}-`;

/** Puts a file where the jail's user can read it, without a copy if anyone may. */
export function provide(source: string, name: string): Step {
  return [statSync(source).mode & 0o004 ? "show" : "copy", source, name];
}

/** Starts VMMs in jails, and finds them again. A jail's mounts, namespaces and user ID all end with its process. */
export class Jails {
  readonly #parent: CgroupPlace;

  constructor() {
    checkLauncher();
    this.#parent = prepareCgroupParent();
  }

  /** `attach` is called before the VMM runs. If it throws, the VMM is ended, and the error has its last words. */
  async start<T>(plan: JailPlan, attach: (jail: Jail) => Promise<T>): Promise<T> {
    const { directory, root } = plan;
    const cgroup = Cgroup.within(this.#parent, cgroupPrefix(dirname(directory)) + basename(directory));
    await using undo = new AsyncDisposableStack();
    undo.defer(() => cgroup.remove());
    try {
      cgroup.create(plan.limits);
    } catch (cause) {
      const mend = "/sys/fs/cgroup must be writable. In a container, Varve needs --privileged.";
      throw new RuntimeError("HOST_UNFIT", `Cannot make a VM's cgroup: ${messageOf(cause)}. ${mend}`, { cause });
    }
    mkdirSync(join(directory, root.path), { recursive: true });
    const copiedBytes = plan.inside.reduce((sum, step) => sum + (step[0] === "copy" ? statSync(step[1]).size : 0), 0);
    const steps: Step[] = [
      ["pipe", LOG_PIPE, 2],
      ...plan.before,
      ["write", "/proc/self/oom_score_adj", OOM_SCORE],
      ["small-pages"],
      ...cgroup.entry,
      ["network", plan.networkNamespace],
      ["root", root.path, `mode=755,huge=never,size=${root.freeBytes + copiedBytes},nr_inodes=${ROOT_FILES_MAX}`],
      ...plan.inside,
    ];
    using launched = await launch(directory, steps, plan.command);
    undo.defer(async () => {
      launched.process.kill("SIGKILL");
      await launched.process.exited;
    });
    const jail = new Jail(launched.process, cgroup, directory);
    undo.move();
    const attaching = attach(jail);
    launched.proceed();
    try {
      return await attaching;
    } catch (cause) {
      await waitAtMost(EXIT_MS, jail.kill());
      const reasons = [messageOf(cause), jail.ended ? await jail.exited : ""];
      throw new RuntimeError("VM_FAILED", `The VM did not start: ${reasons.join(" ").trim()}`, { cause });
    }
  }

  /** Takes back the jails whose directories lie in `parent`, by the name of each directory. */
  adopt(parent: string): Map<string, Jail> {
    const prefix = cgroupPrefix(parent);
    const pattern = new RegExp(`/${prefix}([^/\\n]+)$`, "m");
    const jails = new Map<string, Jail>();
    for (const pid of readdirSync("/proc").map(Number).filter(Number.isInteger)) {
      const membership = membershipOf(pid);
      const name = pattern.exec(membership)?.[1];
      const process = name && ProcessHandle.open(pid);
      if (!process) continue;
      // The number may have gone to another process before the handle held it.
      if (membershipOf(pid) !== membership) {
        process[Symbol.dispose]();
        continue;
      }
      const cgroup = Cgroup.within(locateCgroup(membership.replace(new RegExp(pattern, "gm"), "/")), prefix + name);
      try {
        jails.set(name, new Jail(process, cgroup, join(parent, name)));
      } catch (error) {
        if (codeOf(error) !== "ENOENT") throw error;
        // Nothing can reach a VM whose directory is gone.
        process.kill("SIGKILL");
        void process.exited.then(() => cgroup.remove());
      }
    }
    this.#sweep(prefix);
    return jails;
  }

  /** Removes the cgroups of VMs that ended while no server watched. The kernel refuses for one that is in use. */
  #sweep(ownPrefix: string): void {
    for (const directory of new Set(Object.values(this.#parent.directories))) {
      for (const name of readdirSync(directory).filter((name) => JAIL_CGROUP.test(name))) {
        const path = join(directory, name);
        try {
          if (name.startsWith(ownPrefix) || Date.now() - statSync(path).mtimeMs > ABANDONED_MS) rmdirSync(path);
        } catch {}
      }
    }
  }
}

function membershipOf(pid: number): string {
  try {
    return readFileSync(`/proc/${pid}/cgroup`, "utf8").replaceAll(" (deleted)", "");
  } catch {
    return "";
  }
}
