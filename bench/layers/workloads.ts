import { execFileSync } from "node:child_process";
import { createReadStream, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { LayerWriter, type OutputOptions } from "@varve/overlaybd";

export const PAGE = 4096;
const SECTOR = 512;
const LAYERS = 16;

/** The same sequence in every run. */
export function randomNumbers(count: number, bound: number, seed = 1): Uint32Array {
  let state = 0x9e3779b9 ^ seed;
  return Uint32Array.from({ length: count }, () => {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    return (state >>> 0) % bound;
  });
}

/** Each number below `count` once, in random order. */
export function shuffled(count: number): Uint32Array {
  const order = Uint32Array.from({ length: count }, (_, i) => i);
  for (const [i, random] of randomNumbers(count, 2 ** 32).entries()) {
    const other = random % (i + 1);
    [order[i], order[other]] = [order[other], order[i]];
  }
  return order;
}

export function perSecond(operations: number, work: () => void): number {
  const start = performance.now();
  work();
  return (1000 * operations) / (performance.now() - start);
}

/** Builds baselines.c, and gives a function that runs one round of it. */
export function baselineInC(
  directory: string,
  mode: "read" | "decode" | "append",
  plan: Uint32Array,
): (file: string) => number {
  const program = join(directory, "baselines");
  execFileSync("cc", ["-O2", "-Wall", "-Werror", "-o", program, join(import.meta.dirname, "baselines.c"), "-lzstd"]);
  writeFileSync(join(directory, "plan"), plan);
  return (file) => Number(execFileSync(program, [mode, file, join(directory, "plan")], { encoding: "utf8" }));
}

/** Real code and text to compress: the start of Node itself, which some builds keep in a library. */
export async function realPages(bytes: number): Promise<Buffer> {
  const path = /\/.*\/libnode\.so.*/.exec(readFileSync("/proc/self/maps", "utf8"))?.[0] ?? process.execPath;
  const start = Buffer.concat(await createReadStream(path, { end: bytes - 1 }).toArray());
  return start.subarray(0, start.length - (start.length % PAGE));
}

export interface Range {
  readonly position: number;
  readonly length: number;
}

export function adjoiningPages(count: number): Range[] {
  return Array.from({ length: count }, (_, page) => ({ position: page * PAGE, length: PAGE }));
}

/** One to three sectors each, after gaps of 1 to 255 sectors, log-uniform. Even spacing would flatter an index that interpolates. */
export function scatteredRanges(count: number): Range[] {
  const lengths = randomNumbers(count, 3, 11);
  let end = 0;
  return Array.from(randomNumbers(count, 8000, 13), (exponent, i) => {
    const range = { position: end + Math.floor(2 ** (exponent / 1000)) * SECTOR, length: (1 + lengths[i]) * SECTOR };
    end = range.position + range.length;
    return range;
  });
}

/** Deals ascending ranges out to 16 layers at random, so that nearly every range is a mapping of its own. */
export async function dealtLayers(directory: string, ranges: readonly Range[]): Promise<string[]> {
  const owners = randomNumbers(ranges.length, LAYERS, 7);
  const last = ranges[ranges.length - 1];
  const options: OutputOptions = { compression: false, digest: false };
  const paths: string[] = [];
  for (let layer = 0; layer < LAYERS; layer++) {
    const own = ranges.filter((_, i) => owners[i] === layer);
    const bytes = own.reduce((sum, { length }) => sum + length, 0);
    paths.push(join(directory, `layer-${layer}`));
    await using writer = await LayerWriter.create(paths[layer], { ...options, size: last.position + last.length });
    await writer.writeMany(
      own.flatMap(({ position, length }) => [position, length]),
      Buffer.alloc(bytes, layer + 1),
    );
    await writer.finish();
  }
  return paths;
}
