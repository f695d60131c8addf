import { execFile } from "node:child_process";
import { randomFillSync } from "node:crypto";
import { createReadStream, createWriteStream } from "node:fs";
import { open } from "node:fs/promises";
import { devNull } from "node:os";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import { promisify } from "node:util";
import { LayerWriter } from "@varve/overlaybd";
import { BlockDaemon, type FrontEnd } from "@varve/ublk";
import type { BenchContext } from "../row.ts";

const LAYERS = 16;
/** About the mean size of a file in a container image. */
const EXTENT_BYTES = 64 << 10;

export async function run(program: string, ...args: string[]): Promise<string> {
  return (await promisify(execFile)(program, args)).stdout;
}

/** The same random bytes twice: dealt at random to 16 uncompressed layers, and as one file. */
export async function makeData(directory: string, size: number): Promise<{ layers: string[]; flat: string }> {
  const paths = Array.from({ length: LAYERS }, (_, index) => join(directory, `layer-${index}`));
  const flat = join(directory, "flat");
  await using files = new AsyncDisposableStack();
  const whole = files.use(await open(flat, "wx"));
  const writers: LayerWriter[] = [];
  for (const path of paths)
    writers.push(files.use(await LayerWriter.create(path, { size, compression: false, digest: false })));
  for (let position = 0; position < size; position += EXTENT_BYTES) {
    const extent = randomFillSync(Buffer.allocUnsafe(EXTENT_BYTES));
    await writers[extent[0] % LAYERS].write(position, extent);
    await whole.write(extent);
  }
  await Promise.all([whole.sync(), ...writers.map((writer) => writer.finish())]);
  return { layers: paths, flat };
}

export async function startDaemon({
  directory,
  cleanup,
}: Pick<BenchContext, "directory" | "cleanup">): Promise<BlockDaemon> {
  return cleanup.adopt(await BlockDaemon.start({ directory: join(directory, "block") }), (daemon) => daemon.shutdown());
}

/** A writable disk on the layers, as a sandbox has. */
export function attachDisk(daemon: BlockDaemon, layers: readonly string[], upper: string, frontEnd?: FrontEnd) {
  const lowers = layers.map((path) => ({ type: "file", path }) as const);
  return daemon.attach({ kind: "disk", lowers, upper, frontEnd });
}

/** Some hosts reclaim idle pages, so each round brings its files back first. */
export async function loadIntoCache(paths: readonly string[]): Promise<void> {
  for (const path of paths)
    await pipeline(createReadStream(path, { highWaterMark: 1 << 20 }), createWriteStream(devNull));
}

export async function fio(path: string, seconds: number, job: string[]): Promise<{ iops: number; bw_bytes: number }> {
  const common = ["--name=bench", "--direct=1", "--readonly", "--invalidate=0", "--norandommap", "--group_reporting"];
  const timing = ["--time_based", `--runtime=${1000 * seconds}ms`, "--gtod_reduce=1", "--output-format=json"];
  const output = await run("fio", ...common, ...timing, ...job, `--filename=${path.replaceAll(":", "\\:")}`);
  return JSON.parse(output.slice(output.indexOf("{"))).jobs[0].read;
}
