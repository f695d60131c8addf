// What the server takes from its host, to compare before and after.
import { existsSync, globSync, readdirSync, readFileSync, readlinkSync, statSync } from "node:fs";
import { basename, join, relative } from "node:path";
import { setTimeout } from "node:timers/promises";
import { mountsUnder } from "../test/support/leftovers.ts";
import { shell } from "../test/support/network.ts";
import { commandOf, type World } from "./world.ts";

export type Resource = "process" | "descriptor" | "mount" | "namespace" | "cgroup" | "layer" | "folder";

/** Each thing, without what differs between two of its kind, such as a pool's VM and the one that replaced it. */
export type Census = Record<Resource, string[]>;

/** Each thread has its own ring from its first slow read on, and opens the layers of whichever pooled VMs it is given. */
const PER_THREAD = /\[io_uring\]$|^daemon: .*\/repository\/blobs\/\S+$/;
const THREADS_MAX = 9;
const HANG_UP_MS = 300;

const anonymous = (text: string): string => text.replace(/[\w-]*\d[\w-]*|\b[a-z]{20}\b/g, "*");

function list(directory: string): string[] {
  try {
    return readdirSync(directory);
  } catch {
    return [];
  }
}

function filesIn(directory: string, pattern: string): string[] {
  return globSync(pattern, { cwd: directory, withFileTypes: true })
    .filter((entry) => entry.isFile())
    .map((entry) => relative(directory, join(entry.parentPath, entry.name)));
}

/** The repository's files, but for blobs, the last use of a snapshot that exists, and a deleted volume's empty version, which stays for a day. */
function documentsIn(directory: string): string[] {
  return filesIn(directory, "repository/**").filter((path) => {
    const folder = path.split("/")[1];
    if (folder === "used") return !existsSync(join(directory, "repository/snapshots", basename(path)));
    if (folder === "volumes") return statSync(join(directory, path), { throwIfNoEntry: false })?.size;
    return folder !== "blobs";
  });
}

/** The protocol of each socket in a process's network namespace, by its inode. */
function protocolsOf(pid: number | undefined): Map<string, string> {
  const columns = { tcp: 9, udp: 9, unix: 6, netlink: 9 };
  return new Map(
    Object.entries(columns).flatMap(([protocol, column]) =>
      readFileSync(`/proc/${pid}/net/${protocol}`, "utf8")
        .split("\n")
        .map((line) => [`socket:[${line.trim().split(/\s+/)[column]}]`, `${protocol} socket`] as const),
    ),
  );
}

function descriptorsOf(pid: number | undefined, owner: string): string[] {
  const protocols = protocolsOf(pid);
  return list(`/proc/${pid}/fd`).flatMap((fd) => {
    try {
      const target = readlinkSync(`/proc/${pid}/fd/${fd}`);
      return `${owner}: ${protocols.get(target) ?? anonymous(target)}`;
    } catch {
      return [];
    }
  });
}

export async function takeCensus({ server, enclosure, network, daemonPid }: World): Promise<Census> {
  network.hangUp();
  await setTimeout(HANG_UP_MS);
  const within = (folder: string): string[] => list(join(server.directory, folder)).map((name) => `${folder}/${name}`);
  const mounts = mountsUnder(server.directory).map((path) => anonymous(relative(server.directory, path)));
  // A namespace that has lost its mount, and that something still holds, keeps its end of a link.
  const links = (await shell(network.host, "ip -o link")).match(/(?<=^\d+: )varve/gm) ?? [];
  const keeper = enclosure.pids().find((pid) => commandOf(pid).includes("varve-keeper "));
  const owners = Object.entries({ server: server.pid, daemon: daemonPid(), keeper });
  return {
    process: enclosure.pids().map((pid) => basename(commandOf(pid).split(" ")[0])),
    descriptor: owners.flatMap(([owner, pid]) => descriptorsOf(pid, owner)),
    mount: mounts.filter((path) => !path.startsWith("network/")),
    namespace: [...mounts.filter((path) => path.startsWith("network/")), ...links.map(() => "link")],
    cgroup: enclosure.cgroups().map(anonymous),
    layer: ["blobs", "repository/blobs/sha256"].flatMap(within),
    folder: [
      ...["machines", "scratch", "network"].flatMap(within),
      // A workspace's file handles stay, for paused sandboxes.
      ...filesIn(server.directory, "workspaces/*/{cache/vfs,discarded-}*/**"),
      ...documentsIn(server.directory),
    ].map(anonymous),
  };
}

/** A line for each kind of thing that there is more of than before. */
export function leaksBetween(before: Census, after: Census): string[] {
  return (Object.keys(after) as Resource[]).flatMap((resource) =>
    [...Map.groupBy(after[resource], (thing) => thing)].flatMap(([thing, { length }]) => {
      const extra = length - before[resource].filter((other) => other === thing).length;
      return extra > (PER_THREAD.test(thing) ? THREADS_MAX : 0) ? [`leaked ${resource}: ${extra} × ${thing}`] : [];
    }),
  );
}
