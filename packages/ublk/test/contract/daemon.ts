import assert from "node:assert/strict";
import { constants, existsSync } from "node:fs";
import { mkdir, open, readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { alignedBuffer } from "@varve/native";
import { mergeLayers } from "@varve/overlaybd";
import { type FrontEnd, serveDevice } from "../../src/index.ts";
import { digest, KiB, MiB, mount, noise, readAt, run, sync, until, writeAt } from "../support/io.ts";
import { RamDisk } from "../support/ram-disk.ts";
import { StallingRegistry } from "../support/registry.ts";
import { contentOf, type FileLayer, type Rig } from "../support/rig.ts";
import type { Runner } from "../support/runner.ts";

async function sizeOf(path: string, frontEnd: FrontEnd): Promise<number> {
  return Number(await (frontEnd === "ublk" ? run("blockdev", "--getsize64", path) : run("stat", "--format=%s", path)));
}

/** What the daemon promises on either front end. The rig has one worker, so that all devices compete. */
export function daemonContract({ test }: Runner, frontEnd: FrontEnd, rig: Rig): void {
  test("a device shows its stack, with the highest layer on top", async () => {
    const [bottom, top] = [noise("bottom", 2 * MiB), noise("top", 8 * KiB)];
    const lowers = [await rig.layer(4 * MiB, [0, bottom]), await rig.layer(4 * MiB, [MiB + 512, top])];
    await using disk = await rig.attach({ lowers, label: "mine" });
    const expected = Buffer.concat([bottom], 4 * MiB);
    top.copy(expected, MiB + 512);
    assert.equal(await sizeOf(disk.path, frontEnd), 4 * MiB);
    assert.equal(digest(await readAt(disk.path, 0, 4 * MiB)), digest(expected));
    const { id, path, upper } = disk;
    const listed = { id, path, kind: "disk", frontEnd, size: 4 * MiB, label: "mine", upper, lowers };
    assert.deepEqual(await rig.daemon.list(), [listed]);
    assert.ok((await rig.counts(id)).readBytes >= 4 * MiB);
  });

  test("writes, zeroing and discards are there after a detach and an attach", async () => {
    const expected = noise("base", 4 * MiB);
    const lowers = [await rig.layer(4 * MiB, [0, expected])];
    const first = await rig.attach({ lowers });
    const written = noise("written", MiB + 512);
    await writeAt(first.path, 512, written);
    await run("fallocate", "--zero-range", `--offset=${MiB}`, "--length=8192", first.path);
    const discard = frontEnd === "ublk" ? ["blkdiscard"] : ["fallocate", "--punch-hole"];
    await run(discard[0], ...discard.slice(1), `--offset=${3 * MiB}`, `--length=${MiB}`, first.path);
    written.copy(expected, 512);
    expected.fill(0, MiB, MiB + 8192).fill(0, 3 * MiB);
    const { writtenBytes, discards, errors } = await rig.counts(first.id);
    assert.ok(writtenBytes === written.length && discards === 2 && errors === 0, `${[writtenBytes, discards, errors]}`);
    await rig.daemon.detach(first.id);
    assert.equal(existsSync(first.path), false);
    await using second = await rig.attach({ lowers, upper: first.upper });
    assert.equal(digest(await readAt(second.path, 0, 4 * MiB)), digest(expected));
  });

  test("a sequential reader gets what was written just ahead of it, and never another device's bytes", async () => {
    const [piece, size] = [512 * KiB, 16 * MiB];
    const [own, others] = [noise("own", size), noise("others", size)];
    await using disk = await rig.attach({ lowers: [await rig.layer(size, [0, own])] });
    await using other = await rig.attach({ lowers: [await rig.layer(size, [0, others])] });
    const flags = constants.O_RDWR | constants.O_DIRECT;
    await using file = await open(disk.path, flags);
    await using otherFile = await open(other.path, flags);
    const buffer = alignedBuffer(piece);
    for (let position = 0; position < size; position += piece) {
      if (position === 5 * MiB) {
        await file.write(buffer.fill(7), 0, 4 * KiB, position + 8 * KiB);
        own.fill(7, position + 8 * KiB, position + 12 * KiB);
      }
      if (position === 10 * MiB) {
        await otherFile.read(buffer, 0, piece, position);
        assert.equal(digest(buffer), digest(others.subarray(position, position + piece)));
      }
      await file.read(buffer, 0, piece, position);
      assert.equal(digest(buffer), digest(own.subarray(position, position + piece)), `at ${position}`);
    }
    // udev reads a block device too.
    if (frontEnd === "fuse") assert.equal((await rig.counts(disk.id)).readBytes, size);
  });

  test("positions beyond 32 bits are kept apart", async () => {
    await using disk = await rig.attach({ size: 2 ** 40 });
    const bytes = noise("far", 4 * KiB);
    await writeAt(disk.path, 2 ** 39 + 2 ** 32, bytes);
    assert.deepEqual(await readAt(disk.path, 2 ** 39 + 2 ** 32, 4 * KiB), bytes);
    assert.deepEqual(await readAt(disk.path, 0, 4 * KiB), Buffer.alloc(4 * KiB));
  });

  test("a long range is zeroed whole, and no further", async () => {
    await using disk = await rig.attach({ size: 1024 * MiB });
    const bytes = noise("marks", 1024);
    const end = 1001 * MiB;
    for (const position of [0, 500 * MiB, end - 512]) await writeAt(disk.path, position, bytes);
    await run("fallocate", "--zero-range", "--offset=512", `--length=${end - 512}`, disk.path);
    assert.deepEqual(await readAt(disk.path, 0, 1024), Buffer.from(bytes).fill(0, 512));
    assert.deepEqual(await readAt(disk.path, 500 * MiB, 1024), Buffer.alloc(1024));
    assert.deepEqual(await readAt(disk.path, end - 512, 1024), Buffer.from(bytes).fill(0, 0, 512));
  });

  test("a request past the end fails alone", async () => {
    await using disk = await rig.attach({ size: MiB });
    await assert.rejects(writeAt(disk.path, MiB, noise("past", 512)), { code: "ENOSPC" });
    assert.equal((await readAt(disk.path, MiB, 512)).length, 0);
    assert.equal(await writeAt(disk.path, MiB - 512, noise("across", 1024)), 512);
    assert.equal((await readAt(disk.path, MiB - 512, 1024)).length, 512);
    assert.equal(await sizeOf(disk.path, frontEnd), MiB);
  });

  test("identical read-only stacks share one device, which cannot be changed", async () => {
    const bytes = noise("shared", MiB);
    const request = { lowers: [await rig.layer(MiB, [0, bytes])], upper: undefined };
    const [first, second] = await Promise.all([rig.attach(request), rig.attach(request)]);
    assert.equal(first.path, second.path);
    assert.notEqual(first.id, second.id);
    await assert.rejects(writeAt(first.path, 0, Buffer.alloc(512)), { code: /EROFS|EPERM/ });
    await assert.rejects(rig.daemon.snapshot(first.id, { path: rig.path("snapshot") }), { code: "DEVICE_READ_ONLY" });
    await assert.rejects(rig.daemon.grow(first.id, 2 * MiB), { code: "DEVICE_READ_ONLY" });
    const replacement = { run: request.lowers, merged: request.lowers[0] };
    await assert.rejects(rig.daemon.replaceLowers(first.id, replacement), { code: "DEVICE_READ_ONLY" });
    await rig.daemon.detach(first.id);
    assert.equal(digest(await readAt(second.path, 0, MiB)), digest(bytes));
    await rig.daemon.detach(second.id);
    assert.equal(existsSync(second.path), false);
  });

  test("a device in use is not detached, and carries on", async () => {
    await using disk = await rig.attach({ size: MiB });
    await using file = await open(disk.path, "r");
    await assert.rejects(rig.daemon.detach(disk.id), { code: "DEVICE_BUSY" });
    assert.equal((await file.read(Buffer.alloc(512), 0, 512, 0)).bytesRead, 512);
  });

  test("no device shows an earlier user's data, not even from the page cache", async () => {
    for (let user = 0; user < 6; user++) {
      await using disk = await rig.attach({ size: MiB });
      await using _keepsTheCache = await open(disk.path, "r");
      assert.equal(digest(await readAt(disk.path, 0, MiB, 0)), digest(Buffer.alloc(MiB)));
      await writeAt(disk.path, 0, noise(`secret ${user}`, MiB), 0);
      // Memory is what keeps its page cache from one open to the next.
      const bytes = noise(`memory ${user}`, 64 * KiB);
      const lowers = [await rig.layer(bytes.length, [0, bytes])];
      await using memory = await rig.attach({ kind: "memory", lowers, upper: undefined });
      assert.equal(digest(await readAt(memory.path, 0, bytes.length, 0)), digest(bytes));
    }
  });

  test("a snapshot holds what was written before it, and lowers can be merged under the device", async () => {
    const expected = noise("first", MiB);
    await using disk = await rig.attach({ lowers: [await rig.layer(MiB, [0, expected])] });
    await using _inUse = await open(disk.path, "r");
    noise("second", 4 * KiB).copy(expected, 4 * KiB);
    await writeAt(disk.path, 4 * KiB, noise("second", 4 * KiB));
    const path = rig.path("snapshot");
    const { empty, lowers } = await rig.daemon.snapshot(disk.id, { path });
    assert.deepEqual([empty, lowers], [false, [...disk.lowers, { type: "file", path }]]);
    assert.deepEqual(await rig.daemon.snapshot(disk.id, { path: `${path}.2` }), { empty: true, lowers });
    await writeAt(disk.path, 0, noise("third", 4 * KiB));
    await assert.rejects(rig.daemon.snapshot(disk.id, { path }), { code: "DEVICE_BAD_REQUEST" });
    assert.equal(digest(await contentOf(lowers)), digest(expected));

    const merged = { type: "file", path: rig.path("merged") } as const;
    const paths = lowers.map((layer) => (layer as FileLayer).path);
    await mergeLayers(paths, merged.path);
    const backwards = { run: lowers.toReversed(), merged };
    await assert.rejects(rig.daemon.replaceLowers(disk.id, backwards), { code: "DEVICE_BAD_REQUEST" });
    await rig.daemon.replaceLowers(disk.id, { run: lowers, merged });
    for (const gone of paths) await rm(gone);
    assert.deepEqual((await rig.daemon.list())[0].lowers, [merged]);
    noise("third", 4 * KiB).copy(expected);
    assert.equal(digest(await readAt(disk.path, 0, MiB)), digest(expected));
  });

  test("a disk grows under the same path, and never shrinks", async () => {
    await using disk = await rig.attach({ size: MiB });
    const bytes = noise("kept", 4 * KiB);
    await writeAt(disk.path, 0, bytes);
    assert.equal((await rig.daemon.grow(disk.id, 3 * MiB)).path, disk.path);
    assert.equal(await sizeOf(disk.path, frontEnd), 3 * MiB);
    await writeAt(disk.path, 3 * MiB - 4 * KiB, bytes);
    assert.deepEqual(await readAt(disk.path, 0, 4 * KiB), bytes);
    assert.deepEqual(await readAt(disk.path, 3 * MiB - 4 * KiB, 4 * KiB), bytes);
    await assert.rejects(rig.daemon.grow(disk.id, MiB), { code: "DEVICE_BAD_REQUEST" });
    await assert.rejects(rig.daemon.grow(disk.id, 2 ** 50), { code: /^OVERLAYBD_/ });
    assert.equal((await rig.daemon.list())[0].size, 3 * MiB);
  });

  test("a user's flush reaches the disk below the upper, unless it is deferred", async () => {
    const below = new RamDisk(16 * MiB);
    await using device = await serveDevice(below, { frontEnd });
    await run("mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=0", device.path);
    const directory = rig.path("below");
    await using _mounted = await mount(directory, "-o", "commit=600", device.path);
    await using disk = await rig.attach({ size: MiB, upper: join(directory, "upper") });
    const isDurable = (bytes: Buffer): boolean => below.bytes.includes(bytes) && below.calls.includes("flush");
    const [first, second] = [noise("first", 4 * KiB), noise("second", 4 * KiB)];
    await writeAt(disk.path, 0, first);
    below.calls.length = 0;
    await sync(disk.path);
    assert.ok(isDurable(first));

    await rig.daemon.deferFlushes(disk.id, true);
    await writeAt(disk.path, 4 * KiB, second);
    below.calls.length = 0;
    await sync(disk.path);
    assert.ok(!isDurable(second));
    await rig.daemon.flush(disk.id);
    assert.ok(isDurable(second));
  });

  test("a full disk fails the write, and harms neither that device nor another", async () => {
    const directory = rig.path("small");
    await using _mounted = await mount(directory, "-t", "tmpfs", "-o", "size=8m", "tmpfs");
    await using disk = await rig.attach({ size: 64 * MiB, upper: join(directory, "upper") });
    await using other = await rig.attach({ size: MiB });
    const bytes = noise("early", MiB);
    await writeAt(disk.path, 0, bytes);
    await assert.rejects(writeFile(join(directory, "filler"), Buffer.alloc(8 * MiB, 1)), { code: "ENOSPC" });
    await assert.rejects(writeAt(disk.path, MiB, noise("late", 256 * KiB)), { code: "ENOSPC" });
    assert.match((await rig.counts(disk.id)).lastError ?? "", /space/);
    assert.equal(await writeAt(other.path, 0, bytes), MiB);
    await rm(join(directory, "filler"));
    await writeAt(disk.path, MiB, bytes);
    assert.equal(digest(await readAt(disk.path, 0, 2 * MiB)), digest(Buffer.concat([bytes, bytes])));
  });

  test("a write that waits for space succeeds once there is some", async () => {
    const directory = rig.path("small");
    await using _mounted = await mount(directory, "-t", "tmpfs", "-o", "size=8m", "tmpfs");
    await using disk = await rig.attach({ size: MiB, upper: join(directory, "upper"), waitsForSpace: true });
    await assert.rejects(writeFile(join(directory, "filler"), Buffer.alloc(8 * MiB, 1)), { code: "ENOSPC" });
    const bytes = noise("held", 256 * KiB);
    const written = writeAt(disk.path, 0, bytes);
    await until(async () => /space/.test((await rig.counts(disk.id)).lastError ?? ""));
    await rm(join(directory, "filler"));
    assert.equal(await written, bytes.length);
    assert.equal(digest(await readAt(disk.path, 0, bytes.length)), digest(bytes));
  });

  test("a device that is flooded leaves the others their turns", async () => {
    await using flooded = await rig.attach({ size: 256 * MiB });
    await using quiet = await rig.attach({ size: MiB });
    const job = ["--name=flood", "--rw=read", "--bs=1m", "--iodepth=64", "--ioengine=libaio", "--direct=1"];
    const stopFile = rig.path("stop");
    const endless = [
      "--time_based",
      "--runtime=600",
      `--aux-path=${join(stopFile, "..")}`,
      `--trigger-file=${stopFile}`,
    ];
    const flood = run("fio", ...job, ...endless, "--thread", `--filename=${flooded.path}`);
    try {
      await until(async () => (await rig.counts(flooded.id)).readBytes > 64 * MiB);
      for (let turn = 0; turn < 10; turn++) assert.equal((await readAt(quiet.path, 0, 512)).length, 512);
    } finally {
      await writeFile(stopFile, "");
      await flood;
    }
  });

  test("a read that waits for a registry delays no other device, and outlives the daemon", async () => {
    const bytes = noise("remote", 8 * MiB);
    await using registry = new StallingRegistry();
    await using slow = await rig.attach({
      lowers: [await registry.serve((await rig.layer(8 * MiB, [0, bytes])).path)],
      // There a new daemon can take longer than a read's deadline.
      patient: process.env.VARVE_LAB === "emulated",
    });
    await using other = await rig.attach({ size: MiB });
    registry.stall();
    const waiting = readAt(slow.path, 4 * MiB, 64 * KiB);
    try {
      await until(() => registry.heldRequests > 0);
      await writeAt(other.path, 0, bytes.subarray(0, MiB));
      await rig.killDaemon();
      assert.equal(digest(await readAt(other.path, 0, MiB)), digest(bytes.subarray(0, MiB)));
    } finally {
      registry.resume();
    }
    assert.equal(digest(await waiting), digest(bytes.subarray(4 * MiB, 4 * MiB + 64 * KiB)));
  });

  test("detaching a patient device ends its stalled reads, so that their process can go", async () => {
    await using registry = new StallingRegistry();
    const layer = await rig.layer(8 * MiB, [0, noise("patient", 8 * MiB)]);
    const disk = await rig.attach({ lowers: [await registry.serve(layer.path)], patient: true });
    registry.stall();
    const ended = assert.rejects(readAt(disk.path, 4 * MiB, 512), { code: "EIO" });
    await until(() => registry.heldRequests > 0);
    await until(() =>
      rig.daemon.detach(disk.id).then(
        () => true,
        (error) => error.code !== "DEVICE_BUSY" && Promise.reject(error),
      ),
    );
    await ended;
  });

  test("fio verifies its writes across snapshots, a kill and an upgrade", async () => {
    await using disk = await rig.attach({ size: 16 * MiB });
    const stopFile = rig.path("stop");
    const job = ["--name=verify", "--rw=randwrite", "--bsrange=512-128k", "--iodepth=16", "--ioengine=libaio"];
    const checks = ["--verify=crc32c", "--verify_backlog=64", "--verify_fatal=1", "--verify_state_save=0"];
    const endless = ["--direct=1", "--thread", "--loops=100000", `--trigger-file=${stopFile}`, "--output-format=json"];
    const fio = run(
      "fio",
      ...job,
      ...checks,
      ...endless,
      `--aux-path=${join(stopFile, "..")}`,
      `--filename=${disk.path}`,
    );
    const snapshot = () => rig.daemon.snapshot(disk.id, { path: rig.path("snapshot") });
    const progress = async (): Promise<void> => {
      const { reads, writes } = await rig.counts(disk.id);
      const advanced = async (): Promise<boolean> => {
        const now = await rig.counts(disk.id);
        return now.reads > reads + 128 && now.writes > writes + 128;
      };
      await Promise.race([fio, until(advanced)]);
    };
    try {
      for (const upset of [snapshot, () => rig.killDaemon(), snapshot, () => rig.daemon.upgrade(), snapshot]) {
        await progress();
        await upset();
      }
      await progress();
    } finally {
      await writeFile(stopFile, "");
    }
    const [result] = JSON.parse((await fio).replace(/^[^{]*/, "")).jobs;
    assert.equal(result.error, 0);
    assert.equal((await rig.daemon.list())[0].lowers.length, 3);
  });

  test("ext4 is mounted and worked across a snapshot and a kill, and e2fsck finds nothing", async () => {
    const first = await rig.attach({ size: 64 * MiB });
    await run("mke2fs", "-q", "-t", "ext4", first.path);
    const directory = rig.path("mount");
    const files = Array.from(
      { length: 60 },
      (_, index) => [`${index % 6}/${index}`, noise(`${index}`, index * 5000)] as const,
    );
    const write = async (some: typeof files): Promise<void> => {
      for (const [name, bytes] of some) {
        await mkdir(join(directory, name, ".."), { recursive: true });
        await writeFile(join(directory, name), bytes, { flush: true });
      }
    };
    {
      await using _mounted = await mount(directory, first.path);
      await write(files.slice(0, 20));
      await rig.daemon.snapshot(first.id, { path: rig.path("snapshot") });
      await Promise.all([write(files.slice(20)), rig.killDaemon()]);
      await assert.rejects(rig.daemon.detach(first.id), { code: "DEVICE_BUSY" });
      await assert.rejects(rig.attach({ size: MiB, upper: join(directory, "upper") }), /which this daemon serves/);
      await rm(join(directory, "0"), { recursive: true });
      await run("fstrim", directory);
    }
    const [{ lowers }] = await rig.daemon.list();
    await rig.daemon.detach(first.id);

    await using second = await rig.attach({ lowers, upper: first.upper });
    await run("e2fsck", "-fn", second.path);
    await using _mounted = await mount(directory, "-o", "ro", second.path);
    for (const [name, bytes] of files) {
      if (name.startsWith("0/")) assert.equal(existsSync(join(directory, name)), false);
      else assert.equal(digest(await readFile(join(directory, name))), digest(bytes));
    }
  });
}
