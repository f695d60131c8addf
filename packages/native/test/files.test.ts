import { execFileSync } from "node:child_process";
import { once } from "node:events";
import {
  closeSync,
  fstatSync,
  fsyncSync,
  ftruncateSync,
  mkdtempSync,
  openSync,
  readFileSync,
  rmSync,
  writeFileSync,
} from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Worker } from "node:worker_threads";
import { expect, onTestFinished, test } from "vitest";
import {
  allocateSync,
  dataExtents,
  lock,
  MappedWriter,
  punchHoleSync,
  readAt,
  readCached,
  reserveSync,
  tryLock,
  writeFully,
} from "../src/index.ts";

const MIB = 2 ** 20;
const MODULE = JSON.stringify(join(import.meta.dirname, "../src/index.ts"));

function scratchFile(content: Uint8Array = Buffer.alloc(0)): { path: string; fd: number } {
  const directory = mkdtempSync(join(tmpdir(), "native-"));
  const path = join(directory, "file");
  writeFileSync(path, content);
  const fd = openSync(path, "r+");
  onTestFinished(() => {
    closeSync(fd);
    rmSync(directory, { recursive: true });
  });
  return { path, fd };
}

function dropCache(path: string): void {
  execFileSync("dd", [`if=${path}`, "iflag=nocache", "count=0", "status=none"]);
}

test("a lock keeps others out until its descriptor closes, and a wait can be aborted", async () => {
  const { path, fd } = scratchFile();
  const holder = openSync(path, "r");
  expect([tryLock(holder, "shared"), tryLock(fd), tryLock(fd, "shared")]).toEqual([true, false, true]);
  await expect(lock(fd, "exclusive", AbortSignal.timeout(5))).rejects.toMatchObject({ name: "AbortError" });
  const waiting = lock(fd);
  closeSync(holder);
  await waiting;
  expect(() => execFileSync("flock", ["--nonblock", path, "true"])).toThrow();
});

test("holes are punched and found", () => {
  const { fd } = scratchFile(Buffer.alloc(4 * MIB, 1));
  fsyncSync(fd);
  punchHoleSync(fd, 0, MIB);
  punchHoleSync(fd, 2 * MIB, MIB);
  expect([...dataExtents(fd)]).toEqual([
    { position: MIB, length: MIB },
    { position: 3 * MIB, length: MIB },
  ]);
});

test("space is set aside, with or without a longer file", () => {
  const { fd } = scratchFile();
  reserveSync(fd, 0, MIB);
  expect([fstatSync(fd).size, fstatSync(fd).blocks * 512 >= MIB]).toEqual([0, true]);
  allocateSync(fd, MIB, MIB);
  expect(fstatSync(fd).size).toBe(2 * MIB);
});

test("whole ranges are read and written, beyond 4 GiB too, or not at all", () => {
  const { path, fd } = scratchFile();
  const target = Buffer.alloc(5, ".");
  writeFully(fd, 2 ** 33, 3, Buffer.from("xabc"), 1);
  expect([readCached(fd, 2 ** 33, 3, target, 1), target.toString()]).toEqual([true, ".abc."]);
  expect(readCached(fd, 2 ** 33, 4, target, 0)).toBe(false);
  for (const [position, length, offset] of [
    [0, 6, 0],
    [0, 1, 5],
    [-1, 1, 0],
    [0, Number.NaN, 0],
    [0, 2, -1],
  ]) {
    expect(() => readCached(fd, position, length, target, offset)).toThrow(RangeError);
    expect(() => writeFully(fd, position, length, target, offset)).toThrow(RangeError);
  }
  const readOnly = openSync(path, "r");
  expect(() => writeFully(readOnly, 0, 1, target, 0)).toThrow(expect.objectContaining({ code: "EBADF" }));
  closeSync(readOnly);
});

test("more cold reads than the ring holds all arrive", async () => {
  const content = Buffer.from(Uint32Array.from({ length: MIB }, (_, i) => i).buffer);
  const { path, fd } = scratchFile(content);
  fsyncSync(fd);
  dropCache(path);
  const target = Buffer.alloc(content.length);
  const counts = await Promise.all(
    Array.from({ length: 1024 }, (_, i) => readAt(fd, i * 4096, 4096, target, i * 4096)),
  );
  expect([new Set(counts), target.equals(content)]).toEqual([new Set([4096]), true]);
  expect(await readAt(fd, content.length - 1, 9, target, 0)).toBe(1);
  await expect(readAt(2 ** 30, 0, 1, target, 0)).rejects.toMatchObject({ code: "EBADF" });
});

test("reads work with io_uring turned off, and then open no ring", () => {
  const script = `
    import { openSync, readdirSync } from "node:fs";
    import { readAt } from ${MODULE};
    const [fd, target] = [openSync(process.argv[1]), Buffer.alloc(5)];
    const before = readdirSync("/proc/self/fd").length;
    await readAt(fd, 0, 5, target, 0);
    console.log(target.toString(), readdirSync("/proc/self/fd").length - before);`;
  const options = { env: { ...process.env, VARVE_IO_URING: "0" }, encoding: "utf8" } as const;
  const { path } = scratchFile(Buffer.from("varve"));
  expect(execFileSync(process.execPath, ["--input-type=module", "--eval", script, path], options)).toBe("varve 0\n");
});

test("a worker can be ended with reads and compression in flight", async () => {
  const { path, fd } = scratchFile(Buffer.alloc(16 * MIB, 1));
  const script = `
    const { parentPort, workerData: fd } = require("node:worker_threads");
    import(${MODULE}).then(async ({ BlockCodec, readAt }) => {
      const codec = new BlockCodec("zstd");
      const [plain, stored] = [Buffer.alloc(2 ** 20), Buffer.alloc(2 ** 21)];
      for (;;) {
        codec.decompress(stored, 0, 9, plain, 0, 9);
        const reads = Array.from({ length: 16 }, (_, i) => readAt(fd, i * 2 ** 20, 2 ** 20, Buffer.alloc(2 ** 20), 0));
        const compressing = codec.compress(plain, stored, new Uint32Array(256), { blockSize: 4096, level: 3, threads: 2 });
        parentPort.postMessage(0);
        await Promise.all([...reads, compressing]);
      }
    });`;
  fsyncSync(fd);
  for (let round = 0; round < 3; round++) {
    dropCache(path);
    const worker = new Worker(script, { eval: true, workerData: fd });
    await once(worker, "message");
    expect(await worker.terminate()).toBe(1);
  }
});

test("a mapped write lands in the file, and a fault is a refusal", () => {
  const { path, fd } = scratchFile(Buffer.alloc(8192));
  const writer = new MappedWriter(fd, 8192);
  expect([writer.tryWrite(1, Buffer.from("ab")), writer.tryWrite(8191, Buffer.from("ab"))]).toEqual([true, false]);
  expect(readFileSync(path).toString("latin1", 0, 4)).toBe("\0ab\0");
  ftruncateSync(fd, 4096);
  expect([
    writer.tryWrite(5000, Buffer.of(1)),
    writer.tryWrite(5000, Buffer.of(1)),
    writer.tryWrite(0, Buffer.of(1)),
  ]).toEqual([false, false, true]);
  writer[Symbol.dispose]();
  expect(writer.tryWrite(0, Buffer.of(1))).toBe(false);
});
