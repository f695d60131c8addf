import type { Runtime } from "@varve/runtime";
import type { Background } from "@varve/runtime/internal";
import { put, type Write } from "../etcd/etcd.ts";
import { LAYERS, LOADS, type Load, NODES, type NodeRecord } from "../records.ts";
import { summarise } from "../scheduler/layer-summary.ts";
import type { Seat } from "./seat.ts";

const LOAD_MS = 1000;
const LAYERS_MS = 5000;
/** A smaller change in free memory, as a share of all, is not worth a write to etcd. */
const NOTABLE_SHARE = 0.02;

interface Parts {
  readonly runtime: Runtime;
  readonly seat: Seat;
  readonly background: Background;
  describe(): NodeRecord;
  /** Digests, the most useful first. */
  cachedLayers(): Promise<string[]>;
}

/** Tells schedulers of a node and its load. An idle node writes nothing. */
export class Announcer {
  layers = "";
  readonly #parts: Parts;
  #told: { readonly node: string; readonly load: Load } | undefined;

  constructor(parts: Parts) {
    this.#parts = parts;
    parts.background.every(LOAD_MS, "report the load", () => this.announce().catch(() => {}));
    parts.background.every(LAYERS_MS, "list the cached layers", async () => {
      const summary = summarise(await parts.cachedLayers());
      const { seat } = parts;
      if (summary === this.layers || !seat.connected || !seat.taken) return;
      await seat.transact([], [put(LAYERS, seat.nodeId, { summary }, seat.taken.lease)]);
      this.layers = summary;
    });
  }

  load(): Load {
    const { memory, running, starting, paused } = this.#parts.runtime.node();
    const { totalBytes, availableBytes, committedBytes, commitLimitBytes } = memory;
    return {
      totalBytes,
      availableBytes,
      committedBytes,
      commitLimitBytes,
      running,
      starting,
      paused,
    };
  }

  /** For a new lease. */
  writes(lease: string): Write[] {
    const { nodeId } = this.#parts.seat;
    this.#told = undefined;
    return [
      put(NODES, nodeId, this.#parts.describe(), lease),
      put(LOADS, nodeId, this.load(), lease),
      put(LAYERS, nodeId, { summary: this.layers }, lease),
    ];
  }

  /** Writes what has changed. */
  async announce(): Promise<void> {
    const { seat } = this.#parts;
    const { lease } = seat.check();
    const [node, load, told] = [this.#parts.describe(), this.load(), this.#told];
    const isSameNode = JSON.stringify(node) === told?.node;
    if (isSameNode && isAlike(load, told.load)) return;
    const writes = [
      put(LOADS, seat.nodeId, load, lease),
      ...(isSameNode ? [] : [put(NODES, seat.nodeId, node, lease)]),
    ];
    this.#told = undefined;
    await seat.transact([], writes);
    this.#told = { node: JSON.stringify(node), load };
  }
}

function isAlike(one: Load, other: Load): boolean {
  const exact = ["running", "starting", "paused", "committedBytes"] as const;
  return (
    exact.every((name) => one[name] === other[name]) &&
    Math.abs(one.availableBytes - other.availableBytes) < NOTABLE_SHARE * one.totalBytes
  );
}
