import { trimHeap } from "@varve/native";
import type { Host } from "./machine/host.ts";
import type { ExpiryPolicy } from "./repository/expiry.ts";
import type { Catalog } from "./snapshots/catalog.ts";
import type { Collector } from "./snapshots/collector.ts";

const SWEEP_MS = 1000;
const EVICT_MS = 10_000;
const TRIM_MS = 10_000;
const REFRESH_MS = 10_000;
const COLLECT_MS = 15 * 60_000;
/** Reading a large repository takes long, and gets at most this share of the time. */
const REFRESH_SHARE = 0.05;

/** Starts the periodic work that keeps the disk, the records and the heap tidy. */
export function startHousekeeping(
  { store, background }: Host,
  catalog: Catalog,
  collector: Collector,
  expiry?: ExpiryPolicy,
): void {
  background.every(SWEEP_MS, "free unused layers", () => store.sweeper.sweep());
  background.every(SWEEP_MS, "delete from the repository", () => background.abandonable(store.removals.drain()));
  background.every(EVICT_MS, "drop local copies", async () => {
    await store.sweeper.evict();
    store.database.keepReserve();
  });
  // The server would otherwise stay as large as its busiest moment made it.
  background.every(TRIM_MS, "give freed memory back", trimHeap);
  background.every(COLLECT_MS, "collect garbage", () =>
    background.abandonable(collector.collect({ expiry, keepCopies: true })),
  );
  if (store.ownership.enabled) background.every(SWEEP_MS, "tell the cluster of changes", () => store.ownership.retry());
  if (!store.shared) return;
  background.every(REFRESH_MS, "read the repository", async () => {
    const startedAt = performance.now();
    await background.abandonable(catalog.refresh());
    await background.sleep((performance.now() - startedAt) / REFRESH_SHARE);
  });
}
