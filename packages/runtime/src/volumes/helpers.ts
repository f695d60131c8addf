import { waitAtMost } from "../async/settle.ts";
import { blobsOf, type Drive } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import type { Host } from "../machine/host.ts";
import { launch } from "../machine/launch.ts";
import type { Machine } from "../machine/machine.ts";
import { BASE_TEMPLATE } from "../snapshots/base.ts";
import { snapshotNotFound } from "../snapshots/catalog.ts";
import type { Templates } from "../snapshots/templates.ts";
import { documentKey } from "../store/snapshots.ts";
import { attachVolume } from "./drives.ts";
import { VolumeBusy } from "./errors.ts";
import type { Ledger, OpenVolume } from "./ledger.ts";

const HELPERS_MAX = 16;
const IDLE_MS = 5000;
/** How long a sandbox that wants a volume waits for the requests that are under way. */
const DRAIN_MS = 10_000;

/** A guest that has a volume, lent for one request. */
export interface Visit extends Disposable {
  readonly machine: Machine;
  readonly drive: Drive;
}

interface Helper {
  readonly machine: Machine;
  readonly drive: Drive;
  readonly volumeId: string;
  readonly writable: boolean;
  readonly visits: Set<Promise<void>>;
  idleTimer?: NodeJS.Timeout;
}

/**
 * VMs that mount a volume for the content API, because the host must not. Each has one volume and no network, so a
 * hostile file system can harm nothing else. Calls need the volume's turn.
 */
export class Helpers implements AsyncDisposable {
  readonly #host: Host;
  readonly #templates: Templates;
  readonly #ledger: Ledger;
  /** By volume. One that was replaced serves its last requests outside this. */
  readonly #current = new Map<string, Helper>();
  readonly #all = new Set<Helper>();
  #starting = 0;

  constructor(host: Host, templates: Templates, ledger: Ledger) {
    this.#host = host;
    this.#templates = templates;
    this.#ledger = ledger;
  }

  writerOf(id: string): Machine | undefined {
    const helper = this.#current.get(id);
    return helper?.writable ? helper.machine : undefined;
  }

  /** Gives the volume's helper if it writes, or else if it shows these `layers`. */
  visit(id: string, layers?: readonly string[]): Visit | undefined {
    const helper = this.#current.get(id);
    return helper && (helper.writable || helper.drive.layers.join() === layers?.join())
      ? this.#lend(helper)
      : undefined;
  }

  /** Takes the place of the volume's earlier helper. */
  async start(volume: OpenVolume, writable: boolean): Promise<Visit> {
    const displaced = this.#toDisplace(volume.document.name);
    await using undo = new AsyncDisposableStack();
    using counting = new DisposableStack();
    this.#starting++;
    counting.defer(() => this.#starting--);
    // Only now that it is counted, or another start would take the place meanwhile.
    if (displaced) await this.#stop(displaced);
    const machine = undo.use(await this.#launch());
    const placement = { mounts: [{ path: "/volume", readOnly: !writable }], writable, holder: machine.id };
    const drive = await attachVolume(this.#ledger, machine, volume, placement);
    const helper: Helper = { machine, drive, volumeId: volume.document.id, writable, visits: new Set() };
    const earlier = this.#current.get(helper.volumeId);
    this.#current.set(helper.volumeId, helper);
    this.#all.add(helper);
    undo.move();
    machine.onDeath(() => this.#stopInBackground(helper));
    if (earlier?.visits.size === 0) this.#stopInBackground(earlier);
    return this.#lend(helper);
  }

  /** Takes the volume from the helper that writes it, if one does. With `force`, its requests are cut off. */
  async retire(id: string, { force = false } = {}): Promise<void> {
    const helper = this.#current.get(id);
    if (!helper?.writable) return;
    if (!force) await waitAtMost(DRAIN_MS, Promise.all(helper.visits));
    if (!force && helper.visits.size > 0) throw new VolumeBusy(helper.drive.name, "a file is being transferred");
    await this.#stop(helper);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.all([...this.#all].map((helper) => this.#stop(helper)));
  }

  /** The idle helper that must make way for a new one, if one must. */
  #toDisplace(name: string): Helper | undefined {
    if (this.#all.size + this.#starting < HELPERS_MAX) return undefined;
    const idle = [...this.#all].find(({ visits }) => visits.size === 0);
    if (!idle) throw new VolumeBusy(name, `this server has the content of ${HELPERS_MAX} other volumes open`);
    return idle;
  }

  async #launch(): Promise<Machine> {
    const { store, background } = this.#host;
    const base = store.snapshots.get((await this.#templates.obtain(BASE_TEMPLATE)).id);
    if (!base) throw snapshotNotFound(BASE_TEMPLATE);
    const layers = blobsOf(base.content);
    using _lease = store.blobs.lease(layers);
    if (!(await store.transfers.hold(layers, documentKey(base), background.signal)))
      throw snapshotNotFound(BASE_TEMPLATE);
    await using undo = new AsyncDisposableStack();
    const machine = undo.use(await launch(this.#host, base.content));
    await machine.start({ hostname: "volume", defaults: base.content.defaults });
    undo.move();
    return machine;
  }

  #lend(helper: Helper): Visit {
    const { promise, resolve } = Promise.withResolvers<void>();
    clearTimeout(helper.idleTimer);
    helper.visits.add(promise);
    const end = (): void => {
      resolve();
      if (!helper.visits.delete(promise) || helper.visits.size > 0) return;
      helper.idleTimer = setTimeout(() => this.#stopInBackground(helper), IDLE_MS).unref();
    };
    return { machine: helper.machine, drive: helper.drive, [Symbol.dispose]: end };
  }

  #stopInBackground(helper: Helper): void {
    this.#host.background.run("stop a volume's helper", () => this.#stop(helper));
  }

  async #stop(helper: Helper): Promise<void> {
    const { machine, volumeId } = helper;
    if (!this.#all.delete(helper)) return;
    clearTimeout(helper.idleTimer);
    if (this.#current.get(volumeId) === helper) this.#current.delete(volumeId);
    await machine.withRack((rack) => rack.writeVolumesBack({ freeze: true }));
    await machine.destroy(new RuntimeError("UNAVAILABLE", "The volume was taken from this request. Try again."));
  }
}
