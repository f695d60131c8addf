import { LayerOpener } from "@varve/oci-lazy";
import { Layer, mergeLayers } from "@varve/overlaybd";
import pLimit from "p-limit";
import type { Background } from "../async/background.ts";
import { allOrFirstFailure } from "../async/settle.ts";
import type { Content } from "../content.ts";
import type { Store } from "../store/store.ts";
import { type ChainKind, isLong, type Merge, ownLayers, runLength, withMerge } from "./chains.ts";

/** A live machine, which swaps a run of its layers for their merge if it has that run. */
export interface MergeTaker {
  applyMerge(merge: Merge): Promise<void>;
}

/** Keeps chains short. One merge serves every machine and unpublished snapshot that has its run. */
export class Compactor {
  readonly machines = new Set<MergeTaker>();
  readonly #store: Store;
  readonly #background: Background;
  readonly #oneAtATime = pLimit(1);

  constructor(store: Store, background: Background) {
    this.#store = store;
    this.#background = background;
  }

  /** `current` is asked when the turn comes, since an earlier merge may have shortened the chain by then. */
  async compact(current: () => Content | undefined): Promise<void> {
    const content = current();
    if (!content || !isLong(content)) return;
    await this.#oneAtATime(async () => {
      await this.#merge("memory", current());
      await this.#merge("disk", current());
    });
  }

  async #merge(kind: ChainKind, content: Content | undefined): Promise<void> {
    const { blobs, snapshots, database } = this.#store;
    const { signal } = this.#background;
    signal.throwIfAborted();
    const own = content ? ownLayers(content, kind) : [];
    const run = own.slice(own.length - runLength(own.map((layer) => blobs.bytes(layer))));
    if (run.length === 0) return;

    using lease = blobs.lease(run);
    const merge = { kind, run, merged: blobs.create(kind, lease.id) };
    await using opener = new LayerOpener();
    await using sources = new AsyncDisposableStack();
    const open = async (id: string): Promise<Layer> =>
      sources.use(await Layer.open(await opener.open(blobs.locate(id), signal), { signal }));
    const inputs = await allOrFirstFailure(run.map(open));
    await mergeLayers(inputs, blobs.path(merge.merged), { compression: false, digest: false, sync: false, signal });
    blobs.written(merge.merged);
    // It is about to stand in for layers that may be safe from power loss.
    await blobs.sync([merge.merged]);

    const applyToSnapshots = (): void =>
      database.transaction(() => {
        for (const snapshot of snapshots.unpublishedWith(run[0])) {
          const shorter = withMerge(snapshot.content, merge);
          if (shorter) snapshots.setContent(snapshot.id, shorter);
        }
      });
    applyToSnapshots();
    await allOrFirstFailure([...this.machines].map((machine) => machine.applyMerge(merge)));
    // A capture that was under way has made its snapshot by now.
    applyToSnapshots();
  }
}
