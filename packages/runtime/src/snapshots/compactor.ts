import pLimit from "p-limit";
import type { Background } from "../async/background.ts";
import { allOrFirstFailure } from "../async/settle.ts";
import type { Content } from "../content.ts";
import { mergeBlobs } from "../store/merging.ts";
import type { Store } from "../store/store.ts";
import { type Chain, chainsOf, isLong, type Merge, runLength, withMerge, withMergeInLayers } from "./chains.ts";

/** A live machine, which swaps a run of its layers for their merge if it has that run. */
export interface MergeTaker {
  applyMerge(merge: Merge): Promise<void>;
}

/** Keeps chains short. One merge serves every machine, volume and unpublished snapshot that has its run. */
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
  compact(current: () => Content | undefined): Promise<void> {
    return this.compactChains(() => chainsOf(current()));
  }

  async compactChains(current: () => readonly Chain[]): Promise<void> {
    if (!current().some(isLong)) return;
    await this.#oneAtATime(async () => {
      for (let index = 0; index < current().length; index++) await this.#merge(current()[index]);
    });
  }

  async #merge({ kind, layers: own }: Chain): Promise<void> {
    const { blobs, snapshots, checkouts, database } = this.#store;
    const { signal } = this.#background;
    signal.throwIfAborted();
    const run = own.slice(own.length - runLength(own.map((layer) => blobs.bytes(layer))));
    if (run.length === 0) return;

    using lease = blobs.lease(run);
    const merge = { kind, run, merged: await mergeBlobs(blobs, run, lease, signal) };
    // It is about to stand in for layers that may be safe from power loss.
    await blobs.sync([merge.merged]);

    const applyToRecords = (): void =>
      database.transaction(() => {
        for (const snapshot of snapshots.unpublishedWith(run[0])) {
          const shorter = withMerge(snapshot.content, merge);
          if (shorter) snapshots.setContent(snapshot.id, shorter);
        }
        for (const checkout of checkouts.withLayer(run[0])) {
          checkouts.save({ ...checkout, layers: withMergeInLayers(checkout.layers, merge) ?? checkout.layers });
        }
      });
    applyToRecords();
    await allOrFirstFailure([...this.machines].map((machine) => machine.applyMerge(merge)));
    // A capture that was under way has made its snapshot by now.
    applyToRecords();
  }
}
