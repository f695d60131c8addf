import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { open, readdir } from "node:fs/promises";
import { basename } from "node:path";
import { after, describe, test } from "node:test";
import { closeDescriptor } from "@varve/native";
import { Arena } from "../src/serving/arena.ts";
import { CheckedTarget } from "../src/serving/checked-target.ts";
import { UblkDevice } from "../src/ublk/device.ts";
import { UblkDriver } from "../src/ublk/driver.ts";
import { daemonContract } from "./contract/daemon.ts";
import { libraryContract } from "./contract/library.ts";
import { memoryContract } from "./contract/memory.ts";
import { rackContract } from "./contract/rack.ts";
import { digest, MiB, noise, readAt, run, until } from "./support/io.ts";
import { RamDisk } from "./support/ram-disk.ts";
import { StallingRegistry } from "./support/registry.ts";
import { Rig } from "./support/rig.ts";

const ublkDevices = (): Promise<string[]> => readdir("/sys/class/ublk-char");
const strangers = await ublkDevices();

describe("the library on ublk", () => libraryContract({ test }, "ublk"));

test("a device whose number another owner has taken is recovered under a new one", async () => {
  await using resources = new AsyncDisposableStack();
  const arena = resources.use(new Arena(resources.adopt(Arena.createFile(), closeDescriptor)));
  const driver = resources.use(await UblkDriver.open(arena));
  const stranger = resources.adopt(await UblkDevice.create(driver, 1n), (device) => device.remove());
  const target = new CheckedTarget(new RamDisk(MiB), assert.ifError);
  const own = resources.adopt(await UblkDevice.recover(driver, 2n, stranger.id, target), (device) => device.remove());
  assert.notEqual(own.id, stranger.id);
  assert.equal((await readAt(own.path, 0, 512)).length, 512);
});

// One daemon serves all of this, because starting one is slow under emulation.
describe("the daemon", async () => {
  const rig = await Rig.start();
  after(async () => {
    await rig[Symbol.asyncDispose]();
    await until(async () => (await ublkDevices()).length <= strangers.length);
  });

  describe("on ublk, which it chooses by itself", () => daemonContract({ test }, "ublk", rig));
  describe("with racks on ublk", () => rackContract({ test }, "ublk", rig));
  describe("with memory files", () => memoryContract({ test }, rig));

  test("a device has several queues, a write cache and FUA", async () => {
    await using disk = await rig.attach({ size: MiB });
    const sysfs = `/sys/block/${basename(disk.path)}`;
    assert.ok((await readdir(`${sysfs}/mq`)).length > 1);
    assert.equal(await run("cat", `${sysfs}/queue/write_cache`, `${sysfs}/queue/fua`), "write back\n1\n");
  });

  test("the host's kernel parses no partition table", async () => {
    const table = Buffer.alloc(512);
    table.set([0, 0, 0, 0, 0x83, 0, 0, 0, 8, 0, 0, 0, 64, 0, 0, 0], 446);
    table.writeUInt16LE(0xaa55, 510);
    await using disk = await rig.attach({ lowers: [await rig.layer(MiB, [0, table])] });
    assert.match(await run("partx", "--show", "--noheadings", disk.path), /^\s*1\s+8\s+71/);
    assert.equal(existsSync(`${disk.path}p1`), false);
  });

  test("memory can be mapped from a read-only ublk device", async () => {
    const bytes = noise("memory", MiB);
    const lowers = [await rig.layer(MiB, [0, bytes])];
    await using memory = await rig.attach({ kind: "memory", lowers, upper: undefined, frontEnd: "ublk" });
    const mapping = `mmap.mmap(os.open(sys.argv[1], os.O_RDWR), ${MiB}, mmap.MAP_PRIVATE)`;
    const script = `import hashlib, mmap, os, sys\nprint(hashlib.sha1(${mapping}).hexdigest(), end='')`;
    assert.equal(await run("python3", "-c", script, memory.path), digest(bytes));
  });

  test("a disk in use grows, or says which kernel could do that", async () => {
    await using disk = await rig.attach({ size: MiB });
    await using _inUse = await open(disk.path, "r");
    const refusal = await rig.daemon.grow(disk.id, 2 * MiB).then(
      () => undefined,
      (error: Error) => error,
    );
    if (refusal) assert.match(refusal.message, /Linux 6\.16.*process \d+ has it open/);
    const size = refusal ? MiB : 2 * MiB;
    assert.equal(Number(await run("blockdev", "--getsize64", disk.path)), size);
    assert.equal((await rig.daemon.list())[0].size, size);
  });

  test("a kill while every tag waits is survived, by FUSE on this kernel too, and leaves no stray device", async () => {
    const bytes = noise("remote", 16 * MiB);
    await using registry = new StallingRegistry();
    const lowers = [await registry.serve((await rig.layer(16 * MiB, [0, bytes])).path)];
    // Patient, since a new daemon on a busy emulated CPU can take longer than a read's deadline.
    await using disk = await rig.attach({ lowers, patient: true });
    await using file = await rig.attach({ lowers, patient: true, frontEnd: "fuse" });
    const sysfs = `/sys/block/${basename(disk.path)}`;
    registry.stall();
    const job = ["--name=deep", "--rw=randread", "--bs=4k", "--offset=4m", "--size=8m", "--iodepth=256", "--thread"];
    const fio = run("fio", ...job, "--ioengine=libaio", "--direct=1", "--cpus_allowed=0", `--filename=${disk.path}`);
    const waiting = readAt(file.path, 8 * MiB, 4096);
    const before = (await ublkDevices()).length;
    try {
      await until(async () => Number.parseInt(await run("cat", `${sysfs}/inflight`), 10) >= 64);
      await rig.killDaemon();
    } finally {
      registry.resume();
    }
    await fio;
    assert.deepEqual(await waiting, bytes.subarray(8 * MiB, 8 * MiB + 4096));
    await until(async () => (await ublkDevices()).length <= before);
  });
});
