import assert from "node:assert/strict";
import { constants, existsSync } from "node:fs";
import { open } from "node:fs/promises";
import { type FrontEnd, serveDevice } from "../../src/index.ts";
import { digest, KiB, MiB, noise, readAt, run, sync, until, writeAt } from "../support/io.ts";
import { RamDisk } from "../support/ram-disk.ts";
import type { Runner } from "../support/runner.ts";

/** What `serveDevice` promises on either front end. */
export function libraryContract({ test }: Runner, frontEnd: FrontEnd): void {
  test("a target is read and written, in requests of any length", async () => {
    const target = new RamDisk(8 * MiB);
    await using device = await serveDevice(target, { frontEnd });
    assert.equal(device.frontEnd, frontEnd);
    const bytes = noise("long", 3 * MiB + 512);
    assert.equal(await writeAt(device.path, 512, bytes), bytes.length);
    assert.equal(digest(target.bytes.subarray(512, 512 + bytes.length)), digest(bytes));
    assert.equal(digest(await readAt(device.path, 0, 8 * MiB)), digest(target.bytes));
  });

  test("buffered users need not keep to sectors, even several at once", async () => {
    const target = new RamDisk(MiB);
    const expected = noise("old", MiB);
    expected.copy(target.bytes);
    await using device = await serveDevice(target, { frontEnd });
    const pieces = Array.from({ length: 40 }, (_, index) => [1000 + 101 * index, noise(`${index}`, 100)] as const);
    await Promise.all(pieces.map(([position, bytes]) => writeAt(device.path, position, bytes, 0)));
    await sync(device.path);
    for (const [position, bytes] of pieces) bytes.copy(expected, position);
    assert.equal(digest(target.bytes), digest(expected));
    assert.deepEqual(await readAt(device.path, 511, 1026, 0), expected.subarray(511, 1537));
  });

  test("a flush, and a write that asks to be durable, reach the target before they return", async () => {
    const target = new RamDisk(MiB);
    await using device = await serveDevice(target, { frontEnd });
    const changes = (): string[] => target.calls.splice(0).filter((call) => call !== "read");
    await writeAt(device.path, 0, noise("plain", 4 * KiB));
    assert.deepEqual(changes(), ["write"]);
    await sync(device.path);
    assert.deepEqual(changes(), ["flush"]);
    await writeAt(device.path, 0, noise("durable", 4 * KiB), constants.O_DIRECT | constants.O_DSYNC);
    assert.deepEqual(changes().slice(0, 2), ["write", "flush"]);
  });

  test("a target without writeZeroes is given zeros", async () => {
    const target = new RamDisk(4 * MiB);
    target.bytes.fill(1);
    await using device = await serveDevice(target, { frontEnd });
    await run("fallocate", "--zero-range", "--offset=4096", `--length=${3 * MiB}`, device.path);
    assert.equal(digest(target.bytes), digest(Buffer.alloc(4 * MiB, 1).fill(0, 4096, 4096 + 3 * MiB)));
  });

  test("what a target throws fails that request alone", async () => {
    const target = new RamDisk(MiB);
    const errors: unknown[] = [];
    await using device = await serveDevice(target, { frontEnd, onError: (error) => errors.push(error) });
    target.fault = new Error("broken");
    await assert.rejects(readAt(device.path, 0, 512), { code: "EIO" });
    assert.equal(errors[0], target.fault);
    target.fault = new Error("full", { cause: Object.assign(new Error(), { code: "ENOSPC" }) });
    await assert.rejects(writeAt(device.path, 0, Buffer.alloc(512)), { code: "ENOSPC" });
    target.fault = undefined;
    assert.equal((await readAt(device.path, 0, 512)).length, 512);
  });

  test("more requests than may wait at once are all served", async () => {
    const gate = Promise.withResolvers<void>();
    let waiting = 0;
    const read = (): Promise<void> => {
      waiting++;
      return gate.promise;
    };
    await using device = await serveDevice({ size: 64 * MiB, read }, { frontEnd });
    const job = ["--name=deep", "--rw=randread", "--bs=4k", "--io_size=4m", "--iodepth=300", "--ioengine=libaio"];
    const fio = run("fio", ...job, "--direct=1", "--readonly", `--filename=${device.path}`, "--output-format=json");
    await Promise.race([fio, until(() => waiting >= 64)]).finally(gate.resolve);
    assert.equal(JSON.parse((await fio).replace(/^[^{]*/, "")).jobs[0].read.io_bytes, 4 * MiB);
  });

  test("a flood is served in turns, between which the thread is free for other devices", async () => {
    let served = 0;
    const tryRead = (_position: number, length: number): boolean => {
      served += length;
      // Slower than fio, so that the queue never empties by itself.
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 2);
      return true;
    };
    await using device = await serveDevice({ size: 192 * MiB, read() {}, tryRead }, { frontEnd });
    let longestTurn = 0;
    using _ticker = setInterval(() => {
      longestTurn = Math.max(longestTurn, served);
      served = 0;
    }, 1);
    const job = ["--name=flood", "--rw=read", "--bs=1m", "--iodepth=32", "--ioengine=libaio", "--direct=1"];
    await run("fio", ...job, "--thread", "--readonly", `--filename=${device.path}`);
    assert.ok(longestTurn > 0 && longestTurn <= 80 * MiB, `${longestTurn} bytes in one turn`);
  });

  test("disposal removes a device that is in use, and its user gets errors", async () => {
    const device = await serveDevice(new RamDisk(MiB), { frontEnd });
    const file = await open(device.path, constants.O_RDWR | constants.O_DIRECT);
    await device[Symbol.asyncDispose]();
    assert.equal(existsSync(device.path), false);
    await assert.rejects(file.write(Buffer.alloc(512), 0, 512, 0));
    await file.close().catch(() => {});
  });

  test("a target of a size that no device can have is refused", async () => {
    for (const size of [0, 1000, -512, Number.NaN]) {
      await assert.rejects(serveDevice({ size, read() {} }, { frontEnd }), { code: "DEVICE_BAD_REQUEST" });
    }
  });
}
