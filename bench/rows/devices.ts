import { constants, existsSync } from "node:fs";
import { mkdir, open, rename } from "node:fs/promises";
import { join } from "node:path";
import { alignedBuffer } from "@varve/native";
import type { BlockDaemon } from "@varve/ublk";
import { runInGuest } from "../../lab/guest.ts";
import { ublkAgainstLoop } from "../devices/ublk-reads.ts";
import { attachDisk, fio, loadIntoCache, makeData, run, startDaemon } from "../devices/workload.ts";
import type { BenchContext, Contest, Row } from "../row.ts";

const MIB = 2 ** 20;
const UBLK_ROUNDS = 5;
const LAB_TIMEOUT_MS = 15 * 60_000;

async function fuseAgainstBindfs(context: BenchContext, job: string[], figure: "iops" | "MB/s"): Promise<Contest> {
  const { directory, cleanup, small } = context;
  const { layers, flat } = await makeData(directory, small ? 16 * MIB : 512 * MIB);
  const disk = await attachDisk(await startDaemon(context), layers, join(directory, "upper"), "fuse");
  const [source, mirror] = [join(directory, "source"), join(directory, "mirror")];
  await Promise.all([mkdir(source), mkdir(mirror)]);
  await rename(flat, join(source, "flat"));
  // Direct I/O makes every read reach bindfs, which drops the flag and so reads from the page cache as the daemon does.
  await run("bindfs", "--multithreaded", source, mirror);
  cleanup.defer(async () => void (await run("umount", mirror)));
  const measure = async (path: string, files: string[]): Promise<number> => {
    await loadIntoCache(files);
    const { iops, bw_bytes } = await fio(path, small ? 0.1 : 2, [...job, "--ioengine=psync"]);
    return figure === "iops" ? iops : bw_bytes / 1e6;
  };
  return {
    value: () => measure(disk.path, layers),
    baseline: () => measure(join(mirror, "flat"), [join(source, "flat")]),
  };
}

/** The guest plays all the rounds, in turns, and the contest then hands them out. */
async function ublkInTheLab({ small, note }: BenchContext): Promise<Contest> {
  note("emulated: this host has no ublk, so both sides run in the lab guest");
  const program = join(import.meta.dirname, "..", "devices", "ublk-reads.ts");
  let output = "";
  const onOutput = (text: string): void => {
    output += text;
  };
  const command = ["node", program, ...(small ? ["1", "small"] : [`${UBLK_ROUNDS}`])];
  if ((await runInGuest(command, { timeoutMs: LAB_TIMEOUT_MS, onOutput })) !== 0) throw new Error(output);
  const rounds = (side: string): (() => number) => {
    const figures = Array.from(output.matchAll(new RegExp(`^${side} (\\S+)`, "gm")), (match) => Number(match[1]));
    return () => figures.shift() ?? Number.NaN;
  };
  return { value: rounds("value"), baseline: rounds("baseline") };
}

/** Attaches writable disks on one stack, each with a new upper. */
async function diskFactory(context: BenchContext): Promise<(daemon: BlockDaemon) => ReturnType<typeof attachDisk>> {
  const { layers } = await makeData(context.directory, 16 * MIB);
  let uppers = 0;
  return (daemon) => attachDisk(daemon, layers, join(context.directory, `upper-${uppers++}`));
}

async function attachWithManyAndFew(context: BenchContext): Promise<Contest> {
  const attach = await diskFactory(context);
  const many = context.small ? 20 : 500;
  const daemon = await startDaemon(context);
  const attached: string[] = [];
  context.note(`front end: ${(await daemon.statistics()).frontEnds[0]}`);
  // One daemon, filled and emptied, so that the kernel's own tables differ between the sides too.
  const medianWith = async (count: number): Promise<number> => {
    while (attached.length < count) attached.push((await attach(daemon)).id);
    for (const id of attached.splice(count)) await daemon.detach(id);
    const times: number[] = [];
    for (let sample = 0; sample < (context.small ? 3 : 41); sample++) {
      const start = performance.now();
      const { id } = await attach(daemon);
      times.push(performance.now() - start);
      await daemon.detach(id);
    }
    return times.sort((a, b) => a - b)[times.length >> 1];
  };
  return { value: () => medianWith(many), baseline: () => medianWith(5) };
}

async function memoryPerDevice(context: BenchContext): Promise<Contest> {
  const attach = await diskFactory(context);
  const count = context.small ? 20 : 500;
  const buffer = alignedBuffer(MIB);
  const value = async (): Promise<number> => {
    await using cleanup = new AsyncDisposableStack();
    const daemon = await startDaemon({ directory: context.directory, cleanup });
    await attach(daemon);
    const before = (await daemon.statistics()).residentBytes;
    for (let device = 0; device < count; device++) {
      // Idle after use, not merely new.
      await using file = await open((await attach(daemon)).path, constants.O_RDWR | constants.O_DIRECT);
      await file.read(buffer, 0, MIB, 0);
      await file.write(buffer, 0, MIB / 16, MIB);
    }
    return ((await daemon.statistics()).residentBytes - before) / count / MIB;
  };
  return { value, baseline: () => 1 };
}

export const rows: Row[] = [
  {
    id: "fuse-read-4k",
    unit: "reads/s",
    rounds: 7,
    prepare: (context) => fuseAgainstBindfs(context, ["--rw=randread", "--bs=4k", "--numjobs=4"], "iops"),
  },
  {
    id: "fuse-read-1m",
    unit: "MB/s",
    rounds: 7,
    prepare: (context) => fuseAgainstBindfs(context, ["--rw=read", "--bs=1m"], "MB/s"),
  },
  {
    id: "ublk-read-4k",
    unit: "reads/s",
    rounds: UBLK_ROUNDS,
    prepare: (context) => (existsSync("/dev/ublk-control") ? ublkAgainstLoop(context) : ublkInTheLab(context)),
  },
  { id: "attach", unit: "ms", rounds: 6, prepare: attachWithManyAndFew },
  { id: "device-memory", unit: "MiB", rounds: 3, prepare: memoryPerDevice },
];
