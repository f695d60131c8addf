import type { Attachment } from "@varve/ublk";
import type { Merge } from "../snapshots/chains.ts";
import type { Range } from "../vmm/page-map.ts";
import type { Footprint } from "./footprint.ts";
import type { Host } from "./host.ts";
import { announceSeal } from "./salvage.ts";

/** A machine's disk or drive in the block daemon, spoken of in blobs. */
export class MachineDisk {
  /** Layers that the daemon may have stacked and the machine's record may lack, as after a failure. They must stay pinned. */
  doubtful: string[] = [];
  readonly #host: Host;
  readonly #footprint: Footprint;
  readonly #attachment: Attachment;

  constructor(host: Host, footprint: Footprint, attachment: Attachment) {
    this.#host = host;
    this.#footprint = footprint;
    this.#attachment = attachment;
  }

  /** The layers that it had when it was attached or adopted. `recorded` may be a step behind them. */
  initialLayers(recorded: readonly string[]): string[] {
    return this.#layersAt(this.#attachment.lowers, recorded);
  }

  deferFlushes(on: boolean): Promise<void> {
    return this.#host.daemon.deferFlushes(this.#attachment.id, on);
  }

  /** Seals what was written in place, and gives the layers from now on. A volume gets them, safe from power loss. */
  async seal(recorded: readonly string[], volumeId?: string): Promise<string[]> {
    const { store, daemon } = this.#host;
    const layer = store.blobs.create("disk", this.#footprint.id);
    this.doubtful.push(layer);
    if (volumeId) await announceSeal(store, volumeId, layer);
    const { lowers } = await daemon.snapshot(this.#attachment.id, { path: store.blobs.path(layer) });
    if (volumeId) {
      await daemon.flush(this.#attachment.id);
      await store.blobs.sync(this.#footprint.layersAt(lowers, recorded));
    }
    const layers = this.#layersAt(lowers, recorded);
    if (volumeId) store.checkouts.update(volumeId, () => ({ layers, sealing: [] }));
    return layers;
  }

  async replace({ run, merged }: Merge): Promise<void> {
    const { blobs } = this.#host.store;
    blobs.pin(this.#footprint.id, [merged]);
    this.doubtful.push(merged);
    const replacement = { run: run.map((layer) => blobs.locate(layer)), merged: blobs.locate(merged) };
    await this.#host.daemon.replaceLowers(this.#attachment.id, replacement);
    this.doubtful = this.doubtful.filter((layer) => !run.includes(layer));
  }

  /** What it has read since it was attached. Asking ends the recording. */
  async reads(): Promise<Range[]> {
    const trace = await this.#host.daemon.finishTrace(this.#attachment.id).catch(() => undefined);
    return trace?.ranges.map(([offset, length]) => [offset, length]) ?? [];
  }

  #layersAt(lowers: Attachment["lowers"], recorded: readonly string[]): string[] {
    const layers = this.#footprint.layersAt(lowers, recorded);
    this.doubtful = layers.filter((layer) => !recorded.includes(layer));
    for (const layer of this.doubtful) this.#host.store.blobs.written(layer);
    return layers;
  }
}
