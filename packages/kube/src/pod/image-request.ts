import type { ImageRequest } from "../varve/images.ts";
import type { Container, Pod } from "./schema.ts";

const MIB = 2 ** 20;
const MEMORY_MIB = { min: 128, withoutLimit: 512 };
const DEFAULT_DISK_MIB = 64 * 1024;

type Shape = Pick<ImageRequest, "cpuCount" | "memoryMB" | "diskSizeMB">;

/** A machine is as large as its limits. A request alone is a floor, as it is for a pod. */
export function shapeOf({ limits, requests }: Container["resources"]): Shape {
  const cpus = limits.cpu || requests.cpu;
  const memory = limits.memory || (requests.memory && Math.max(requests.memory, MEMORY_MIB.withoutLimit * MIB));
  const diskMiB = Math.ceil((limits["ephemeral-storage"] || requests["ephemeral-storage"] || 0) / MIB);
  return {
    cpuCount: cpus ? Math.ceil(cpus) : undefined,
    memoryMB: memory ? Math.max(MEMORY_MIB.min, Math.ceil(memory / MIB)) : undefined,
    diskSizeMB: diskMiB > DEFAULT_DISK_MIB ? diskMiB : undefined,
  };
}

/** All of a pod that goes into its template. */
export function imageRequestOf(namespace: string, { container, securityContext, imagePullSecrets }: Pod): ImageRequest {
  const { image, imagePullPolicy, workingDir, resources } = container;
  const { runAsUser, runAsGroup, runAsNonRoot } = { ...securityContext, ...container.securityContext };
  const isPinned = image.includes("@") || /:(?!latest$)[^/]+$/.test(image);
  return {
    namespace,
    image,
    pullSecrets: imagePullSecrets.map(({ name }) => name),
    pullPolicy: imagePullPolicy ?? (isPinned ? "IfNotPresent" : "Always"),
    ...shapeOf(resources),
    runAsUser,
    runAsGroup,
    runAsNonRoot,
    workingDir: workingDir || undefined,
  };
}
