import { mkdirSync } from "node:fs";
import { rm } from "node:fs/promises";
import { join } from "node:path";
import { codeOf } from "@varve/native/portable";
import type { LayerLocation } from "@varve/oci-lazy";
import type { Attachment, AttachRequest } from "@varve/ublk";
import { allOrFirstFailure, waitAtMost } from "../async/settle.ts";
import type { Place } from "../density/capacity.ts";
import { RuntimeError } from "../errors.ts";
import type { NetworkLink } from "../network/link.ts";
import type { Vm } from "../vmm/vmm.ts";
import type { Host } from "./host.ts";
import { salvageVolumes } from "./salvage.ts";

const EXIT_MS = 5000;
const LABEL_PREFIX = "varve-machine:";

export function machineIdOf({ label }: Attachment): string | undefined {
  return label?.startsWith(LABEL_PREFIX) ? label.slice(LABEL_PREFIX.length) : undefined;
}

const locationKey = (location: LayerLocation): string => (location.type === "file" ? location.path : location.digest);

/** All that one machine takes from the host: a folder, devices, a link, a process and pins. Disposal gives them back. */
export class Footprint implements AsyncDisposable {
  readonly id: string;
  readonly directory: string;
  readonly attachments: Attachment[] = [];
  vm: Vm | undefined;
  place: Place | undefined;
  readonly #host: Host;
  #link: NetworkLink | undefined;

  constructor(host: Host, id: string, link?: NetworkLink) {
    this.#link = link;
    this.#host = host;
    this.id = id;
    this.directory = join(host.store.directory.machines, id);
  }

  get link(): NetworkLink {
    if (!this.#link) throw new RuntimeError("VM_FAILED", "Its network namespace was removed.");
    return this.#link;
  }

  async takeLink(): Promise<NetworkLink> {
    this.#link = await this.#host.network.take(this.id);
    return this.#link;
  }

  makeDirectory(): void {
    mkdirSync(this.directory, { mode: 0o700 });
  }

  async attach(layers: readonly string[], request: Omit<AttachRequest, "lowers">): Promise<Attachment> {
    const lowers = layers.map((layer) => this.#host.store.blobs.locate(layer));
    // An I/O error would end the VM or damage its file system, so during an outage of the repository it waits.
    const patient = lowers.some(({ type }) => type === "s3");
    // QEMU halts its guest while the host's disk is full. Firecracker would pass the error on.
    const waitsForSpace = this.#host.vmm.identity.name === "firecracker" && request.upper !== undefined;
    const label = LABEL_PREFIX + this.id;
    const attachment = await this.#host.daemon.attach({ ...request, lowers, patient, waitsForSpace, label });
    this.attachments.push(attachment);
    return attachment;
  }

  /** Gives the pinned blob at each of the block daemon's locations, preferring the `expected` among equal ones. */
  layersAt(lowers: readonly LayerLocation[], expected: readonly string[]): string[] {
    const { blobs } = this.#host.store;
    const ids = new Map([...blobs.referredBy(this.id), ...expected].map((id) => [locationKey(blobs.locate(id)), id]));
    return lowers.map((location) => {
      const id = ids.get(locationKey(location));
      if (id === undefined) throw new RuntimeError("VM_FAILED", `No record has its layer ${locationKey(location)}.`);
      return id;
    });
  }

  /** Why one of its devices last failed a request. A VMM that dies of it knows only "I/O error". */
  async deviceError(): Promise<string | undefined> {
    const statistics = await this.#host.daemon.statistics().catch(() => undefined);
    const own = statistics?.devices.filter((device) => this.attachments.some(({ id }) => id === device.id));
    return own?.find((device) => device.lastError)?.lastError;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    const { daemon, store, background } = this.#host;
    // A VM that is stuck in a read dies only once its detach has ended that read.
    await waitAtMost(EXIT_MS, this.vm?.kill() ?? Promise.resolve());
    this.place?.[Symbol.dispose]();
    const detach = ({ id }: Attachment): Promise<void> =>
      daemon.detach(id).catch((error) => {
        if (codeOf(error) !== "DEVICE_NOT_FOUND") throw error;
      });
    const freeLink = async (): Promise<void> => {
      await this.#link?.[Symbol.asyncDispose]();
      this.#link = undefined;
    };
    const giveBack = async (): Promise<void> => {
      await allOrFirstFailure([...this.attachments.map(detach), freeLink()]);
      await salvageVolumes(store, this.id);
      store.machines.delete(this.id);
      await rm(this.directory, { recursive: true, force: true });
    };
    // The VM is gone, which is what the caller needs. A device that someone else has open is freed when they close it.
    await giveBack().catch(() => background.retry(`free the devices of machine ${this.id}`, giveBack));
  }
}
