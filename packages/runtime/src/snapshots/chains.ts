import type { Content } from "../content.ts";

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

/** The layers above the template's. */
export function ownLayers(content: Content, kind: ChainKind): string[] {
  return kind === "disk" ? content.disk.slice(content.sharedDiskLayers) : (content.memory?.layers.slice(1) ?? []);
}

export function isAtLimit(content: Content): boolean {
  return Math.max(ownLayers(content, "disk").length, ownLayers(content, "memory").length) >= OWN_LAYERS_MAX;
}

export function isLong(content: Content): boolean {
  return Math.max(ownLayers(content, "disk").length, ownLayers(content, "memory").length) >= OWN_LAYERS_TO_COMPACT;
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

/** Gives `undefined` if the content does not have the run. */
export function withMerge(content: Content, { kind, run, merged }: Merge): Content | undefined {
  const layers = kind === "disk" ? content.disk : (content.memory?.layers ?? []);
  const start = layers.findIndex((_, at) => run.every((layer, index) => layers[at + index] === layer));
  if (start < 0) return undefined;
  const shorter = layers.toSpliced(start, run.length, merged);
  if (kind === "disk") return { ...content, disk: shorter };
  return content.memory && { ...content, memory: { ...content.memory, layers: shorter } };
}
