import { waitAtMost } from "../async/settle.ts";
import type { Content, Mount } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import { byDepth, checkedMount, checkRoomFor } from "../machine/drives.ts";
import type { Host } from "../machine/host.ts";
import type { Machine } from "../machine/machine.ts";
import { isVolumeName } from "../repository/volumes.ts";
import type { Workspaces } from "../workspaces/workspaces.ts";
import { attachVolume } from "./drives.ts";
import { volumeNotFound } from "./errors.ts";
import type { Helpers } from "./helpers.ts";
import type { Holder, Ledger } from "./ledger.ts";
import { type VolumeDrive, volumeDrivesOf } from "./tenancies.ts";

/** How long a kill or an unmount waits for the repository to hear of it. It is told later in any case. */
const RELEASE_MS = 5000;

/** Of a volume or a shared workspace. */
export interface VolumeMount extends Readonly<Mount> {
  readonly name: string;
}

export interface Mounter {
  readonly id: string;
  readonly team: string;
}

export function volumeMountsOf(sandboxId: string, content: Content): VolumeMount[] {
  const volumes = volumeDrivesOf(sandboxId, content).flatMap(({ name, mounts }) =>
    mounts.map((one) => ({ name, ...one })),
  );
  const workspaces = (content.workspaces ?? [])
    .filter(({ unsettled }) => !unsettled)
    .map(({ name, path, subPath, readOnly }) => ({
      name,
      path,
      subPath,
      readOnly,
    }));
  return [...volumes, ...workspaces];
}

/** What a sandbox's lifecycle does to its volumes and workspaces. Each call needs the sandbox's turn. */
export class VolumeMounts {
  readonly #host: Host;
  readonly #ledger: Ledger;
  readonly #helpers: Helpers;
  readonly #workspaces: Workspaces;

  constructor(host: Host, ledger: Ledger, helpers: Helpers, workspaces: Workspaces) {
    this.#host = host;
    this.#ledger = ledger;
    this.#helpers = helpers;
    this.#workspaces = workspaces;
  }

  /** For a new sandbox, before it is recorded. What a failure leaves is freed with the machine. */
  async created(sandbox: Mounter, machine: Machine, mounts: readonly VolumeMount[] = []): Promise<void> {
    const checked = mounts.map((mount) => ({ name: mount.name, ...checkedMount(mount) })).sort(byDepth);
    await this.#workspaces.reconnect(sandbox.team, machine);
    // What it asks for takes the place of what its snapshot had there.
    for (const { path } of machine.content.workspaces ?? []) {
      if (checked.some((mount) => mount.path === path)) await this.#workspaces.unmount(machine, path, true);
    }
    for (const mount of checked) {
      await this.mount(
        sandbox,
        machine,
        mount,
        checked.some(({ name, readOnly }) => name === mount.name && !readOnly),
      );
    }
  }

  adopted(sandbox: Mounter, machine: Machine): void {
    this.#workspaces.adopt(sandbox.team, machine);
  }

  /** Gives the machine that `start` makes of a pause. */
  async resume(sandbox: Mounter, content: Content, start: (content: Content) => Promise<Machine>): Promise<Machine> {
    const drives = volumeDrivesOf(sandbox.id, content);
    const outdated = new Map<VolumeDrive, "changed" | "lost">();
    await using undo = new AsyncDisposableStack();
    const machine = await this.#ledger.whenFree(
      drives.map(({ volume }) => volume.id),
      async () => {
        outdated.clear();
        for (const drive of drives) {
          const fate = await this.#ledger.retake(drive);
          if (fate !== "kept") outdated.set(drive, fate);
        }
        const started = undo.use(await start(withoutWriting(content, [...outdated.keys()])));
        for (const { volume, bay, layers } of drives.filter((drive) => !outdated.has(drive))) {
          if (volume.writes) await this.#ledger.lend(volume.id, started.id, bay, layers);
        }
        return started;
      },
    );
    for (const [{ bay, name, mounts, volume }, fate] of outdated) {
      if (content.memory) await machine.withRack((rack) => rack.detach(bay));
      if (fate === "lost")
        this.#host.logger.warn(
          { sandboxId: sandbox.id },
          `Sandbox ${sandbox.id} resumes without the volume ${name}, which was released.`,
        );
      else
        for (const mount of mounts.toSorted(byDepth)) await this.#mountVolume(sandbox, machine, volume.id, mount, true);
    }
    await this.#workspaces.reconnect(sandbox.team, machine);
    undo.move();
    return machine;
  }

  /** A volume that is to be mounted for writing as well must be told so at its first mount. */
  async mount(sandbox: Mounter, machine: Machine, request: VolumeMount, writes = !request.readOnly): Promise<void> {
    const { name } = request;
    const mount = checkedMount(request);
    await this.#workspaces.settled(machine);
    const { drives = [], workspaces = [] } = machine.content;
    const copy = drives.find(
      ({ volume, mounts }) => volume && volume.holder !== sandbox.id && mounts.some(({ path }) => path === mount.path),
    );
    const taken = [...drives.flatMap(({ mounts }) => mounts), ...workspaces];
    checkRoomFor(
      mount.path,
      taken.filter(({ path }) => !copy || path !== mount.path),
    );
    const isWorkspace = this.#workspaces.has(sandbox.team, name);
    const id =
      isWorkspace || !isVolumeName(name)
        ? undefined
        : (await this.#ledger.documents.byName({ team: sandbox.team, name })).document?.id;
    if (!isWorkspace && id === undefined) throw volumeNotFound(name);
    const clear = async (): Promise<void> =>
      copy && machine.withRack((rack) => rack.unmount(copy.bay, mount.path, true));
    if (id !== undefined) return this.#mountVolume(sandbox, machine, id, mount, writes, clear);
    await clear();
    await this.#workspaces.mount(sandbox.team, machine, name, mount);
  }

  /** Also takes away a copy of a volume that came with a fork or a snapshot. */
  async unmount(sandboxId: string, machine: Machine, given: string, force: boolean): Promise<void> {
    const { path } = checkedMount({ path: given });
    await this.#workspaces.settled(machine);
    const { drives = [], workspaces = [] } = machine.content;
    const drive = drives.find(({ volume, mounts }) => volume && mounts.some((mount) => mount.path === path));
    if (!drive && !workspaces.some((mount) => mount.path === path)) {
      throw new RuntimeError("NOT_FOUND", `No volume is mounted at ${path}.`);
    }
    const inner = [...drives.flatMap(({ mounts }) => mounts), ...workspaces].find((one) =>
      one.path.startsWith(`${path}/`),
    );
    if (inner) throw new RuntimeError("CONFLICT", `Something is mounted at ${inner.path}. Unmount that first.`);
    if (!drive?.volume) return this.#workspaces.unmount(machine, path, force);
    await machine.withRack((rack) => rack.unmount(drive.bay, path, force));
    if (drive.volume.holder === sandboxId) await this.#release(drive.volume.id);
  }

  /** Gets what the guest has cached into its volumes and workspaces. It never fails, and the guest cannot write afterwards. */
  async beforeKill(machine: Machine): Promise<void> {
    if (!machine.content.workspaces?.length && this.#host.store.checkouts.inMachine(machine.id).length === 0) return;
    const frozen = machine.withRack((rack) => rack.writeVolumesBack({ freeze: true }));
    await Promise.allSettled([frozen, this.#workspaces.writeBack(machine)]);
  }

  /**
   * Frees the volumes of a sandbox whose record and machine are gone, also if another server ran it last. If it `ranHere`
   * until now, another server has them only because it gave this one up for dead and restored the sandbox.
   */
  async ended(sandboxId: string, content: Content | undefined, { ranHere = false } = {}): Promise<void> {
    const { serverId } = this.#host.store.repository;
    const goes = (holder: Holder): boolean =>
      holder.sandboxId === sandboxId && (!ranHere || holder.server === serverId);
    await Promise.all(volumeDrivesOf(sandboxId, content).map(({ volume }) => this.#release(volume.id, goes)));
  }

  async #mountVolume(
    sandbox: Mounter,
    machine: Machine,
    id: string,
    mount: Mount,
    writes: boolean,
    clear?: () => Promise<void>,
  ): Promise<void> {
    const present = volumeDrivesOf(sandbox.id, machine.content).find(({ volume }) => volume.id === id);
    if (present) {
      if (!mount.readOnly && !present.volume.writes) {
        throw new RuntimeError("CONFLICT", `This sandbox has ${present.name} read-only. Unmount that first.`);
      }
      await clear?.();
      return machine.withRack((rack) => rack.mount(present.bay, mount));
    }
    await using undo = new AsyncDisposableStack();
    undo.defer(() => this.#release(id));
    await this.#ledger.whenFree([id], async () => {
      using lease = this.#host.store.blobs.lease();
      await this.#helpers.retire(id);
      const tenancy = { volumeId: id, sandboxId: sandbox.id, machineId: machine.id, readOnly: !writes };
      const volume = await this.#ledger.take(id, lease, tenancy);
      await clear?.();
      await attachVolume(this.#ledger, machine, volume, { mounts: [mount], writable: writes, holder: sandbox.id });
    });
    undo.move();
  }

  async #release(id: string, goes?: (holder: Holder) => boolean): Promise<void> {
    const released = Promise.withResolvers<void>();
    const release = async (): Promise<void> => {
      if (goes) await this.#ledger.release(id, goes);
      await this.#ledger.releaseEnded(id);
      released.resolve();
    };
    this.#host.background.retry(`release volume ${id}`, () => this.#ledger.turns.run(id, release));
    await waitAtMost(RELEASE_MS, released.promise);
  }
}

/** A restored guest runs before its outdated drives can be taken away, and must not be told that it wrote to them. */
function withoutWriting(content: Content, outdated: readonly VolumeDrive[]): Content {
  const drives = content.drives?.flatMap((drive) => {
    if (!outdated.some(({ bay }) => bay === drive.bay)) return drive;
    return content.memory ? { ...drive, readOnly: true } : [];
  });
  return { ...content, drives };
}
