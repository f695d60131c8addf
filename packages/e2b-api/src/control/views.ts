// The bodies of E2B's replies.
import type { SandboxInfo, SnapshotInfo } from "@varve/runtime";
import { ENVD_VERSION } from "../envd/index.ts";

const iso = (time: number): string => new Date(time).toISOString();

function identity(sandbox: SandboxInfo): object {
  const { id: sandboxID, templateId: templateID, templateName: alias } = sandbox;
  return { sandboxID, templateID, alias, clientID: "varve", envdVersion: ENVD_VERSION };
}

/** Without a domain an SDK would fall back on E2B's cloud. */
export function connection(sandbox: SandboxInfo, domain: string): object {
  return {
    ...identity(sandbox),
    domain,
    envdAccessToken: sandbox.accessToken,
    trafficAccessToken: sandbox.trafficToken,
  };
}

export function listed(sandbox: SandboxInfo): object {
  const { cpuCount, memoryMiB: memoryMB, diskMiB: diskSizeMB, state, metadata, pause } = sandbox;
  const times = { startedAt: iso(sandbox.startedAt), endAt: iso(sandbox.endsAt) };
  // A pause never expires. Python's SDK needs both fields even so.
  const retention = { pausedRetentionSeconds: null, expiresAt: null };
  return {
    ...identity(sandbox),
    ...times,
    ...retention,
    cpuCount,
    memoryMB,
    diskSizeMB,
    state,
    metadata,
    safety: pause?.safety,
  };
}

export function detail(sandbox: SandboxInfo, domain: string): object {
  const { onTimeout, wakeOnTraffic: autoResume, pause } = sandbox;
  return {
    ...listed(sandbox),
    domain,
    envdAccessToken: sandbox.accessToken,
    allowInternetAccess: false,
    network: { allowPublicTraffic: sandbox.trafficToken === undefined },
    lifecycle: { onTimeout: onTimeout === "kill" ? "kill" : "pause", autoResume },
    pauseMode: pause && (pause.memory ? "full" : "filesystem"),
  };
}

export function snapshotView(snapshot: SnapshotInfo): object {
  const { id, names, kind, sandboxId, cpuCount, memoryMiB, diskMiB, image, memory, safety } = snapshot;
  return {
    snapshotID: id,
    names,
    kind,
    sandboxID: sandboxId,
    createdAt: iso(snapshot.createdAt),
    cpuCount,
    memoryMB: memoryMiB,
    diskSizeMB: diskMiB,
    image,
    memory,
    layers: { disk: snapshot.diskLayers, memory: snapshot.memoryLayers },
    safety,
  };
}
