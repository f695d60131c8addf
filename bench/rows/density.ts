import { availableParallelism, freemem } from "node:os";
import { setTimeout } from "node:timers/promises";
import type { Sandbox } from "e2b";
import pLimit from "p-limit";
import { ensureBaseImage } from "../../packages/runtime/src/host/base-image.ts";
import { defaultCacheDirectory } from "../../packages/runtime/src/host/cache.ts";
import { type BenchContext, elapsedMs, quantile, type Row } from "../row.ts";
import { startBareVm } from "../sandbox/bare-vm.ts";
import { hostMemoryOf } from "../sandbox/host-memory.ts";
import { Rig } from "../sandbox/rig.ts";

const MIB = 2 ** 20;
const IDLE_MS = 180_000;
const PYTHON = `python3 -c "import json, re; print(json.dumps(re.findall('7+', str(sum(n * n for n in range(100000))))))"`;
const WRITE_FILES = "mkdir own && for name in 1 2 3 4 5 6 7 8; do head -c 8M /dev/urandom > own/$name; done";
const FILL_AND_FREE = `python3 -c "filled = b'x' * (128 << 20)"`;

const times = (count: number): number[] => Array.from({ length: count }, (_, index) => index);

/** Each is booted and captured by itself, so no two share memory. */
async function pullTemplates(rig: Rig, count: number, { note }: BenchContext): Promise<string[]> {
  const image = `oci:${await ensureBaseImage({ directory: defaultCacheDirectory(), report: note })}`;
  const names = times(count).map((index) => `template-${index}`);
  await pLimit(availableParallelism()).map(names, (name) => rig.server.varve("pull", image, "--name", name));
  return names;
}

const density: Row = {
  id: "density",
  unit: "MiB",
  rounds: 1,
  async prepare(context) {
    const rig = await Rig.withNetwork(context);
    const count = context.small ? 1 : 100;
    const templates = context.small ? ["base"] : await pullTemplates(rig, 10, context);
    const value = async (): Promise<number> => {
      const availableBefore = freemem();
      await pLimit(availableParallelism()).map(times(count), async (index) => {
        const sandbox = await rig.create(templates[index % templates.length]);
        for (const command of [PYTHON, WRITE_FILES, FILL_AND_FREE]) await sandbox.commands.run(command);
      });
      if (!context.small) await setTimeout(IDLE_MS);
      const running = await rig.server.get("/sandboxes");
      if (running.length !== count) throw new Error(`Only ${running.length} of ${count} sandboxes are still running.`);
      const { vmms, rest } = hostMemoryOf(rig.server.directory);
      context.note(
        `${Math.round(vmms)} MiB in VMMs, pools' among them, and ${Math.round(rest)} in the server and daemon`,
      );
      context.note(`the host's available memory fell by ${Math.round((availableBefore - freemem()) / MIB)} MiB`);
      return vmms + rest;
    };
    return { value, baseline: () => count * 1024 };
  },
};

const burst: Row = {
  id: "burst",
  unit: "ms",
  rounds: 3,
  async prepare(context) {
    const rig = await Rig.withNetwork(context);
    const templates = context.small ? ["base"] : await pullTemplates(rig, 20, context);
    const creates = times(context.small ? 3 : 100).map((index) => templates[index % templates.length]);
    const createAll = async (atOnce: number): Promise<number> => {
      // Pools remember demand, so each round gets a new server.
      if (!context.small) await rig.restart();
      const elapsed = await elapsedMs(() => pLimit(atOnce).map(creates, (template) => rig.create(template)));
      await rig.server.killAll();
      return elapsed;
    };
    return { value: () => createAll(creates.length), baseline: () => createAll(1) };
  },
};

const densityCreate: Row = {
  id: "density-create",
  unit: "ms",
  rounds: 2,
  async prepare(context) {
    const rig = await Rig.withNetwork(context);
    const createMsBeside = async (idlers: number): Promise<number> => {
      const startIdler = async (): Promise<unknown> => (await rig.create()).commands.run("true");
      await pLimit(availableParallelism()).map(times(idlers), startIdler);
      // By then the pool has forgotten the burst.
      if (!context.small && idlers > 0) await setTimeout(65_000);
      const samples: number[] = [];
      for (const _ of times(context.small ? 1 : 15)) {
        await rig.settle();
        let sandbox: Sandbox | undefined;
        samples.push(
          await elapsedMs(async () => {
            sandbox = await rig.create();
            await sandbox.commands.run("true");
          }),
        );
        await sandbox?.kill();
      }
      await rig.server.killAll();
      return quantile(samples, 0.5);
    };
    return { value: () => createMsBeside(context.small ? 1 : 100), baseline: () => createMsBeside(0) };
  },
};

/** What the settings that save memory cost. */
const densityPython: Row = {
  id: "density-python",
  unit: "ms",
  rounds: 7,
  async prepare(context) {
    const rig = await Rig.start(context);
    const runs = times(context.small ? 1 : 3);
    const value = async (): Promise<number> => {
      const sandbox = await rig.create();
      const elapsed = await elapsedMs(async () => {
        for (const _ of runs) for (const command of [PYTHON, FILL_AND_FREE]) await sandbox.commands.run(command);
      });
      await sandbox.kill();
      await rig.settle();
      return elapsed;
    };
    const baseline = async (): Promise<number> => {
      await using vm = await startBareVm(await rig.plainBase(), undefined, { ownDefaults: true });
      const run = async (command: string): Promise<void> => {
        const { exitCode, stderr } = await vm.guest.run(["/bin/bash", "-l", "-c", command]);
        if (exitCode !== 0) throw new Error(stderr);
      };
      // As a pool's VM has.
      await run("true");
      return await elapsedMs(async () => {
        for (const _ of runs) for (const command of [PYTHON, FILL_AND_FREE]) await run(command);
      });
    };
    return { value, baseline };
  },
};

export const rows: Row[] = [density, burst, densityCreate, densityPython];
