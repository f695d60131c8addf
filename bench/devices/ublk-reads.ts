// The `ublk-read-4k` contest. As a program, `ublk-reads.ts ROUNDS [small]` plays it and prints each round, for the lab.
import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { BenchContext, Contest } from "../row.ts";
import { attachDisk, fio, loadIntoCache, makeData, run, startDaemon } from "./workload.ts";

export async function ublkAgainstLoop(context: Omit<BenchContext, "note">): Promise<Contest> {
  const { directory, cleanup, small } = context;
  const { layers, flat } = await makeData(directory, small ? 4 << 20 : 128 << 20);
  const disk = await attachDisk(await startDaemon(context), layers, join(directory, "upper"), "ublk");
  const loop = (await run("losetup", "--find", "--show", "--read-only", flat)).trim();
  cleanup.defer(async () => void (await run("losetup", "--detach", loop)));
  const job = ["--rw=randread", "--bs=4k", "--ioengine=libaio", "--iodepth=32", "--thread"];
  const measure = async (device: string, files: string[]): Promise<number> => {
    await loadIntoCache(files);
    return (await fio(device, small ? 0.2 : 3, job)).iops;
  };
  const contest = { value: () => measure(disk.path, layers), baseline: () => measure(loop, [flat]) };
  // The first requests run before V8 has compiled the code that serves them.
  if (!small) for (const side of [contest.value, contest.value, contest.baseline]) await side();
  return contest;
}

if (import.meta.main) {
  await using directory = await mkdtempDisposable(join(tmpdir(), "varve-bench-"));
  await using cleanup = new AsyncDisposableStack();
  const contest = await ublkAgainstLoop({ directory: directory.path, cleanup, small: process.argv[3] === "small" });
  for (let round = 0; round < Number(process.argv[2]); round++) {
    const order = round % 2 === 0 ? (["value", "baseline"] as const) : (["baseline", "value"] as const);
    for (const side of order) console.log(`${side} ${await contest[side]()}`);
  }
}
