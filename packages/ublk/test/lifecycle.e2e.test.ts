import { constants } from "node:fs";
import { mkdtempDisposable, open, readdir, readFile, rename, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { expect, test } from "vitest";
import { BlockDaemon } from "../src/index.ts";
import { digest, KiB, MiB, mount, noise, readAt, until, writeAt } from "./support/io.ts";
import { StallingRegistry } from "./support/registry.ts";
import { contentOf, kill, Rig } from "./support/rig.ts";

test("kills at random moments lose no acknowledged write, snapshot, attach or detach", async () => {
  await using rig = await Rig.start("fuse", { workers: 2 });
  await using disk = await rig.attach({ size: 4 * MiB });
  const model = Buffer.alloc(4 * MiB);
  let killing = true;
  const writer = async (lane: number): Promise<void> => {
    await using file = await open(disk.path, constants.O_RDWR | constants.O_DIRECT);
    for (let step = 0; killing; step++) {
      const dice = noise(`${lane} ${step}`, 8);
      const bytes = noise(`data ${lane} ${step}`, 1 + (dice.readUInt32LE(0) % (256 * KiB)));
      const position = lane * 2 * MiB + (dice.readUInt32LE(4) % MiB);
      await file.write(bytes, 0, bytes.length, position);
      bytes.copy(model, position);
    }
  };
  let snapshots = 0;
  const administrator = async (): Promise<void> => {
    while (killing) {
      await (await rig.attach({ size: MiB }))[Symbol.asyncDispose]();
      if (snapshots < 200 && !(await rig.daemon.snapshot(disk.id, { path: rig.path("snapshot") })).empty) snapshots++;
    }
  };
  const killer = async (): Promise<void> => {
    for (const delayMs of noise("delays", 10)) {
      const { pid } = await rig.daemon.statistics();
      await setTimeout(40 + delayMs / 4);
      await kill(pid);
    }
    killing = false;
  };
  await Promise.all([writer(0), writer(1), administrator(), killer()]);

  expect(digest(await readAt(disk.path, 0, 4 * MiB))).toBe(digest(model));
  const attached = await rig.daemon.list();
  expect(attached.map(({ id, lowers }) => [id, lowers.length])).toEqual([[disk.id, snapshots]]);
  expect(await rig.mounts()).toHaveLength(1);
  const { lowers } = await rig.daemon.snapshot(disk.id, { path: rig.path("snapshot") });
  expect(digest(await contentOf(lowers))).toBe(digest(model));
});

test("a dead keeper is replaced, and open files and shared devices survive the daemon", async () => {
  await using rig = await Rig.start("fuse");
  const request = { lowers: [await rig.layer(MiB, [0, noise("data", 512)])], upper: undefined };
  const first = await rig.attach(request);
  const file = await open(first.path, "r");
  const { keeper = 0 } = await rig.processes();
  await kill(keeper);
  await until(async () => (await rig.processes()).keeper !== undefined);
  await setTimeout(500);
  await rig.killDaemon();
  expect((await file.read(Buffer.alloc(512), 0, 512, 0)).buffer).toEqual(noise("data", 512));
  const second = await rig.attach(request);
  expect(second.path).toBe(first.path);
  await rig.daemon.detach(first.id);
  await expect(rig.daemon.detach(second.id)).rejects.toMatchObject({ code: "DEVICE_BUSY" });
  await file.close();
  await rig.daemon.detach(second.id);
});

test("if the keeper dies with the daemon, the next daemon mounts the devices again", async () => {
  await using rig = await Rig.start("fuse");
  const disk = await rig.attach({ size: MiB });
  await writeAt(disk.path, 0, noise("data", 512));
  await rig.daemon[Symbol.asyncDispose]();
  const { daemon = 0, keeper = 0 } = await rig.processes();
  await kill(daemon);
  await kill(keeper);
  await using client = await BlockDaemon.start({ directory: rig.directory });
  expect(await client.list()).toMatchObject([{ id: disk.id, path: disk.path }]);
  expect(await readAt(disk.path, 0, 512)).toEqual(noise("data", 512));
});

test("a device whose layer is missing or replaced after a crash fails alone, and mends when the layer is back", async () => {
  await using rig = await Rig.start("fuse");
  const layer = await rig.layer(MiB, [0, noise("data", 512)]);
  await using broken = await rig.attach({ lowers: [layer] });
  await using sound = await rig.attach({ size: MiB });
  await rename(layer.path, `${layer.path}.away`);
  await rig.killDaemon();
  await expect(readAt(broken.path, 0, 512)).rejects.toMatchObject({ code: "EIO" });
  expect((await rig.counts(broken.id)).lastError).toContain(layer.path);
  expect(await readAt(sound.path, 0, 512)).toHaveLength(512);
  await rename((await rig.layer(MiB, [0, noise("other", 4096)])).path, layer.path);
  await until(async () => /not the layer that was attached/.test((await rig.counts(broken.id)).lastError ?? ""));
  await expect(readAt(broken.path, 0, 512)).rejects.toMatchObject({ code: "EIO" });
  await rename(`${layer.path}.away`, layer.path);
  await until(() =>
    readAt(broken.path, 0, 512).then(
      (bytes) => bytes.equals(noise("data", 512)),
      () => false,
    ),
  );
});

test("new settings restart the daemon under its devices, and are remembered", async () => {
  await using rig = await Rig.start("fuse", { workers: 2 });
  const disks = [await rig.attach({ size: MiB }), await rig.attach({ size: MiB })];
  await using client = await BlockDaemon.start({ directory: rig.directory, workers: 1, cacheBytes: 64 * MiB });
  await rig.killDaemon();
  expect(await client.statistics()).toMatchObject({ workers: 1, cache: { limitBytes: 64 * MiB } });
  for (const { path } of disks) expect(await readAt(path, 0, 512)).toHaveLength(512);
  await expect(BlockDaemon.start({ directory: rig.directory, workers: 0 })).rejects.toThrow(/workers must be/);
});

test("clients that start at once share one daemon, which ends when nothing needs it", async () => {
  await using rig = await Rig.start("fuse");
  await rig.daemon.shutdown();
  const clients = await Promise.all([1, 2, 3].map(() => BlockDaemon.start({ directory: rig.directory })));
  const pids = await Promise.all(clients.map(async (client) => (await client.statistics()).pid));
  expect(new Set(pids).size).toBe(1);
  for (const client of clients) await client[Symbol.asyncDispose]();
  await until(async () => Object.keys(await rig.processes()).length === 0);
});

test("shutdown removes devices in use, and leaves no process or mount though another client is open", async () => {
  await using rig = await Rig.start("fuse");
  const file = await open((await rig.attach({ size: MiB })).path, "r");
  await (await BlockDaemon.start({ directory: rig.directory })).shutdown();
  await expect(file.read(Buffer.alloc(512), 0, 512, 0)).rejects.toMatchObject({ code: "ENOTCONN" });
  await file.close().catch(() => {});
  await setTimeout(200);
  expect(await rig.processes()).toEqual({});
  expect(await rig.mounts()).toEqual([]);
  expect(await readdir(join(rig.directory, "devices"))).toEqual([]);
});

test("shutdown does not wait for a registry that never answers", async () => {
  await using registry = new StallingRegistry();
  await using rig = await Rig.start("fuse");
  const layer = await rig.layer(8 * MiB, [0, noise("remote", 8 * MiB)]);
  const disk = await rig.attach({ lowers: [await registry.serve(layer.path)] });
  registry.stall();
  const failure = readAt(disk.path, 4 * MiB, 512).catch((error: Error) => error);
  await until(() => registry.heldRequests > 0);
  await rig.daemon.shutdown();
  expect(await failure).toBeInstanceOf(Error);
  expect(await readFile(join(rig.directory, "daemon.log"), "utf8")).toContain("The device was detached.");
});

test("when the daemon's own directory is full, attach fails, and devices go on and can be detached", async () => {
  await using scratch = await mkdtempDisposable(join(tmpdir(), "varve-ublk-"));
  const directory = join(scratch.path, "small");
  await using _mounted = await mount(directory, "-t", "tmpfs", "-o", "size=32m", "tmpfs");
  await using resources = new AsyncDisposableStack();
  const daemon = resources.adopt(await BlockDaemon.start({ directory, workers: 1 }), (client) => client.shutdown());
  const request = (name: string) => ({ kind: "disk", lowers: [], size: MiB, upper: join(scratch.path, name) }) as const;
  const disk = await daemon.attach(request("first"));
  await expect(writeFile(join(directory, "filler"), Buffer.alloc(32 * MiB, 1))).rejects.toThrow(/ENOSPC/);
  await expect(daemon.attach(request("second"))).rejects.toMatchObject({ code: "ENOSPC" });
  await writeAt(disk.path, 0, noise("data", 512));
  await daemon.upgrade();
  expect(await readAt(disk.path, 0, 512)).toEqual(noise("data", 512));
  await daemon.detach(disk.id);
  expect(await readdir(join(directory, "devices"))).toEqual([]);
});
