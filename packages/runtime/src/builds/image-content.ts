import { totalmem } from "node:os";
import { type ImageConfig, type ImageOptions, prepareImage, type RegistryAccess } from "@varve/oci-lazy";
import type { Content } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import type { Host } from "../machine/host.ts";
import { DEFAULT_TEAM } from "../snapshots/details.ts";
import { ImageLayers } from "../snapshots/image-layers.ts";
import type { Lease } from "../store/blobs.ts";
import { checkVariables } from "./variables.ts";

const DEFAULT_MEMORY_MIB = 1024;
const MEMORY_MIB_MIN = 128;
const CPU_COUNT_MAX = 64;
const DISK_MIB_MAX = 2 ** 21;

export interface Shape {
  readonly cpuCount?: number;
  readonly memoryMiB?: number;
  readonly diskMiB?: number;
}

/** On whose behalf an image is read or written. */
export interface ImageAccess {
  readonly team?: string;
  /** Allows only registries, at public addresses, and none of the server's logins. */
  readonly anonymous?: boolean;
  /** Used for this request alone, and never stored. */
  readonly credentials?: RegistryAccess["credentials"];
}

export type ImageRequest = Shape & ImageAccess & Pick<ImageOptions, "signal" | "onProgress">;

export function registryAccess({ anonymous, credentials }: ImageAccess): RegistryAccess {
  return { restricted: anonymous, credentials };
}

export interface ImageContent {
  /** It has no memory, so launching it is a boot. */
  readonly content: Content;
  readonly config: ImageConfig;
  /** Whether the device is larger than its file system, as an image that came as overlaybd has a fixed size. */
  readonly needsGrowing: boolean;
}

/** Fills in the defaults, and refuses what no machine here could have. */
export function checkedShape({ vmm }: Host, shape: Shape): { cpuCount: number; memoryMiB: number } {
  // Emulated CPUs spin on each other's locks, and a second one mostly costs.
  const { cpuCount = vmm.identity.accelerator === "kvm" ? 2 : 1, memoryMiB = DEFAULT_MEMORY_MIB } = shape;
  const hostMiB = Math.floor(totalmem() / 2 ** 20);
  if (!Number.isInteger(cpuCount) || cpuCount < 1 || cpuCount > CPU_COUNT_MAX) {
    throw new RuntimeError("BAD_REQUEST", `A template has 1 to ${CPU_COUNT_MAX} CPUs.`);
  }
  if (!Number.isInteger(memoryMiB) || memoryMiB < MEMORY_MIB_MIN || memoryMiB > hostMiB) {
    throw new RuntimeError(
      "BAD_REQUEST",
      `A template has from ${MEMORY_MIB_MIN} MiB of memory to this host's ${hostMiB}.`,
    );
  }
  const { diskMiB = 1 } = shape;
  if (!Number.isInteger(diskMiB) || diskMiB < 1 || diskMiB > DISK_MIB_MAX) {
    throw new RuntimeError("BAD_REQUEST", "A template's disk has at most 2 TiB.");
  }
  return { cpuCount, memoryMiB };
}

function variablesOf({ env }: ImageConfig): Record<string, string> {
  const pairs = env.flatMap((text) => {
    const equals = text.indexOf("=");
    return equals > 0 ? [[text.slice(0, equals), text.slice(equals + 1)] as const] : [];
  });
  checkVariables(pairs);
  return Object.fromEntries(pairs);
}

/** Converts an image, or finds it converted. `lease` pins its layers. */
export async function imageContent(
  host: Host,
  source: string,
  request: ImageRequest,
  lease: Lease,
): Promise<ImageContent> {
  const { diskMiB, onProgress, anonymous, credentials, team = DEFAULT_TEAM } = request;
  const shape = checkedShape(host, request);
  const signal = AbortSignal.any([host.background.signal, ...(request.signal ? [request.signal] : [])]);
  signal.throwIfAborted();
  const store = new ImageLayers(host.store, lease, signal, anonymous ? team : undefined);
  const image = await prepareImage(source, {
    store,
    diskSize: diskMiB && diskMiB * 2 ** 20,
    access: registryAccess(request),
    // Lazy reads come later, from any server, with that server's own access.
    download: anonymous || credentials !== undefined,
    signal,
    onProgress,
  });
  const disk: string[] = [];
  for (const layer of image.layers) disk.push(await store.blobOf(layer));
  if (image.trace) {
    const lowers = disk.map((layer) => host.store.blobs.locate(layer));
    host.background.run("prefetch an image", () =>
      host.background.abandonable(host.daemon.warm({ lowers, trace: image.trace })),
    );
  }
  const { user, workingDir } = image.config;
  const content = {
    ...shape,
    diskMiB: Math.max(diskMiB ?? 0, Math.ceil(image.virtualSize / 2 ** 20)),
    image: { source, digest: image.digest },
    defaults: { env: variablesOf(image.config), user, workingDir },
    env: {},
    disk,
    sharedDiskLayers: disk.length,
    traces: [],
  };
  return { content, config: image.config, needsGrowing: content.diskMiB * 2 ** 20 > image.virtualSize };
}
