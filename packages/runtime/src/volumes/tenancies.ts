import type { Content, Drive } from "../content.ts";
import type { Store } from "../store/store.ts";

/** A note, made first, that a volume's document may name one of this server's sandboxes. So no crash leaves it there. */
export interface Tenancy {
  readonly volumeId: string;
  readonly sandboxId: string;
  /** The machine that mounted it, which comes before the sandbox's record. */
  readonly machineId: string;
}

export type VolumeDrive = Drive & { readonly volume: NonNullable<Drive["volume"]> };

/** The drives that are volumes in this sandbox, and not copies of another's. */
export function volumeDrivesOf(sandboxId: string, content: Content | undefined): VolumeDrive[] {
  return (content?.drives ?? []).filter((drive): drive is VolumeDrive => drive.volume?.holder === sandboxId);
}

const SELECT = "select volume_id as volumeId, sandbox_id as sandboxId, machine_id as machineId from tenancies";

export class Tenancies {
  readonly #store: Store;

  constructor(store: Store) {
    this.#store = store;
  }

  all(): Tenancy[] {
    return this.#store.database.all(SELECT);
  }

  ofVolume(volumeId: string): Tenancy[] {
    return this.#store.database.all(`${SELECT} where volume_id = ?`, volumeId);
  }

  add({ volumeId, sandboxId, machineId }: Tenancy): void {
    this.#store.database.run("insert or replace into tenancies values (?, ?, ?)", volumeId, sandboxId, machineId);
  }

  delete({ volumeId, sandboxId }: Tenancy): void {
    this.#store.database.run("delete from tenancies where volume_id = ? and sandbox_id = ?", volumeId, sandboxId);
  }

  /** Whether the sandbox has ended, or no longer has the volume. */
  isOver({ volumeId, sandboxId, machineId }: Tenancy): boolean {
    const { sandboxes, machines, snapshots } = this.#store;
    const standing = sandboxes.get(sandboxId)?.standing;
    const content =
      standing?.state === "paused"
        ? snapshots.get(standing.snapshotId)?.content
        : machines.get(standing?.state === "running" ? standing.machineId : machineId)?.content;
    return !volumeDrivesOf(sandboxId, content).some(({ volume }) => volume.id === volumeId);
  }
}
