import { mkdtemp, readdir, readFile, readlink, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { ProcessHandle } from "@varve/native";
import type { LayerLocation } from "@varve/oci-lazy";
import { Disk, LayerWriter } from "@varve/overlaybd";
import {
  type Attachment,
  type AttachRequest,
  BlockDaemon,
  type DaemonOptions,
  type DeviceStatistics,
  type FrontEnd,
} from "../../src/index.ts";

export type FileLayer = LayerLocation & { type: "file" };

/** Reads layers with the library alone. */
export async function contentOf(lowers: readonly LayerLocation[]): Promise<Buffer> {
  await using disk = await Disk.open({ lowers: lowers.map((layer) => (layer as FileLayer).path) });
  const bytes = Buffer.alloc(disk.size);
  await disk.read(0, bytes.length, bytes);
  return bytes;
}

export async function kill(pid: number): Promise<void> {
  using target = ProcessHandle.open(pid);
  target?.kill("SIGKILL");
  await target?.exited;
}

/** A daemon in a scratch directory. */
export class Rig implements AsyncDisposable {
  readonly daemon: BlockDaemon;
  readonly directory: string;
  readonly #root: string;
  readonly #frontEnd: FrontEnd | undefined;
  #names = 0;

  private constructor(root: string, directory: string, daemon: BlockDaemon, frontEnd: FrontEnd | undefined) {
    this.#root = root;
    this.directory = directory;
    this.daemon = daemon;
    this.#frontEnd = frontEnd;
  }

  static async start(frontEnd?: FrontEnd, options: Partial<DaemonOptions> = {}): Promise<Rig> {
    const root = await mkdtemp(join(tmpdir(), "varve-ublk-"));
    // Longer than a socket's address can be, and with characters that mount options and shells care about.
    const directory = join(root, `a b,c'${"d".repeat(110)}`);
    return new Rig(root, directory, await BlockDaemon.start({ workers: 1, ...options, directory }), frontEnd);
  }

  /** A path at which there is nothing yet. */
  path(name: string): string {
    return join(this.#root, `${name}-${this.#names++}`);
  }

  async layer(size: number, ...runs: readonly [position: number, bytes: Buffer][]): Promise<FileLayer> {
    const path = this.path("layer");
    await using writer = await LayerWriter.create(path, { size, sync: false });
    for (const [position, bytes] of runs) await writer.write(position, bytes);
    await writer.finish();
    return { type: "file", path };
  }

  /** By default a writable disk with no lowers. Disposing of it detaches it, unless that has been done. */
  async attach(request: Partial<AttachRequest>): Promise<Attachment & AsyncDisposable> {
    const defaults = { kind: "disk", lowers: [], upper: this.path("upper"), frontEnd: this.#frontEnd } as const;
    const attachment = await this.daemon.attach({ ...defaults, ...request });
    const detach = async (): Promise<void> => {
      if ((await this.daemon.list()).some(({ id }) => id === attachment.id)) await this.daemon.detach(attachment.id);
    };
    return { ...attachment, [Symbol.asyncDispose]: detach };
  }

  async counts(id: string): Promise<DeviceStatistics> {
    const found = (await this.daemon.statistics()).devices.find((device) => device.id === id);
    if (found === undefined) throw new Error(`${id} has no statistics`);
    return found;
  }

  /** The daemon's FUSE mounts, as the kernel lists them. */
  async mounts(): Promise<string[]> {
    return (await readFile("/proc/self/mounts", "utf8")).split("\n").filter((line) => line.includes(`${this.#root}/a`));
  }

  /** The daemon, which names its directory, and the keeper, which runs in it. */
  async processes(): Promise<{ daemon?: number; keeper?: number }> {
    const found: { daemon?: number; keeper?: number } = {};
    for (const pid of (await readdir("/proc")).map(Number).filter(Boolean)) {
      const words = (await readFile(`/proc/${pid}/cmdline`, "utf8").catch(() => "")).split("\0");
      if (words[0] === "varve-blockd" && words.includes(this.directory)) found.daemon = pid;
      if (
        words[0].endsWith("varve-keeper") &&
        (await readlink(`/proc/${pid}/cwd`).catch(() => "")) === this.directory
      ) {
        found.keeper = pid;
      }
    }
    return found;
  }

  async killDaemon(): Promise<void> {
    await kill((await this.daemon.statistics()).pid);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    // Through a client of its own, because a test may have closed the first.
    await this.daemon[Symbol.asyncDispose]();
    await (await BlockDaemon.start({ directory: this.directory })).shutdown();
    await rm(this.#root, { recursive: true });
  }
}
