import { hash } from "node:crypto";
import { statSync } from "node:fs";
import { sep } from "node:path";
import { type LayerLocation, type LayerOpener, layerIdentity } from "@varve/oci-lazy";
import { encodeTrace, type TraceRecord } from "@varve/overlaybd";
import type { WarmRequest } from "../devices.ts";
import { DeviceError } from "../errors.ts";
import { markOf, type StackSpec, Stacks } from "./stacks.ts";

/** As many as a recorded trace holds. Warming is only a help, so the rest are left out. */
const WARM_RECORDS_MAX = 1_000_000;

/** A stack that is open on the main thread, and what a worker needs to open it without reading. */
export interface HeldStack extends Disposable {
  readonly spec: StackSpec;
  readonly size: number;
  /** The `markOf` each layer. */
  readonly marks: readonly string[];
}

/** The main thread's view of layers: it names them, opens them, and fetches them ahead of need. */
export class Catalog {
  readonly #opener: LayerOpener;
  readonly #stacks: Stacks;
  readonly #mounts: string;

  constructor(opener: LayerOpener, mounts: string, onError: (error: unknown) => void) {
    this.#opener = opener;
    this.#stacks = new Stacks(opener, onError);
    this.#mounts = mounts + sep;
  }

  get openLayers(): number {
    return this.#stacks.openLayers;
  }

  async hold(lowers: readonly LayerLocation[]): Promise<HeldStack> {
    const spec = this.#describe(lowers);
    const lease = await this.#stacks.acquire(spec);
    const { size, layers } = lease.value;
    const marks = layers.map(markOf);
    return { spec: { ...spec, shared: lease.value.share() }, size, marks, [Symbol.dispose]: lease[Symbol.dispose] };
  }

  async warm({ lowers, trace, ranges }: WarmRequest, signal: AbortSignal): Promise<void> {
    if (lowers.every(({ type }) => type === "file")) return;
    if (trace || !ranges) await this.#opener.warm(lowers, { trace, signal });
    if (!ranges) return;
    using lease = await this.#stacks.acquire(this.#describe(lowers));
    const stack = lease.value;
    const records: TraceRecord[] = [];
    for (const [position, length] of ranges) {
      if (position >= stack.size) continue;
      for (const record of stack.locate(position, Math.min(length, stack.size - position))) {
        if (records.length < WARM_RECORDS_MAX) records.push(record);
      }
      if (records.length === WARM_RECORDS_MAX) break;
    }
    await this.#opener.warm(lowers, { trace: encodeTrace(records), signal });
  }

  #describe(lowers: readonly LayerLocation[]): StackSpec {
    const layers = lowers.map((location) => ({ key: this.#keyOf(location), location }));
    return { key: hash("sha256", layers.map(({ key }) => key).join("\n")), layers };
  }

  #keyOf(location: LayerLocation): string {
    if (location.type !== "file") {
      // An open layer keeps its login, which may have expired by the time that another is given.
      const login = location.type === "registry" ? location.access : location.credentials;
      return hash("sha256", JSON.stringify([layerIdentity(location), login, location.chunks]));
    }
    if (location.path.startsWith(this.#mounts)) {
      throw new DeviceError("DEVICE_BAD_REQUEST", `${location.path} is a device, not a layer. Give its layers.`);
    }
    // A path may name another file tomorrow. A missing one fails when it is opened, in the library's words.
    const file = statSync(location.path, { bigint: true, throwIfNoEntry: false });
    return JSON.stringify([location.path, `${file?.dev} ${file?.ino} ${file?.size} ${file?.mtimeNs}`]);
  }
}
