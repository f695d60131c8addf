// Has the guest give back memory that it holds but does not use. The balloon then reports the freed pages to the host.
import { Batch } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { O, O_SAFE, SYS } from "./linux.ts";
import { readText, whereItCanBeDone } from "./optional.ts";

const CGROUPS = "/sys/fs/cgroup";
/** Cache stays charged to the cgroup that read it, so the root cgroup's is the template's, which costs a sandbox nothing. */
const OWN_CGROUP = `${CGROUPS}/sandbox`;
const KDAMONDS = "/sys/kernel/mm/damon/admin/kdamonds";
const TEXT_BYTES = 64 << 10;
/** One pass marks each page, and the next takes those that nothing has used since. */
const PASS_US = 45_000_000;
/** 32 KiB. The default of 2 MiB leaves behind every such block that has one page in use. */
const REPORTING_ORDER_MIN = 3;
const REPORTING_ORDER_MAX = 10;
/** Firecracker maps each reported block anew, and cannot allocate past `vm.max_map_count`, by default 65,530 mappings. */
const REPORTING_BLOCKS_MAX = 60_000;
const PAGE_BYTES = 4096;
const UNLIMITED = 2 ** 32 - 1;
const RAM_RANGES_MAX = 8;
const PROCESSES_MAX = 4096;

type Setting = readonly [path: string, value: string | number];

/** Free memory is reported in blocks of two to this power pages. */
export function reportingOrder(ramBytes: number): number {
  const order = Math.ceil(Math.log2(ramBytes / PAGE_BYTES / REPORTING_BLOCKS_MAX));
  return Math.min(Math.max(order, REPORTING_ORDER_MIN), REPORTING_ORDER_MAX);
}

/** DAMON's own sampling would wake an idle guest often, so every region matches, and filters judge each page. */
function damonSettings(ram: readonly (readonly [number, number])[]): Setting[] {
  const context = `${KDAMONDS}/0/contexts/0`;
  const regions = `${context}/targets/0/regions`;
  const scheme = `${context}/schemes/0`;
  return [
    [`${KDAMONDS}/nr_kdamonds`, 1],
    [`${KDAMONDS}/0/contexts/nr_contexts`, 1],
    [`${context}/operations`, "paddr"],
    [`${context}/monitoring_attrs/intervals/sample_us`, PASS_US],
    [`${context}/monitoring_attrs/intervals/aggr_us`, PASS_US],
    [`${context}/monitoring_attrs/nr_regions/max`, 16],
    [`${context}/targets/nr_targets`, 1],
    [`${regions}/nr_regions`, ram.length],
    ...ram.flatMap(([start, end], index): Setting[] => [
      [`${regions}/${index}/start`, start],
      [`${regions}/${index}/end`, end],
    ]),
    [`${context}/schemes/nr_schemes`, 1],
    [`${scheme}/action`, "pageout"],
    [`${scheme}/access_pattern/sz/max`, 2 ** 50],
    [`${scheme}/access_pattern/nr_accesses/max`, UNLIMITED],
    [`${scheme}/access_pattern/age/max`, UNLIMITED],
    [`${scheme}/filters/nr_filters`, 3],
    [`${scheme}/filters/0/type`, "anon"],
    [`${scheme}/filters/0/matching`, "Y"],
    [`${scheme}/filters/1/type`, "memcg"],
    [`${scheme}/filters/1/memcg_path`, "/"],
    [`${scheme}/filters/1/matching`, "Y"],
    [`${scheme}/filters/2/type`, "young"],
    [`${scheme}/filters/2/matching`, "Y"],
    [`${KDAMONDS}/0/state`, "on"],
  ];
}

/** Stops at the first failure. A kernel of the operator's choice may lack a file, and then only keeps more memory. */
async function write(channel: Channel, settings: readonly Setting[]): Promise<void> {
  const batch = new Batch();
  for (const [path, value] of settings) {
    const text = Buffer.from(`${value}`);
    batch.call(SYS.write, [batch.call(SYS.open, [path, O_SAFE | O.WRONLY], { opens: "for-batch" }), text, text.length]);
  }
  await whereItCanBeDone(channel.run(batch));
}

export async function startReclaim(channel: Channel): Promise<void> {
  const making = new Batch();
  making.call(SYS.mkdir, [OWN_CGROUP, 0o755], { tolerate: "any" });
  await channel.run(making);
  const [pids = "", iomem = ""] = await Promise.all(
    [`${CGROUPS}/cgroup.procs`, "/proc/iomem"].map((path) => readText(channel, path, TEXT_BYTES)),
  );
  const ram = [...iomem.matchAll(/^([0-9a-f]+)-([0-9a-f]+) : System RAM$/gm)]
    .map(([, start, last]) => [Number.parseInt(start, 16), Number.parseInt(last, 16) + 1] as const)
    .filter(([start]) => start >= 2 ** 20);
  await write(channel, [[`${CGROUPS}/cgroup.subtree_control`, "+memory"]]);
  for (const pid of pids.match(/\d+/g)?.slice(0, PROCESSES_MAX) ?? []) {
    await write(channel, [[`${OWN_CGROUP}/cgroup.procs`, pid]]);
  }
  const order = reportingOrder(ram.reduce((sum, [start, end]) => sum + end - start, 0));
  await write(channel, [["/sys/module/page_reporting/parameters/page_reporting_order", order]]);
  // Compacting ahead of need wakes an idle guest twice a second, and each page that it moves stops being shared.
  await write(channel, [["/proc/sys/vm/compaction_proactiveness", 0]]);
  await write(channel, damonSettings(ram.slice(0, RAM_RANGES_MAX)));
}

/** Gives up the sandbox's own cache at once, cold or not. */
export async function dropCaches(channel: Channel): Promise<void> {
  const syncing = new Batch();
  syncing.call(SYS.sync, []);
  await channel.run(syncing);
  await write(channel, [[`${OWN_CGROUP}/memory.reclaim`, "1T"]]);
}
