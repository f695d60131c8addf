import { execFileSync } from "node:child_process";
import { copyFile, open, rm } from "node:fs/promises";
import { join } from "node:path";
import { setImmediate } from "node:timers/promises";
import { alignedBuffer } from "@varve/native";
import { Disk, LayerWriter, Stack } from "@varve/overlaybd";
import { findExtent, type IndexArrays } from "../../packages/overlaybd/src/extents/extent-index.ts";
import { LENGTH_MASK, WORDS } from "../../packages/overlaybd/src/extents/extents.ts";
import {
  adjoiningPages,
  baselineInC,
  dealtLayers,
  PAGE,
  perSecond,
  randomNumbers,
  realPages,
  scatteredRanges,
  shuffled,
} from "../layers/workloads.ts";
import { type BenchContext, elapsedMs, type Row } from "../row.ts";

const GIB_PAGES = 2 ** 30 / PAGE;
const CHECKSUM_BYTES = 4;

function millionMappings({ directory, small }: BenchContext): Promise<string[]> {
  return dealtLayers(directory, scatteredRanges(small ? 10_000 : 1_000_000));
}

function binarySearch(extents: Uint32Array, sector: number): number {
  let low = 0;
  for (let high = (extents.length / WORDS) | 0; low < high; ) {
    const middle = (low + high) >>> 1;
    if (extents[middle * WORDS] + (extents[middle * WORDS + 2] & LENGTH_MASK) > sector) high = middle;
    else low = middle + 1;
  }
  return low * WORDS;
}

// Each side has a loop of its own, so that neither pays for a call that cannot be inlined.
function searchAll(extents: Uint32Array, sectors: Uint32Array): number {
  let sum = 0;
  for (let i = 0; i < sectors.length; i++) sum ^= binarySearch(extents, sectors[i]);
  return sum;
}

function lookUpAll(index: IndexArrays, sectors: Uint32Array): number {
  let sum = 0;
  for (let i = 0; i < sectors.length; i++) sum ^= findExtent(index, sectors[i]);
  return sum;
}

/** Gives the place of the first page from `first` on that is not cached. */
function readCachedPages(stack: Stack, pages: Uint32Array, first: number, buffer: Uint8Array): number {
  let i = first;
  while (i < pages.length && stack.tryRead(pages[i] * PAGE, PAGE, buffer, 0)) i++;
  return i;
}

/** A system that reclaims idle pages makes a few reads miss, on either side. */
async function readRate(stack: Stack, pages: Uint32Array): Promise<number> {
  const buffer = alignedBuffer(PAGE);
  const ms = await elapsedMs(async () => {
    for (
      let i = readCachedPages(stack, pages, 0, buffer);
      i < pages.length;
      i = readCachedPages(stack, pages, i + 1, buffer)
    ) {
      await stack.read(pages[i] * PAGE, PAGE, buffer);
    }
  });
  return (1000 * pages.length) / ms;
}

function writePages(disk: Disk, pages: Uint32Array): void {
  const page = alignedBuffer(PAGE).fill(1);
  for (let i = 0; i < pages.length; i++) disk.write(pages[i] * PAGE, PAGE, page, 0);
}

/** Runs `work` on a new disk in a directory of its own, and removes both without ever syncing. */
async function onFreshDisk(
  parent: string,
  pages: number,
  work: (disk: Disk, directory: string) => Promise<number>,
): Promise<number> {
  const upper = join(parent, "upper");
  await using cleanup = new AsyncDisposableStack();
  cleanup.defer(() => rm(upper, { recursive: true }));
  const disk = await Disk.open({ upper, size: pages * PAGE });
  cleanup.defer(() => disk.close({ flush: false }));
  return await work(disk, upper);
}

/** Written as the layers are, in large pieces, so that the page cache holds both alike. */
async function flatFile(path: string, pages: number): Promise<string> {
  await using file = await open(path, "w");
  const piece = Buffer.alloc((pages / 16) * PAGE, 1);
  for (let i = 0; i < 16; i++) await file.write(piece);
  await file.sync();
  return path;
}

export const rows: Row[] = [
  {
    id: "lookup-1m",
    unit: "lookups/s",
    rounds: 9,
    async prepare(context) {
      const stack = context.cleanup.use(await Stack.open(await millionMappings(context)));
      const { index } = stack;
      const sectors = randomNumbers(context.small ? 10_000 : 1_000_000, stack.size / 512);
      context.note(
        `${index.extents.length / WORDS} mappings with random lengths and gaps; both sides are TypeScript over the same array`,
      );
      const sums = new Set<number>();
      const agreeing = (search: () => number): number =>
        perSecond(sectors.length, () => {
          if (sums.add(search()).size > 1) throw new Error("The two searches disagree.");
        });
      return {
        value: () => agreeing(() => lookUpAll(index, sectors)),
        baseline: () => agreeing(() => searchAll(index.extents, sectors)),
      };
    },
  },
  {
    id: "read-4k-16-layers",
    unit: "reads/s",
    rounds: 11,
    async prepare({ directory, small, cleanup, note }) {
      const units = small ? 1024 : GIB_PAGES;
      const stack = cleanup.use(await Stack.open(await dealtLayers(directory, adjoiningPages(units))));
      const flat = await flatFile(join(directory, "flat"), units);
      const pages = randomNumbers(units, units);
      const pread = baselineInC(directory, "read", pages);
      note(`${units} pages dealt at random to 16 layers: ${stack.index.extents.length / WORDS} mappings`);
      return { value: () => readRate(stack, pages), baseline: () => pread(flat) };
    },
  },
  {
    id: "read-4k-zstd",
    unit: "reads/s",
    rounds: 11,
    async prepare({ directory, small, cleanup, note }) {
      const data = await realPages(small ? 2 ** 20 : 2 ** 26);
      const path = join(directory, "layer");
      await using writer = await LayerWriter.create(path, { size: data.length });
      await writer.write(0, data);
      const { size } = await writer.finish();
      const stack = cleanup.use(await Stack.open([path]));
      // A page of zeros has no block to decode.
      const pages = randomNumbers(small ? 1000 : 50_000, data.length / PAGE).filter(
        (page) => stack.locate(page * PAGE, PAGE).length > 0,
      );
      const frames = [...pages].flatMap((page) => {
        const { position, length } = stack.layers[0].blobRange(stack.locate(page * PAGE, PAGE)[0].offset, PAGE);
        return [position, length - CHECKSUM_BYTES];
      });
      const decode = baselineInC(directory, "decode", Uint32Array.from(frames));
      note(`${data.length} bytes of Node's own code, ${size} when compressed`);
      return { value: () => readRate(stack, pages), baseline: () => decode(path) };
    },
  },
  {
    id: "write-4k",
    unit: "writes/s",
    rounds: 7,
    async prepare({ directory, small, note }) {
      const pages = shuffled(small ? 1024 : GIB_PAGES);
      const append = baselineInC(directory, "append", pages);
      const flat = join(directory, "flat");
      note(`each of ${pages.length} pages once, so that every write is an append and a new mapping; the baseline is C`);
      return {
        value: () =>
          onFreshDisk(directory, pages.length, async (disk) => perSecond(pages.length, () => writePages(disk, pages))),
        async baseline() {
          const rate = append(flat);
          await rm(flat);
          return rate;
        },
      };
    },
  },
  {
    id: "seal-1g",
    unit: "ms",
    rounds: 5,
    async prepare({ directory, small, note }) {
      const pages = shuffled(small ? 1024 : GIB_PAGES);
      const flat = await flatFile(join(directory, "flat"), pages.length);
      const copy = join(directory, "copy");
      note(
        "the whole of the snapshot call, or the longest wait of a write during the restack after it if that is more",
      );
      return {
        value: () =>
          onFreshDisk(directory, pages.length, async (disk, upper) => {
            writePages(disk, pages);
            let stallMs = await elapsedMs(() => disk.snapshot(join(upper, "layer")));
            for (let turn = 0; turn < 200; turn++) {
              writePages(disk, pages.subarray(turn, turn + 1));
              stallMs = Math.max(stallMs, await elapsedMs(setImmediate));
            }
            return stallMs;
          }),
        async baseline() {
          const copyMs = await elapsedMs(() => copyFile(flat, copy));
          await rm(copy);
          return copyMs;
        },
      };
    },
  },
  {
    id: "index-memory",
    unit: "bytes/mapping",
    rounds: 3,
    async prepare(context) {
      const paths = await millionMappings(context);
      await using stack = await Stack.open(paths);
      const mappings = stack.index.extents.length / WORDS;
      const script = join(import.meta.dirname, "..", "layers", "stack-memory.ts");
      context.note(`heap and array buffers that an open stack of 16 layers keeps, over ${mappings} mappings`);
      return {
        value: () =>
          Number(execFileSync(process.execPath, ["--expose-gc", script, ...paths], { encoding: "utf8" })) / mappings,
        baseline: () => 16,
      };
    },
  },
];
