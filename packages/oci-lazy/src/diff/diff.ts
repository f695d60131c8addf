import type { Stack } from "@varve/overlaybd";
import { runJob } from "../jobs/run.ts";
import { LayerOpener } from "../lazy/opener.ts";
import { type LayerLocation, layerIdentity } from "../location.ts";
import type { FileChange } from "./change.ts";

export interface DiffOptions {
  /** By default one without a cache. */
  readonly opener?: LayerOpener;
  readonly signal?: AbortSignal;
}

/**
 * Lists the files that differ between the ext4 file systems of two stacks, each bottom first, without mounting either.
 * Changes come depth first, by name. It reads all metadata, but no file data that lies in layers which both share.
 */
export async function* diffStacks(
  before: readonly LayerLocation[],
  after: readonly LayerLocation[],
  options: DiffOptions = {},
): AsyncGenerator<FileChange> {
  const { signal } = options;
  await using cleanup = new AsyncDisposableStack();
  const opener = options.opener ?? cleanup.use(new LayerOpener());
  const stacks = [
    cleanup.use(await opener.openStack(before, signal)),
    cleanup.use(await opener.openStack(after, signal)),
  ];
  let shared = 0;
  while (before[shared] && after[shared] && layerIdentity(before[shared]) === layerIdentity(after[shared])) shared++;
  const request = { kind: "diff", differing: await coveredRanges(stacks, shared, signal) } as const;
  for await (const batch of runJob<FileChange[]>({
    request,
    failure: "Cannot compare the disks",
    devices: stacks,
    signal,
  })) {
    yield* batch;
  }
}

/** What the layers above the first `shared` decide in either stack, as ascending pairs of a position and a length. */
async function coveredRanges(stacks: Stack[], shared: number, signal?: AbortSignal): Promise<number[]> {
  const extents: { position: number; length: number }[] = [];
  for (const layer of stacks.flatMap(({ layers }) => layers.slice(shared))) {
    for (const { position, length } of await layer.extents(signal)) extents.push({ position, length });
  }
  const ranges: number[] = [];
  let end = -1;
  for (const { position, length } of extents.sort((a, b) => a.position - b.position)) {
    if (position > end) ranges.push(position, 0);
    end = Math.max(end, position + length);
    ranges[ranges.length - 1] = end - ranges[ranges.length - 2];
  }
  return ranges;
}
