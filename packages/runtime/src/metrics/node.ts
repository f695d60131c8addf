import { statfs } from "node:fs/promises";
import type { Registry } from "prom-client";
import type { Transitions } from "../lifecycle/transitions.ts";
import type { Host } from "../machine/host.ts";
import type { WarmPools } from "../machine/pool.ts";
import { describeNode } from "../node-info.ts";
import type { Publisher } from "../snapshots/publisher.ts";
import { addDaemonMetrics } from "./daemon.ts";
import { addReadings } from "./readings.ts";

const RECENT_LOSS_MS = 15 * 60_000;

interface Parts {
  readonly host: Host;
  readonly transitions: Transitions;
  readonly pools: WarmPools;
  readonly publisher: Publisher;
}

function addSandboxMetrics(registry: Registry, { host, transitions }: Parts): void {
  const lostBy = (time: number): number => host.store.sandboxes.endedBy("lost", time).length;
  const read = () => ({
    ...describeNode(host, transitions),
    shelved: transitions.residents.shelved().length,
    lost: lostBy(Date.now()),
  });
  addReadings(registry, read, [
    {
      name: "varve_sandboxes",
      help: "Sandboxes by state. A lost one counts for a day",
      label: "state",
      value: ({ starting, running, paused, shelved, lost }) => ({
        starting,
        running,
        paused: Math.max(0, paused - shelved),
        shelved,
        lost,
      }),
    },
    {
      // From the records and not a counter, which would miss the losses that a server finds as it starts.
      name: "varve_recently_lost_sandboxes",
      help: "Sandboxes lost in the last 15 minutes",
      value: ({ lost }) => lost - lostBy(Date.now() - RECENT_LOSS_MS),
    },
    { name: "varve_allocated_cpus", help: "The running sandboxes' CPUs", value: (it) => it.allocated.cpuCount },
    { name: "varve_memory_limit_bytes", help: "What all VMs together may take", value: (it) => it.memory.totalBytes },
    { name: "varve_memory_available_bytes", help: "What is left of that", value: (it) => it.memory.availableBytes },
    {
      name: "varve_memory_margin_bytes",
      help: "The available memory below which no start is admitted",
      value: () => host.capacity.marginBytes,
    },
    { name: "varve_memory_committed_bytes", help: "All VMs' nominal sizes", value: (it) => it.memory.committedBytes },
    {
      name: "varve_memory_commit_limit_bytes",
      help: "What --overcommit lets the nominal sizes add up to",
      value: (it) => it.memory.commitLimitBytes,
    },
    { name: "varve_waiting_starts", help: "Starts that wait for memory", value: (it) => it.memory.waiting },
  ]);
}

function addPoolMetrics(registry: Registry, { pools }: Parts): void {
  addReadings(registry, () => pools.report(), [
    { name: "varve_pool_ready_vms", help: "Loaded VMs in all warm pools", value: (it) => it.ready },
    { name: "varve_pool_wanted_vms", help: "What the pools would hold, given room", value: (it) => it.wanted },
    { name: "varve_pool_memory_bytes", help: "The private memory of the pools' VMs", value: (it) => it.bytes },
    {
      name: "varve_pool_takes_total",
      help: "Creates, by whether a pool had a VM ready",
      label: "result",
      value: ({ hits, misses }) => ({ hit: hits, miss: misses }),
    },
  ]);
}

function addStorageMetrics(registry: Registry, { host: { store }, publisher }: Parts): void {
  addReadings(registry, () => publisher.backlog(), [
    {
      name: "varve_upload_backlog_snapshots",
      help: "Snapshots and pauses that await publishing",
      value: (it) => it.count,
    },
    { name: "varve_upload_backlog_bytes", help: "Their layers that the repository lacks", value: (it) => it.bytes },
    { name: "varve_upload_backlog_age_seconds", help: "The age of the oldest of them", value: (it) => it.ageMs / 1000 },
    { name: "varve_upload_failing_snapshots", help: "Those whose last attempt failed", value: (it) => it.failing },
  ]);
  addReadings(registry, () => statfs(store.directory.root).catch(() => undefined), [
    { name: "varve_disk_size_bytes", help: "The data directory's file system", value: (it) => it.blocks * it.bsize },
    { name: "varve_disk_free_bytes", help: "What is free of it", value: (it) => it.bavail * it.bsize },
  ]);
}

/** The state of a node, read at each scrape. */
export function addNodeMetrics(registry: Registry, parts: Parts): void {
  addSandboxMetrics(registry, parts);
  addPoolMetrics(registry, parts);
  addStorageMetrics(registry, parts);
  addDaemonMetrics(registry, parts.host.daemon);
}
