import type { Content, Drive } from "../content.ts";

export type ChainKind = "disk" | "memory";

/** A chain is compacted when it has this many layers above the shared ones. */
const OWN_LAYERS_TO_COMPACT = 12;
/** At this many, a capture waits for the compaction. */
const OWN_LAYERS_MAX = 20;
const RUN_LAYERS_MIN = 6;

export interface Merge {
  readonly kind: ChainKind;
  /** Adjacent layers, bottom first. */
  readonly run: readonly string[];
  readonly merged: string;
}

/** The layers of one stack that compaction may merge. */
export interface Chain {
  readonly kind: ChainKind;
  readonly layers: readonly string[];
}

/** What lies above the template's layers, and above each writable drive's image. */
export function chainsOf(content: Content | undefined): Chain[] {
  if (!content) return [];
  const { memory, disk, sharedDiskLayers, drives = [] } = content;
  const driveLayers = drives.filter((drive) => !drive.readOnly).map((drive) => drive.layers.slice(drive.sharedLayers));
  return [
    { kind: "memory", layers: memory?.layers.slice(1) ?? [] },
    ...[disk.slice(sharedDiskLayers), ...driveLayers].map((layers): Chain => ({ kind: "disk", layers })),
  ];
}

export function isAtLimit(content: Content): boolean {
  return chainsOf(content).some(({ layers }) => layers.length >= OWN_LAYERS_MAX);
}

export function isLong({ layers }: Chain): boolean {
  return layers.length >= OWN_LAYERS_TO_COMPACT;
}

/**
 * Gives how many of the top layers to merge. The run grows down over layers no larger than twice itself, so a large old
 * layer is rewritten only when about as much has piled up on it.
 */
export function runLength(sizes: readonly number[]): number {
  if (sizes.length < OWN_LAYERS_TO_COMPACT) return 0;
  let length = 0;
  for (let bytes = 0; length < sizes.length; length++) {
    const next = sizes[sizes.length - 1 - length];
    if (length >= RUN_LAYERS_MIN && sizes.length - length < OWN_LAYERS_TO_COMPACT - 1 && next > 2 * bytes) break;
    bytes += next;
  }
  return length;
}

/** Each of these gives `undefined` if it does not find the run. */
export function withMergeInLayers(layers: readonly string[], { run, merged }: Merge): string[] | undefined {
  const start = layers.findIndex((_, at) => run.every((layer, index) => layers[at + index] === layer));
  return start < 0 ? undefined : layers.toSpliced(start, run.length, merged);
}

export function withMergeInDrive(drive: Drive, merge: Merge): Drive | undefined {
  const own = drive.readOnly ? undefined : withMergeInLayers(drive.layers.slice(drive.sharedLayers), merge);
  return own && { ...drive, layers: [...drive.layers.slice(0, drive.sharedLayers), ...own] };
}

export function withMerge(content: Content, merge: Merge): Content | undefined {
  const { memory, drives } = content;
  if (merge.kind === "memory") {
    const layers = withMergeInLayers(memory?.layers ?? [], merge);
    return memory && layers && { ...content, memory: { ...memory, layers } };
  }
  const disk = withMergeInLayers(content.disk, merge);
  if (disk) return { ...content, disk };
  if (!drives?.some((drive) => withMergeInDrive(drive, merge))) return undefined;
  return { ...content, drives: drives.map((drive) => withMergeInDrive(drive, merge) ?? drive) };
}
