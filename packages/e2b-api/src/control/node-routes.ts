// The node, as E2B's and AgentENV's operators see theirs.
import { readFile, statfs } from "node:fs/promises";
import { createRequire } from "node:module";
import { availableParallelism, cpus, machine } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";
import { z } from "zod";
import type { Api, RouteContext } from "./api.ts";
import { HttpError } from "./errors.ts";
import { iso, time } from "./views.ts";

const CPU_SAMPLE_MS = 100;
/** Clusters have no IDs: an address reaches only one. */
const NO_CLUSTER = "00000000-0000-0000-0000-000000000000";

const { version }: { version: string } = createRequire(import.meta.url)("../../package.json");

const integers = <Name extends string>(...names: Name[]) =>
  Object.fromEntries(names.map((name) => [name, z.int()])) as Record<Name, z.ZodInt>;
const texts = <Name extends string>(...names: Name[]) =>
  Object.fromEntries(names.map((name) => [name, z.string()])) as Record<Name, z.ZodString>;

const diskSchema = z.object({
  ...texts("mountPoint", "device", "filesystemType"),
  ...integers("usedBytes", "totalBytes"),
});

const nodeSchema = z
  .object({
    ...texts("id", "serviceInstanceID", "clusterID", "version", "commit"),
    ...integers("sandboxCount", "sandboxStartingCount", "sandboxPausedCount", "createSuccesses", "createFails"),
    status: z.enum(["ready", "draining"]),
    statusChangedAt: time,
    cachedBuilds: z.array(z.string()),
    machineInfo: z.object(texts("cpuFamily", "cpuModel", "cpuModelName", "cpuArchitecture")),
    metrics: z.object({
      ...integers("cpuCount", "cpuPercent", "memoryUsedBytes", "memoryTotalBytes"),
      ...integers("allocatedCPU", "allocatedMemoryBytes", "pausedAllocatedCPU", "pausedAllocatedMemoryBytes"),
      ...integers("hugePagesTotal", "hugePagesUsed", "hugePagesReserved", "hugePageSizeBytes"),
      disks: z.array(diskSchema),
    }),
  })
  .meta({ id: "Node" });

/** Reads a file of `name: value` lines, as the kernel writes them. */
async function fieldsOf(path: string): Promise<(name: string) => string> {
  const text = await readFile(path, "utf8");
  return (name) => new RegExp(`^${name}\\s*:\\s*(.*)$`, "m").exec(text)?.[1] ?? "";
}

async function cpuPercent(): Promise<number> {
  const ticks = (): { busy: number; idle: number } =>
    cpus().reduce(
      (sum, { times: { idle, user, nice, sys, irq } }) => ({
        busy: sum.busy + user + nice + sys + irq,
        idle: sum.idle + idle,
      }),
      { busy: 0, idle: 0 },
    );
  const before = ticks();
  await sleep(CPU_SAMPLE_MS);
  const after = ticks();
  const busy = after.busy - before.busy;
  return Math.round((100 * busy) / Math.max(1, busy + after.idle - before.idle));
}

async function diskOf(directory: string): Promise<z.infer<typeof diskSchema>> {
  const [{ bsize, blocks, bfree }, table] = await Promise.all([
    statfs(directory),
    readFile("/proc/self/mounts", "utf8"),
  ]);
  const unescaped = (field: string): string =>
    field.replace(/\\([0-7]{3})/g, (_, octal) => String.fromCharCode(Number.parseInt(octal, 8)));
  // The last mount on the way to the directory hides the earlier ones.
  const [device = "", mountPoint = directory, filesystemType = ""] =
    table
      .split("\n")
      .map((line) => line.split(" ").map(unescaped))
      .findLast(([, point]) => point === "/" || `${directory}/`.startsWith(`${point}/`)) ?? [];
  return { mountPoint, device, filesystemType, usedBytes: (blocks - bfree) * bsize, totalBytes: blocks * bsize };
}

async function nodeView({ runtime, cluster }: RouteContext): Promise<z.infer<typeof nodeSchema>> {
  const node = runtime.node();
  const [cpu, memory, disk, percent] = await Promise.all([
    fieldsOf("/proc/cpuinfo"),
    fieldsOf("/proc/meminfo"),
    diskOf(node.dataDirectory),
    cpuPercent(),
  ]);
  const amount = (name: string): number => Number.parseInt(memory(name), 10) || 0;
  return {
    id: node.id,
    serviceInstanceID: node.instanceId,
    clusterID: NO_CLUSTER,
    version,
    commit: "",
    status: cluster?.isDraining() ? "draining" : "ready",
    statusChangedAt: iso(node.startedAt),
    sandboxCount: node.running,
    sandboxStartingCount: node.starting,
    sandboxPausedCount: node.paused,
    createSuccesses: node.createSuccesses,
    createFails: node.createFails,
    cachedBuilds: [],
    machineInfo: {
      cpuFamily: cpu("cpu family"),
      cpuModel: cpu("model"),
      cpuModelName: cpu("model name"),
      cpuArchitecture: machine(),
    },
    metrics: {
      cpuCount: availableParallelism(),
      cpuPercent: percent,
      memoryUsedBytes: Math.round(node.memory.totalBytes - node.memory.availableBytes),
      memoryTotalBytes: node.memory.totalBytes,
      allocatedCPU: node.allocated.cpuCount,
      allocatedMemoryBytes: node.allocated.memoryMiB * 2 ** 20,
      // A paused sandbox reserves nothing.
      pausedAllocatedCPU: 0,
      pausedAllocatedMemoryBytes: 0,
      hugePagesTotal: amount("HugePages_Total"),
      hugePagesUsed: amount("HugePages_Total") - amount("HugePages_Free"),
      hugePagesReserved: amount("HugePages_Rsvd"),
      hugePageSizeBytes: amount("Hugepagesize") * 1024,
      disks: [disk],
    },
  };
}

export function addNodeRoutes(api: Api, context: RouteContext): void {
  const config = { access: "admin" } as const;
  const querystring = z.object({ clusterID: z.string().default(NO_CLUSTER) });

  api.get(
    "/nodes",
    { config, schema: { summary: "List nodes", querystring, response: { 200: z.array(nodeSchema) } } },
    async ({ query }) => (query.clusterID === NO_CLUSTER ? [await nodeView(context)] : []),
  );

  const params = z.object({ nodeID: z.string() });
  api.get(
    "/nodes/:nodeID",
    { config, schema: { summary: "Describe a node", params, querystring, response: { 200: nodeSchema } } },
    async ({ params, query }) => {
      if (params.nodeID === context.runtime.node().id && query.clusterID === NO_CLUSTER) return nodeView(context);
      throw new HttpError(404, "The node was not found. See GET /nodes.");
    },
  );
}
