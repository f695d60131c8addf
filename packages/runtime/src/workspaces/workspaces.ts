import { hash, randomInt } from "node:crypto";
import { mkdirSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { codeOf, messageOf } from "@varve/native/portable";
import { allOrFirstFailure, within } from "../async/settle.ts";
import type { Mount, WorkspaceMount } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import type { Channel } from "../guest/channel.ts";
import { GuestError } from "../guest/errors.ts";
import { unmount } from "../guest/mounts.ts";
import { abandonNfs, mountNfs, syncNfs } from "../guest/nfs.ts";
import { namesIn } from "../host/files.ts";
import { byDepth, mountInUse } from "../machine/drives.ts";
import type { Host } from "../machine/host.ts";
import type { Machine } from "../machine/machine.ts";
import { EXPORT_FILE, EXPORT_VERSION, ExportServer } from "./export-server.ts";
import { type Location, parseWorkspaces, type WorkspaceOption, workspaceKey } from "./options.ts";
import { type Export, findRclone, hasCopies, hasPendingUploads } from "./rclone.ts";

const SERVERS_MAX = 128;
const TEND_MS = 15_000;
/** rclone tries a silent S3 for many minutes, and a mount holds its sandbox's turn, for which even a kill waits. */
const START_MS = 45_000;
const GUEST_MS = 60_000;
const PORTS = { min: 20_000, max: 60_000 };

const idOf = ({ location, subPath, readOnly }: Export): string =>
  hash("sha256", JSON.stringify([location, subPath, readOnly])).slice(0, 32);

const marked = ({ content }: Machine, path: string, unsettled: true | undefined): WorkspaceMount[] =>
  (content.workspaces ?? []).map((mounted) => (mounted.path === path ? { ...mounted, unsettled } : mounted));

/**
 * Directories and S3 prefixes that many sandboxes mount at once, over NFS. A guest reaches an export through a port of
 * its own gateway, which exists only while it has that mounted.
 */
export class Workspaces implements AsyncDisposable {
  readonly #host: Host;
  readonly #locations: ReadonlyMap<string, Location>;
  readonly #directory: string;
  readonly #servers = new Map<string, ExportServer>();
  /** By path. They end with the machine's link. */
  readonly #offers = new WeakMap<Machine, Map<string, Disposable>>();
  readonly #settling = new WeakMap<Machine, Promise<void>>();

  constructor(host: Host, options: readonly WorkspaceOption[]) {
    this.#host = host;
    this.#locations = parseWorkspaces(options);
    this.#directory = join(host.store.directory.root, "workspaces");
    if (options.length === 0) return;
    findRclone();
    mkdirSync(this.#directory, { recursive: true, mode: 0o700 });
  }

  has(team: string, name: string): boolean {
    return this.#locations.has(workspaceKey(team, name));
  }

  /** Passes on what an earlier server left in the caches, and from then on stops the NFS servers that are idle. */
  finishUploads(): void {
    const { background } = this.#host;
    background.run("finish workspaces' uploads", async () => {
      for (const id of await namesIn(this.#directory)) {
        const folder = join(this.#directory, id);
        await this.#finishUploadsIn(folder).catch((error: unknown) => {
          this.#host.logger.warn(`Could not pass on the writes in ${folder}: ${messageOf(error)}`);
        });
      }
    });
    background.every(TEND_MS, "tend workspaces", async () => {
      const tend = async ([id, server]: [string, ExportServer]): Promise<void> => {
        await server.tend();
        if (!server.isRunning && this.#servers.get(id) === server) this.#servers.delete(id);
      };
      await allOrFirstFailure([...this.#servers].map(tend));
    });
  }

  async mount(team: string, machine: Machine, name: string, mount: Mount): Promise<void> {
    const served = this.#exportOf(team, { name, ...mount });
    if (!served) throw new RuntimeError("NOT_FOUND", `This server has no workspace ${name}.`);
    const server = this.#serverOf(served);
    if (!server.isRunning && [...this.#servers.values()].filter(({ isRunning }) => isRunning).length >= SERVERS_MAX) {
      throw new RuntimeError("UNAVAILABLE", `This server has ${SERVERS_MAX} different workspace directories mounted.`);
    }
    const late = `The workspace ${name} was not ready within ${START_MS / 1000} s. Check that the server can reach it.`;
    await within(START_MS, server.start(), () => new RuntimeError("UNAVAILABLE", late));
    const others = machine.content.workspaces ?? [];
    // Not the lowest that is free, at which an earlier mount's last users may still knock.
    let port: number;
    do port = randomInt(PORTS.min, PORTS.max);
    while (others.some((other) => other.port === port));
    const mounted = { team, name, ...mount, port, served: this.#markOf(served) };
    await using undo = new AsyncDisposableStack();
    machine.saveWorkspaces([...others, { ...mounted, unsettled: true }]);
    undo.defer(() => this.#forget(machine, mount.path));
    this.#offer(machine, mounted, served);
    await this.#ask(machine, (channel) => mountNfs(channel, mount, port)).catch((cause) => {
      if (!(cause instanceof GuestError) || cause.code.startsWith("GUEST_")) throw cause;
      throw new RuntimeError("BAD_REQUEST", `Cannot mount ${name} at ${mount.path}. ${messageOf(cause)}.`, { cause });
    });
    undo.defer(() => this.#abandon(machine, mount.path));
    machine.saveWorkspaces(marked(machine, mount.path, undefined));
    undo.move();
  }

  async unmount(machine: Machine, path: string, force: boolean): Promise<void> {
    machine.saveWorkspaces(marked(machine, path, true));
    if (!force) return this.#unmountIfUnused(machine, path);
    await this.#sync(machine, path);
    await this.#abandon(machine, path);
  }

  /**
   * For a machine that has just started from a capture with mounts. It loses those that its team may not have here, and
   * another team's: a snapshot must not help itself to the workspaces of whoever starts it.
   */
  async reconnect(team: string, machine: Machine): Promise<void> {
    const mounts = machine.content.workspaces ?? [];
    const isBooted = !machine.content.memory;
    const broken = isBooted ? mounts : mounts.filter((mounted) => !this.#offerAgain(team, machine, mounted));
    for (const { path } of broken.toSorted(byDepth).reverse()) {
      if (isBooted) this.#forget(machine, path);
      else await this.#abandon(machine, path);
    }
    await this.#settle(machine);
    for (const { team: owner, name, path, subPath, readOnly, unsettled } of broken.toSorted(byDepth)) {
      if (unsettled) continue;
      if (owner === team && this.has(team, name)) await this.mount(team, machine, name, { path, subPath, readOnly });
      else this.#host.logger.warn(`A sandbox starts without the workspace ${name}, which its team does not have here.`);
    }
  }

  /** For a machine that an earlier server left. A mount whose workspace is missing waits for a server that has it. */
  adopt(team: string, machine: Machine): void {
    for (const mounted of machine.content.workspaces ?? []) {
      if (this.#offerAgain(team, machine, mounted)) continue;
      this.#host.logger.warn(`A sandbox has the workspace ${mounted.name} mounted, which is missing or has moved.`);
    }
    const settling = this.#settle(machine);
    this.#settling.set(
      machine,
      settling.catch(() => {}),
    );
    this.#host.background.run("undo a workspace's mount", () => this.#host.background.abandonable(settling));
  }

  /** Resolves once an adopted machine's record says what its guest has mounted. */
  async settled(machine: Machine): Promise<void> {
    await this.#settling.get(machine);
  }

  async writeBack(machine: Machine): Promise<void> {
    const writable = (machine.content.workspaces ?? []).filter(({ readOnly }) => !readOnly);
    await Promise.all(writable.map(({ path }) => this.#sync(machine, path)));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.all([...this.#servers.values()].map((server) => server[Symbol.asyncDispose]()));
  }

  async #finishUploadsIn(folder: string): Promise<void> {
    if (!hasCopies(folder)) return;
    const { version, ...served } = JSON.parse(await readFile(join(folder, EXPORT_FILE), "utf8"));
    const isAllowed = this.#locations
      .values()
      .some((one) => isDeepStrictEqual(JSON.parse(JSON.stringify(one)), served.location));
    if (version === EXPORT_VERSION && isAllowed) return this.#serverOf(served).tend();
    if (!(await hasPendingUploads(folder))) return;
    this.#host.logger.warn(`${folder} holds writes to a workspace that this server was not given. They wait there.`);
  }

  #exportOf(team: string, { name, subPath = "", readOnly = false }: Mount & { name: string }): Export | undefined {
    const location = this.#locations.get(workspaceKey(team, name));
    return location && { location, subPath, readOnly };
  }

  /** A guest's file handles hold only for the same export on the same server. */
  #markOf(served: Export): string {
    return `${this.#host.store.repository.serverId}/${idOf(served)}`;
  }

  #serverOf(served: Export): ExportServer {
    const id = idOf(served);
    const server = this.#servers.get(id) ?? new ExportServer(join(this.#directory, id), served, this.#host.logger);
    this.#servers.set(id, server);
    return server;
  }

  #offerAgain(team: string, machine: Machine, mounted: WorkspaceMount): boolean {
    const served = this.#exportOf(team, mounted);
    if (!served || mounted.team !== team || this.#markOf(served) !== mounted.served) return false;
    this.#offer(machine, mounted, served);
    return true;
  }

  #offer(machine: Machine, { path, port }: WorkspaceMount, served: Export): void {
    const offer = machine.footprint.link.offer(port, (socket) => void this.#serverOf(served).serve(socket));
    this.#offers.set(machine, (this.#offers.get(machine) ?? new Map<string, Disposable>()).set(path, offer));
  }

  async #sync(machine: Machine, path: string): Promise<void> {
    // With no server behind it, the guest would only wait.
    if (!this.#offers.get(machine)?.has(path)) return;
    await this.#ask(machine, (channel) => syncNfs(channel, path)).catch((error) => {
      this.#host.logger.warn(`A workspace may lack what a guest had not closed: ${messageOf(error)}`);
    });
  }

  /** For a mount that is on record as unsettled. */
  async #unmountIfUnused(machine: Machine, path: string): Promise<void> {
    await this.#ask(machine, (channel) => unmount(channel, path, { lazy: false })).catch((cause) => {
      machine.noteWorkspaces(marked(machine, path, undefined));
      throw codeOf(cause) === "EBUSY" ? mountInUse(path, cause) : cause;
    });
    this.#forget(machine, path);
  }

  async #abandon(machine: Machine, path: string): Promise<void> {
    await this.#ask(machine, (channel) => abandonNfs(channel, path)).catch(() => {});
    this.#forget(machine, path);
  }

  /** Undoes a mount that a crash cut off, and finishes such an unmount. One that has users stays. */
  async #settle(machine: Machine): Promise<void> {
    for (const { path } of (machine.content.workspaces ?? []).filter(({ unsettled }) => unsettled)) {
      await this.#unmountIfUnused(machine, path).catch(async (error) => {
        if (codeOf(error) !== "CONFLICT") await this.#abandon(machine, path);
      });
    }
  }

  #forget(machine: Machine, path: string): void {
    this.#offers.get(machine)?.get(path)?.[Symbol.dispose]();
    this.#offers.get(machine)?.delete(path);
    machine.noteWorkspaces((machine.content.workspaces ?? []).filter((mounted) => mounted.path !== path));
  }

  #ask(machine: Machine, request: (channel: Channel) => Promise<void>): Promise<void> {
    const answer = machine.guest().then((guest) => request(guest.channel));
    const message = `The guest did not finish with a workspace within ${GUEST_MS / 1000} s.`;
    return within(GUEST_MS, answer, () => new RuntimeError("VM_FAILED", message));
  }
}
