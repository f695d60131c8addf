import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { copyFileSync, mkdirSync, readFileSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { Worker } from "node:worker_threads";
import { gzipSync } from "node:zlib";
import { describe, expect, test } from "vitest";
import {
  Disk,
  encodeTrace,
  Layer,
  parseTrace,
  readImageConfig,
  Stack,
  type TraceRecord,
  verifyLayer,
} from "../src/index.ts";
import { contents, failure, GatedSource, MIB, nodeCommand, scratch, sha256, vector } from "./support.ts";

const THREE = [0, 1, 2].map((i) => vector(`stack.${i}.lsmt`));

describe("a stack", () => {
  test("is opened on another thread from the shared index, with no copy", async () => {
    const paths = [...THREE, vector("mixed.zfile.tar")];
    await using stack = await Stack.open(paths);
    const worker = new Worker(
      `const { parentPort, workerData: { module, paths, shared } } = require("node:worker_threads");
      import(module).then(async ({ Stack }) => {
        const stack = await Stack.open(paths, { shared });
        const bytes = Buffer.alloc(stack.size);
        await stack.read(0, stack.size, bytes);
        await stack[Symbol.asyncDispose]();
        parentPort.postMessage([bytes, stack.index.extents.buffer instanceof SharedArrayBuffer]);
      });`,
      {
        eval: true,
        workerData: { module: join(import.meta.dirname, "../src/index.ts"), paths, shared: stack.share() },
      },
    );
    const [[bytes, isShared]] = await once(worker, "message");
    expect([sha256(bytes), isShared]).toEqual([sha256(await contents(stack)), true]);

    const source = new GatedSource(readFileSync(paths[3]));
    await using _ = await Stack.open([...THREE, source], { shared: stack.share() });
    expect(source.reads).toBe(0);
    await expect(Stack.open(paths.toReversed(), { shared: stack.share() })).rejects.toMatchObject(
      failure("INVALID_ARGUMENT"),
    );
  });

  test("disposes of each source once, whether it opens or not", async () => {
    const sources = Array.from(
      { length: 40 },
      (_, i) => new GatedSource(i === 1 ? Buffer.alloc(9000) : readFileSync(THREE[0])),
    );
    await expect(Stack.open(sources)).rejects.toMatchObject(failure("CORRUPT"));
    expect(sources.map(({ disposals }) => disposals)).toEqual(sources.map(() => 1));
    const source = new GatedSource(readFileSync(THREE[0]));
    const layer = await Layer.open(source);
    const stack = await Stack.open([layer]);
    await Promise.all([layer[Symbol.asyncDispose](), layer[Symbol.asyncDispose]()]);
    expect(source.disposals).toBe(0);
    await stack[Symbol.asyncDispose]();
    expect(source.disposals).toBe(1);
  });

  test("passes an abort on to its sources", async () => {
    const source = new GatedSource(readFileSync(vector("single.zfile.tar")));
    await using stack = await Stack.open([source]);
    const controller = new AbortController();
    const release = source.hold();
    const reading = stack.read(0, stack.size, Buffer.alloc(stack.size), 0, controller.signal);
    controller.abort(new Error("enough"));
    release();
    await expect(reading).rejects.toThrow("enough");
  });

  test("fetches a block again when a cached copy fails its checksum", async () => {
    const sound = readFileSync(vector("single.zstd-4k-crc.zfile"));
    const source = Object.assign(new GatedSource(sound), {
      async invalidate() {
        source.bytes = sound;
      },
    });
    await using stack = await Stack.open([source]);
    const expected = sha256(await contents(stack));
    source.bytes = Buffer.from(sound).fill(7, 5000, 5010);
    expect(sha256(await contents(stack))).toBe(expected);
  });

  test("locates a read as a trace records it", async () => {
    await using stack = await Stack.open(THREE);
    await using disk = await Disk.open({ lowers: stack });
    disk.startTrace();
    await contents(disk, 1000, 200_000);
    const bytes = (records: TraceRecord[]): string =>
      records.flatMap(({ layer, offset, length }) => Array.from({ length }, (_, i) => `${layer}:${offset + i}`)).join();
    const recorded = parseTrace(disk.finishTrace());
    expect(recorded.length).toBeGreaterThan(10);
    expect(bytes(stack.locate(1000, 200_000))).toBe(bytes(recorded));
    expect(parseTrace(encodeTrace([{ layer: 2, offset: 512, length: MIB + 1 }]))).toEqual([
      { layer: 2, offset: 512, length: MIB },
      { layer: 2, offset: MIB + 512, length: 1 },
    ]);
  });

  test("needs no bytes of a blob but those that blobRange gives", async () => {
    const sound = readFileSync(vector("single.zfile.tar"));
    const source = new GatedSource(sound);
    await using stack = await Stack.open([source]);
    const [extent] = [...stack.extents()].filter(({ zeroed }) => !zeroed).slice(-1);
    const expected = await contents(stack, extent.position, extent.length);
    await contents(stack, 0, 100);
    source.bytes = Buffer.alloc(sound.length);
    for (const { offset, length } of stack.locate(extent.position, extent.length)) {
      const range = stack.layers[0].blobRange(offset, length);
      sound.copy(source.bytes, range.position, range.position, range.position + range.length);
    }
    expect(await contents(stack, extent.position, extent.length)).toEqual(expected);
  });

  // Asking for the figure takes some of the first bound. One number boxed in each call would take 17,600.
  test.each([
    ["nothing", 0, 2000],
    ["only a few boxed numbers beyond 2 GiB", 2 ** 32, 1100 * 100],
  ])("reads and writes that hit allocate %s", (_, base, bytesMax) => {
    const script = `
      import { getHeapStatistics } from "node:v8";
      const lowers = ${JSON.stringify([...THREE, vector("mixed.zfile.tar"), vector("single.zstd-64k-crc.zfile")])};
      await using disk = await engine.Disk.open({ lowers, upper: ${JSON.stringify(scratch()())}, size: ${base} + 2 ** 26 });
      const page = Buffer.alloc(4096);
      const data = Buffer.alloc(4096, 1);
      await disk.read(0, 2 ** 22, Buffer.alloc(2 ** 22));
      let misses = 0;
      const round = () => {
        for (let i = 0; i < 1000; i++) if (!disk.tryRead(${base} + ((i * 7919) % 4000) * 512, 4096, page)) misses++;
        for (let i = 0; i < 100; i++) disk.write(${base} + i * 8192, 4096, data);
      };
      const growth = [];
      for (let i = 0; i < 200; i++) {
        const before = getHeapStatistics().used_heap_size;
        round();
        growth.push(getHeapStatistics().used_heap_size - before);
        // A system that reclaims idle pages makes a few reads miss.
        if (misses > 0) await disk.read(0, 2 ** 22, Buffer.alloc(2 ** 22));
      }
      if (misses > 10_000) throw new Error(misses + " reads missed.");
      console.log(growth.slice(-51).sort((a, b) => a - b)[25]);`;
    expect(Number(execFileSync(...nodeCommand(script, "--no-concurrent-recompilation")))).toBeLessThan(bytesMax);
  });
});

describe("a damaged layer is named, with the place", () => {
  const setting =
    (position: number, ...values: number[]) =>
    (bytes: Buffer) => {
      bytes.set(values, position < 0 ? bytes.length + position : position);
      return bytes;
    };
  const firstEntry = Number(readFileSync(vector("single.lsmt")).subarray(-4096).readBigUInt64LE(32));

  test.each<[string, string, (bytes: Buffer) => Buffer, string, RegExp]>([
    ["an empty file", "single.lsmt", () => Buffer.alloc(0), "CORRUPT", /byte 0: it is too short/],
    ["another kind of file", "plain.bin", (bytes) => bytes, "CORRUPT", /byte 0: .* another kind/],
    ["a cut layer", "single.lsmt", (bytes) => bytes.subarray(0, 50_000), "CORRUPT", /byte 45904: .* cut short/],
    ["a cut ZFile", "single.zstd-4k-crc.zfile", (bytes) => bytes.subarray(0, -1), "CORRUPT", /byte 33448: it ends/],
    ["a cut archive", "single.zfile.tar", (bytes) => bytes.subarray(0, 9000), "CORRUPT", /byte 9000: .* promises/],
    ["a flipped tar header", "single.zfile.tar", setting(3, 0), "CORRUPT", /byte 148: .* checksum/],
    ["a flipped ZFile header", "single.zstd-4k-crc.zfile", setting(56, 1), "CORRUPT", /byte 0: .* checksum/],
    ["a flipped block", "single.zstd-4k-crc.zfile", setting(5000, 1), "CORRUPT", /byte \d+: block \d+ fails/],
    ["a flipped table", "single.zstd-4k-crc.zfile", setting(-516, 20), "CORRUPT", /table of blocks fails/],
    ["a flipped ZFile trailer", "single.zstd-4k-crc.zfile", setting(-1, 1), "CORRUPT", /trailer fails/],
    ["a vast index", "single.lsmt", setting(-4096 + 45, 1), "CORRUPT", /claims \d+ entries/],
    ["a vast device", "single.lsmt", setting(-4096 + 54, 1), "LIMIT", /2 TiB/],
    ["a size that the header denies", "single.lsmt", setting(-4096 + 51, 1), "CORRUPT", /disagree/],
    ["entries out of order", "single.lsmt", setting(firstEntry + 2, 1), "CORRUPT", /entry 1 is out of order/],
    ["an entry outside the data", "single.lsmt", setting(firstEntry + 11, 1), "CORRUPT", /entry 0 points outside/],
    ["a data file alone", "pair.data", (bytes) => bytes, "NOT_SEALED", /index file/],
    ["an index file alone", "pair.index", (bytes) => bytes, "INVALID_ARGUMENT", /data file/],
    [
      "turboOCI's archive",
      "ext4.src.1.tar",
      (bytes) => gzipSync(bytes.fill(0, 0, 100).fill("ext4.fs.meta", 0, 12)),
      "UNSUPPORTED",
      /turboOCI/,
    ],
    ["turboOCI's metadata", "sealed.lsmt", (bytes) => setting(108_032 + 31, 1)(bytes), "UNSUPPORTED", /turboOCI/],
  ])("%s", async (_, name, damage, code, message) => {
    const path = scratch()("damaged");
    writeFileSync(path, damage(readFileSync(vector(name))));
    await expect(verifyLayer(path)).rejects.toMatchObject(failure(code, message));
    await expect(verifyLayer(path)).rejects.toThrow(path);
  });

  test("a file that shrinks while it is open, unlike one that is missing or is no file", async () => {
    const path = scratch();
    copyFileSync(vector("single.lsmt"), path("layer"));
    await using stack = await Stack.open([path("layer")]);
    truncateSync(path("layer"), 5000);
    await expect(contents(stack)).rejects.toMatchObject(failure("CORRUPT", /cut short/));
    await expect(Stack.open([path("none")])).rejects.toMatchObject(failure("IO", /none: ENOENT/));
    execFileSync("mkfifo", [path("fifo")]);
    await expect(Stack.open([path("fifo")])).rejects.toMatchObject(failure("INVALID_ARGUMENT", /regular file/));
  });
});

describe("config.v1.json", () => {
  test("gives each layer from the first place that has it", async () => {
    const path = scratch();
    mkdirSync(path("second"));
    copyFileSync(THREE[1], path("second/overlaybd.commit"));
    const upper = { data: vector("upper.data"), index: vector("upper.index") };
    const lowers = [
      { file: THREE[0] },
      { file: "gone", dir: "second" },
      { dir: "third", digest: "sha256:ab", size: 9 },
      { dir: "fast" },
    ];
    writeFileSync(
      path("config"),
      JSON.stringify({ repoBlobUrl: "https://r.example/blobs/", lowers, upper, accelerationLayer: true, other: 1 }),
    );
    expect(await readImageConfig(path("config"))).toEqual({
      lowers: [
        THREE[0],
        path("second/overlaybd.commit"),
        { url: "https://r.example/blobs/sha256:ab", digest: "sha256:ab", size: 9 },
      ],
      upper,
      trace: path("fast/trace"),
    });
  });

  test.each([
    ['{"lowers":[{"targetDigest":"sha256:ab"}]}', "UNSUPPORTED", /lowers\[0\] is a turboOCI/],
    ['{"lowers":[{"file":"gone"}]}', "CORRUPT", /lowers\[0\] has no layer at .*gone/],
    ['{"lowers":{}}', "CORRUPT", /list/],
    ['{"lowers":[', "CORRUPT", /not JSON/],
  ])("refuses %s", async (text, code, message) => {
    const path = scratch()("config");
    writeFileSync(path, text);
    await expect(readImageConfig(path)).rejects.toMatchObject(failure(code, message));
  });
});
