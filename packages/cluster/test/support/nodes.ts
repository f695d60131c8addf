import { hash } from "node:crypto";
import type { VmmIdentity } from "@varve/runtime/internal";
import type { Load, Needs, NodeRecord } from "../../src/records.ts";

export const GiB = 2 ** 30;

export const VMM: VmmIdentity = {
  ...{ name: "firecracker", version: "1.16.1", accelerator: "kvm", hardware: 1, cpuVendor: "GenuineIntel" },
  cpuFeatures: ["avx2", ...Array.from({ length: 120 }, (_, index) => `feature_${index}`)],
};

export function nodeOf(id: string, changes: Partial<NodeRecord> = {}): NodeRecord {
  return { id, name: id, url: `http://${id}.invalid`, labels: {}, vmm: VMM, draining: false, ...changes };
}

export function loadOf(changes: Partial<Load> = {}): Load {
  const memory = { totalBytes: 64 * GiB, availableBytes: 60 * GiB, committedBytes: 0, commitLimitBytes: 640 * GiB };
  return { ...memory, running: 0, starting: 0, paused: 0, ...changes };
}

export function layerOf(name: string, size: number): Needs["layers"][number] {
  return { digest: `sha256:${hash("sha256", name)}`, size };
}
