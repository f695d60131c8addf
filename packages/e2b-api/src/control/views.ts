// The bodies of E2B's replies, with Varve's additions.
import type { SandboxInfo, SnapshotInfo } from "@varve/runtime";
import { z } from "zod";
import { ENVD_VERSION } from "../envd/wire.ts";
import { limitsSchema, onNodeLoss } from "./create-requests.ts";

export const time = z.iso.datetime();
export const iso = (time: number): string => new Date(time).toISOString();

const resources = { cpuCount: z.int(), memoryMB: z.int(), diskSizeMB: z.int() };
const strings = z.array(z.string()).readonly();
const safetySchema = z.object({
  powerLoss: z.boolean(),
  nodeLoss: z.boolean(),
  published: z.boolean(),
  problem: z.string().optional(),
});

const identitySchema = z.object({
  sandboxID: z.string(),
  templateID: z.string(),
  alias: z.string().optional(),
  clientID: z.string(),
  envdVersion: z.string(),
});

function identity(sandbox: SandboxInfo): z.infer<typeof identitySchema> {
  const { id: sandboxID, templateId: templateID, templateName: alias } = sandbox;
  return { sandboxID, templateID, alias, clientID: "varve", envdVersion: ENVD_VERSION };
}

const access = { domain: z.string(), envdAccessToken: z.string().optional() };

export const connectionSchema = identitySchema
  .extend({ ...access, trafficAccessToken: z.string().optional() })
  .meta({ id: "Sandbox" });

export type Connection = z.infer<typeof connectionSchema>;

/** Without a domain an SDK would fall back on E2B's cloud. */
export function connection(sandbox: SandboxInfo, domain: string): Connection {
  const { accessToken: envdAccessToken, trafficToken: trafficAccessToken } = sandbox;
  return { ...identity(sandbox), domain, envdAccessToken, trafficAccessToken };
}

const mountSchema = z.object({
  name: z.string(),
  path: z.string(),
  subPath: z.string().optional(),
  readOnly: z.boolean().optional(),
});

export const listedSchema = identitySchema
  .extend({
    ...resources,
    team: z.string(),
    nodeID: z.string(),
    state: z.enum(["running", "paused"]),
    startedAt: time,
    endAt: time,
    pausedRetentionSeconds: z.int().nullable(),
    expiresAt: time.nullable(),
    metadata: z.record(z.string(), z.string()),
    volumeMounts: z.array(mountSchema).readonly(),
    safety: safetySchema.optional(),
    shelved: z.boolean().optional().describe("The node paused it for lack of memory, and any use wakes it"),
  })
  .meta({ id: "ListedSandbox" });

export function listed(sandbox: SandboxInfo, nodeID: string): z.infer<typeof listedSchema> {
  const { cpuCount, memoryMiB: memoryMB, diskMiB: diskSizeMB, team, state, metadata, pause, retentionMs } = sandbox;
  return {
    ...identity(sandbox),
    cpuCount,
    memoryMB,
    diskSizeMB,
    team,
    nodeID,
    state,
    startedAt: iso(sandbox.startedAt),
    endAt: iso(sandbox.endsAt),
    pausedRetentionSeconds: retentionMs ? retentionMs / 1000 : null,
    expiresAt: retentionMs && pause && !pause.shelved ? iso(sandbox.endsAt + retentionMs) : null,
    metadata,
    volumeMounts: sandbox.volumeMounts,
    safety: pause?.safety,
    shelved: pause?.shelved,
  };
}

export const detailSchema = listedSchema
  .extend({
    ...access,
    allowInternetAccess: z.boolean().nullable(),
    network: z.object({
      allowPublicTraffic: z.boolean(),
      allowOut: strings.optional(),
      denyOut: strings.optional(),
      dnsServers: strings.optional(),
      maskRequestHost: z.string().optional(),
      httpsPorts: z.array(z.int()).readonly().optional(),
    }),
    limits: limitsSchema,
    lifecycle: z.object({ onTimeout: z.enum(["kill", "pause"]), autoResume: z.boolean() }),
    onNodeLoss,
    pauseMode: z.enum(["full", "filesystem"]).optional(),
  })
  .meta({ id: "SandboxDetail" });

export function detail(sandbox: SandboxInfo, nodeID: string, domain: string): z.infer<typeof detailSchema> {
  const { onTimeout, wakeOnTraffic: autoResume, pause, maskRequestHost, httpsPorts, diskLimits } = sandbox;
  const { allowInternetAccess = null, ...egress } = sandbox.network ?? {};
  return {
    ...listed(sandbox, nodeID),
    domain,
    envdAccessToken: sandbox.accessToken,
    allowInternetAccess,
    network: { ...egress, allowPublicTraffic: sandbox.trafficToken === undefined, maskRequestHost, httpsPorts },
    limits: {
      ...sandbox.bandwidth,
      diskBytesPerSecond: diskLimits?.bytesPerSecond,
      diskOperationsPerSecond: diskLimits?.operationsPerSecond,
    },
    lifecycle: { onTimeout: onTimeout === "kill" ? "kill" : "pause", autoResume },
    onNodeLoss: sandbox.onNodeLoss ?? "lose",
    pauseMode: pause && (pause.memory ? "full" : "filesystem"),
  };
}

export const snapshotSchema = z
  .object({
    ...resources,
    snapshotID: z.string(),
    names: strings,
    kind: z.enum(["template", "snapshot"]),
    team: z.string().optional(),
    sandboxID: z.string().optional(),
    createdAt: time,
    updatedAt: time,
    image: z.string(),
    memory: z.boolean(),
    layers: z.object({ disk: z.int(), memory: z.int() }),
    safety: safetySchema,
  })
  .meta({ id: "Snapshot" });

export function snapshotView(snapshot: SnapshotInfo): z.infer<typeof snapshotSchema> {
  const { id, names, kind, team, sandboxId, cpuCount, memoryMiB, diskMiB, image, memory, safety } = snapshot;
  return {
    snapshotID: id,
    names,
    kind,
    team,
    sandboxID: sandboxId,
    createdAt: iso(snapshot.createdAt),
    // A snapshot never changes. AgentENV's clients need the field.
    updatedAt: iso(snapshot.createdAt),
    cpuCount,
    memoryMB: memoryMiB,
    diskSizeMB: diskMiB,
    image,
    memory,
    layers: { disk: snapshot.diskLayers, memory: snapshot.memoryLayers },
    safety,
  };
}
