// Where VMs' cgroups go.
import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { basename, dirname, join, relative } from "node:path";
import { codeOf, messageOf } from "@varve/native/portable";
import { RuntimeError } from "../errors.ts";

export const CONTROLLERS = ["memory", "cpu", "pids"] as const;

/** In version 2 a cgroup has either processes or limited children, so the server's processes move down into this. */
const SERVER_LEAF = "varve-server";
const MOVES_MAX = 10;

/** A cgroup's directory for each controller. In version 2 they are all the same. */
export interface CgroupPlace {
  readonly version: 1 | 2;
  readonly directories: Readonly<Record<(typeof CONTROLLERS)[number], string>>;
}

interface Mount {
  readonly root: string;
  readonly point: string;
  readonly type: string;
  readonly options: readonly string[];
}

function parseMounts(mountinfo: string): Mount[] {
  const unescaped = (text = ""): string => text.replace(/\\(\d{3})/g, (_, code) => String.fromCharCode(+`0o${code}`));
  return mountinfo.split("\n").map((line) => {
    const [own, [type, , options = ""] = []] = line.split(" - ").map((half) => half.split(" "));
    return { root: unescaped(own[3]), point: unescaped(own[4]), type, options: options.split(",") };
  });
}

/** Finds the cgroup of the process whose /proc/PID/cgroup is `membership`. */
export function locateCgroup(
  membership: string,
  mountinfo = readFileSync("/proc/self/mountinfo", "utf8"),
): CgroupPlace {
  const mounts = parseMounts(mountinfo);
  const entries = [...membership.matchAll(/^\d+:([^:\n]*):(.*)$/gm)];
  /** The unified hierarchy is the one with no controller's name. */
  const directoryOf = (controller: string): string | undefined => {
    const path = entries.find(([, names]) => names.split(",").includes(controller))?.[2];
    const mount = mounts.findLast(
      ({ root, type, options }) =>
        (controller ? type === "cgroup" && options.includes(controller) : type === "cgroup2") &&
        !relative(root, path ?? "/").startsWith(".."),
    );
    return path && mount && join(mount.point, relative(mount.root, path));
  };
  const [memory, cpu, pids] = CONTROLLERS.map(directoryOf);
  if (memory && cpu && pids) return { version: 1, directories: { memory, cpu, pids } };
  const unified = directoryOf("");
  if (unified && !memory && !cpu && !pids) return unifiedPlace(unified);
  throw unfit("the memory, cpu and pids controllers are not all mounted");
}

const unifiedPlace = (path: string): CgroupPlace => ({
  version: 2,
  directories: { memory: path, cpu: path, pids: path },
});

function unfit(reason: string, cause?: unknown): RuntimeError {
  const mend = "Mount /sys/fs/cgroup for writing, with those controllers. A container needs --privileged.";
  return new RuntimeError("HOST_UNFIT", `Cannot limit VMs' memory, CPU and processes: ${reason}. ${mend}`, { cause });
}

function offersControllers(directory: string): boolean {
  const offered = readFileSync(join(directory, "cgroup.controllers"), "utf8").split(/\s/);
  return CONTROLLERS.every((name) => offered.includes(name));
}

function moveProcesses(from: string, to: string): void {
  mkdirSync(to, { recursive: true });
  for (const pid of readFileSync(join(from, "cgroup.procs"), "utf8").split("\n").filter(Number)) {
    try {
      writeFileSync(join(to, "cgroup.procs"), pid);
    } catch (error) {
      if (codeOf(error) !== "ESRCH") throw error;
    }
  }
}

function delegateControllers(directory: string): void {
  // A process may fork while the others move.
  for (let moves = 0; ; moves++) {
    try {
      writeFileSync(join(directory, "cgroup.subtree_control"), CONTROLLERS.map((name) => `+${name}`).join(" "));
      return;
    } catch (error) {
      if (codeOf(error) !== "EBUSY" || moves === MOVES_MAX) throw error;
      moveProcesses(directory, join(directory, SERVER_LEAF));
    }
  }
}

/** The cgroup that `VARVE_CGROUP_PARENT` names, or else the server's own. */
function startingPlace(named: string | undefined): CgroupPlace {
  const membership = readFileSync("/proc/self/cgroup", "utf8");
  if (!named) return locateCgroup(membership);
  const place = locateCgroup(membership.replace(/^(\d+:[^:\n]*:).*$/gm, (_, head) => head + join("/", named)));
  const missing = Object.values(place.directories).find((directory) => !existsSync(directory));
  if (!missing) return place;
  throw new RuntimeError("HOST_UNFIT", `There is no cgroup ${missing}. Make it, or leave --cgroup-parent out.`);
}

/** Its limits bound all VMs. In version 2 the server's own gives way to the nearest that has the controllers. */
export function prepareCgroupParent(): CgroupPlace {
  const named = process.env.VARVE_CGROUP_PARENT;
  const own = startingPlace(named);
  if (own.version === 1) return own;
  let directory = own.directories.memory;
  try {
    while (basename(directory) === SERVER_LEAF || !offersControllers(directory)) {
      if (named || !existsSync(join(directory, "../cgroup.controllers")))
        throw new Error("it lacks some of those controllers");
      directory = dirname(directory);
    }
    delegateControllers(directory);
    return unifiedPlace(directory);
  } catch (cause) {
    throw unfit(`${directory}: ${messageOf(cause)}`, cause);
  }
}
