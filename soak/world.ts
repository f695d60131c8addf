import { existsSync, readFileSync } from "node:fs";
import { mkdir, mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { startRegistry } from "../packages/oci-lazy/test/support/registry.ts";
import { TestNetwork } from "../test/support/network.ts";
import { TestServer } from "../test/support/server.ts";
import { Disk } from "./disk.ts";
import { Enclosure } from "./enclosure.ts";
import { Images } from "./images.ts";

export const POOL_SIZE = 2;
export const WORKSPACE = "shared";
const RESTART_MS = 60_000;
const MEMORY_BYTES = 10 * 2 ** 30;

export const teamOf = (client: number): string => `soak-${client}`;

/** A server with a disk, a cgroup and a network of its own, and a registry. It has no route out. */
export interface World extends AsyncDisposable {
  readonly server: TestServer;
  readonly network: TestNetwork;
  readonly disk: Disk;
  readonly enclosure: Enclosure;
  readonly images: Images;
  /** The directory that every team has as a workspace, if rclone is installed. */
  readonly workspace: string | undefined;
  killDaemon(): Promise<void>;
  daemonPid(): number | undefined;
}

export function commandOf(pid: number): string {
  try {
    return readFileSync(`/proc/${pid}/cmdline`, "utf8").replaceAll("\0", " ").trim();
  } catch {
    return "";
  }
}

export async function startWorld(clients: number): Promise<World> {
  await using undo = new AsyncDisposableStack();
  const directory = undo.use(await mkdtempDisposable(join(tmpdir(), "varve-soak-"))).path;
  const disk = undo.use(await Disk.mount(directory));
  const network = undo.use(await TestNetwork.start());
  const images = new Images(undo.use(await startRegistry()), network, directory);
  const enclosure = undo.use(new Enclosure(basename(directory), MEMORY_BYTES));

  const args = ["--pool-size", `${POOL_SIZE}`];
  const hasRclone = existsSync(join(process.env.VARVE_CACHE_DIR ?? "", "tools/bin/rclone"));
  const workspace = hasRclone ? join(directory, WORKSPACE) : undefined;
  if (workspace) {
    await mkdir(workspace);
    for (let client = 0; client < clients; client++)
      args.push("--workspace", `${teamOf(client)}/${WORKSPACE}=${workspace}`);
  }
  const data = join(disk.path, "data");
  const options = await network.serverOptions({ args, directory: data, env: { VARVE_TEAM_REGISTRIES: images.host } });
  const launcher = [...enclosure.launcher, ...(options.launcher ?? [])];
  const server = undo.use(await TestServer.start({ ...options, launcher }));

  const daemonPid = (): number | undefined => enclosure.pids().find((pid) => commandOf(pid).startsWith("varve-blockd"));
  const killDaemon = async (): Promise<void> => {
    const pid = daemonPid();
    if (pid === undefined) throw new Error("The block daemon is not running.");
    process.kill(pid, "SIGKILL");
    for (const end = performance.now() + RESTART_MS; (daemonPid() ?? pid) === pid; await setTimeout(100)) {
      if (performance.now() > end) throw new Error("The server did not start another block daemon.");
    }
  };
  const resources = undo.move();
  const parts = { server, network, disk, enclosure, images, workspace, killDaemon, daemonPid };
  return { ...parts, [Symbol.asyncDispose]: () => resources.disposeAsync() };
}
