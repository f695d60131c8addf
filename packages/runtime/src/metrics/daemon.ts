// The block daemon has no port. Its server reads its counts at each scrape.
import type { BlockDaemon, Statistics } from "@varve/ublk";
import type { Registry } from "prom-client";
import { within } from "../async/settle.ts";
import { addReadings, type Reading } from "./readings.ts";

const ANSWER_MS = 3000;

type Totals = NonNullable<Statistics["totals"]>;

function ofDevices(name: string, help: string, count: keyof Totals["disk"]): Reading<Statistics> {
  const byKind = (totals: Totals): Record<string, number> =>
    Object.fromEntries(Object.entries(totals).map(([kind, counts]) => [kind, counts[count]]));
  return { name, help, label: "kind", value: ({ totals }) => totals && byKind(totals) };
}

const READINGS: readonly Reading<Statistics>[] = [
  { name: "varve_daemon_resident_bytes", help: "The block daemon's memory", value: (it) => it.residentBytes },
  {
    name: "varve_daemon_start_time_seconds",
    help: "When the daemon started",
    value: (it) => it.startedAt && it.startedAt / 1000,
  },
  { name: "varve_daemon_open_layers", help: "Layers that the daemon has open", value: (it) => it.openLayers },
  { name: "varve_daemon_attachments", help: "Attachments of devices", value: (it) => it.devices.length },
  ofDevices("varve_device_reads_total", "Reads of devices", "reads"),
  ofDevices("varve_device_read_bytes_total", "Bytes read from devices", "readBytes"),
  ofDevices("varve_device_writes_total", "Writes to devices", "writes"),
  ofDevices("varve_device_written_bytes_total", "Bytes written to devices", "writtenBytes"),
  ofDevices("varve_device_discards_total", "Discards and zeroings of devices", "discards"),
  ofDevices("varve_device_flushes_total", "Flushes of devices", "flushes"),
  ofDevices("varve_device_errors_total", "Requests that a device failed", "errors"),
  {
    name: "varve_cache_used_bytes",
    help: "The size of the cache for remote layers",
    value: (it) => it.cache.usedBytes,
  },
  { name: "varve_cache_limit_bytes", help: "The limit of the cache", value: (it) => it.cache.limitBytes },
  {
    name: "varve_cache_reads_total",
    help: "Reads of remote layers, by whether the cache had their bytes ready",
    label: "result",
    value: ({ cache: { counts } }) => counts && { hit: counts.hits, miss: counts.misses },
  },
  {
    name: "varve_cache_read_bytes_total",
    help: "Bytes read from remote layers, by whether the cache had them ready",
    label: "result",
    value: ({ cache: { counts } }) => counts && { hit: counts.hitBytes, miss: counts.missBytes },
  },
  {
    name: "varve_cache_fetched_bytes_total",
    help: "Bytes fetched into the cache, prefetches among them",
    value: ({ cache }) => cache.counts?.fetchedBytes,
  },
  {
    name: "varve_peer_bytes_total",
    help: "Bytes of layers received from peers, and served to them",
    label: "direction",
    value: ({ peers }) => peers && { received: peers.peerBytes, served: peers.servedBytes },
  },
  {
    name: "varve_peer_origin_bytes_total",
    help: "Bytes of shared layers that came from their origin instead",
    value: ({ peers }) => peers?.originBytes,
  },
  {
    name: "varve_peer_failures_total",
    help: "Requests that a peer left unanswered, or answered with bytes that did not match their digest",
    label: "reason",
    value: ({ peers }) => peers && { unanswered: peers.failures, forged: peers.forgeries },
  },
];

export function addDaemonMetrics(registry: Registry, daemon: BlockDaemon): void {
  // A daemon that hangs has one question outstanding, and does not hold the rest of a scrape up.
  let asking: Promise<Statistics> | undefined;
  const read = (): Promise<Statistics | undefined> => {
    asking ??= daemon.statistics().finally(() => {
      asking = undefined;
    });
    return within(ANSWER_MS, asking, () => new Error("The daemon is silent.")).catch(() => undefined);
  };
  addReadings(registry, read, READINGS);
  addReadings(registry, async () => Number((await read()) !== undefined), [
    { name: "varve_daemon_up", help: "1 if the block daemon answered this scrape", value: (up) => up },
  ]);
}
