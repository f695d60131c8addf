import { randomBytes } from "node:crypto";
import { rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import type { Usage } from "@varve/runtime";
import type { Sandbox } from "e2b";
import { elapsedMs, type Row } from "../row.ts";
import { startBareVm } from "../sandbox/bare-vm.ts";
import { Rig } from "../sandbox/rig.ts";

const MIB = 2 ** 20;

/** Keeps as many more MiB of random bytes as each line of its input says. */
const MEMORY_FILLER = `
import random, sys
kept = []
for line in sys.stdin:
    kept += [random.randbytes(1 << 20) for _ in range(int(line))]
    print(flush=True)`;

const DISK_WRITER = `
import mmap, os, sys
block = mmap.mmap(-1, 1 << 20)
block.write(os.urandom(1 << 20))
file = os.open('data', os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
for _ in range(int(sys.argv[1])): os.write(file, block)`;

async function startFiller(sandbox: Sandbox): Promise<(mebibytes: number) => Promise<void>> {
  let filled = Promise.withResolvers<void>();
  const options = { background: true, stdin: true, timeoutMs: 0, onStdout: () => filled.resolve() } as const;
  const filler = await sandbox.commands.run(`python -c "${MEMORY_FILLER}"`, options);
  return async (mebibytes) => {
    filled = Promise.withResolvers();
    await sandbox.commands.sendStdin(filler.pid, `${mebibytes}\n`);
    await Promise.race([filled.promise, filler.wait()]);
  };
}

async function snapshotMs(rig: Rig, prepare: (sandbox: Sandbox) => Promise<unknown>): Promise<number> {
  const { snapshotId, elapsed } = await rig.withSandbox(async (sandbox) => {
    await prepare(sandbox);
    const startedAt = performance.now();
    return { ...(await sandbox.createSnapshot()), elapsed: performance.now() - startedAt };
  });
  await rig.discard(snapshotId);
  await rig.settle();
  return elapsed;
}

const pauseIdle: Row = {
  id: "pause-idle",
  unit: "ms",
  rounds: 15,
  async prepare(context) {
    const rig = await Rig.start(context);
    const plain = await rig.plainBase();
    const value = (): Promise<number> =>
      rig.withSandbox(async (sandbox) => {
        await rig.settle();
        return elapsedMs(() => sandbox.pause());
      });
    const baseline = async (): Promise<number> => {
      await using vm = await startBareVm(plain);
      await rig.settle();
      return await vm.saveFully();
    };
    return { value, baseline };
  },
};

const dirtyDisk: Row = {
  id: "snapshot-dirty-disk",
  unit: "ms",
  rounds: 7,
  async prepare(context) {
    const rig = await Rig.start(context);
    const after = (mebibytes: number): Promise<number> =>
      snapshotMs(rig, (sandbox) => sandbox.commands.run(`python -c "${DISK_WRITER}" ${mebibytes}`, { timeoutMs: 0 }));
    return { value: () => after(context.small ? 8 : 1024), baseline: () => snapshotMs(rig, () => rig.settle()) };
  },
};

const dirtyMemory: Row = {
  id: "snapshot-dirty-memory",
  unit: "ms",
  rounds: 7,
  async prepare(context) {
    const rig = await Rig.start(context);
    const mebibytes = context.small ? 8 : 256;
    const bytes = randomBytes(mebibytes * MIB);
    const path = join(context.directory, "flat");
    const fill = async (sandbox: Sandbox): Promise<void> => (await startFiller(sandbox))(mebibytes);
    // Both sides write beside a guest that has just filled its memory. On a virtual host, the page cache grows four times
    // faster into pages that were freed a moment ago, and only one side would otherwise find those.
    const baseline = async (): Promise<number> => {
      const elapsed = await rig.withSandbox((sandbox) =>
        fill(sandbox).then(() => elapsedMs(() => writeFile(path, bytes))),
      );
      await rm(path);
      await rig.settle();
      return elapsed;
    };
    return { value: () => snapshotMs(rig, fill), baseline };
  },
};

const size: Row = {
  id: "snapshot-size",
  unit: "bytes",
  rounds: 3,
  async prepare(context) {
    const rig = await Rig.start(context);
    const bytesAfterSnapshot = async (sandbox: Sandbox): Promise<number> => {
      await rig.untilPublished(`/snapshots/${(await sandbox.createSnapshot()).snapshotId}`);
      return (JSON.parse(await rig.server.varve("df", "--json")) as Usage).repository.totalBytes;
    };
    const value = (): Promise<number> =>
      rig.withSandbox(async (sandbox) => {
        const fill = await startFiller(sandbox);
        await fill(context.small ? 1 : 256);
        const before = await bytesAfterSnapshot(sandbox);
        await fill(16);
        return (await bytesAfterSnapshot(sandbox)) - before;
      });
    return { value, baseline: () => 16 * MIB };
  },
};

export const rows: Row[] = [pauseIdle, dirtyDisk, dirtyMemory, size];
