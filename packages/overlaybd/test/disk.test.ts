import { existsSync, readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { describe, expect, test } from "vitest";
import { Disk, mergeLayers, Stack } from "../src/index.ts";
import {
  contents,
  failure,
  GatedSource,
  GIB,
  KIB,
  MIB,
  noise,
  openDescriptors,
  scratch,
  sha256,
  vector,
} from "./support.ts";

describe("a disk", () => {
  test("lies on a shared stack without changing it, and outlives its opener's handle", async () => {
    const path = scratch();
    const stack = await Stack.open([vector("single.zfile.tar")]);
    const original = await contents(stack);
    await using first = await Disk.open({ lowers: stack, upper: path("a") });
    await using second = await Disk.open({ lowers: stack, upper: path("deep/b") });
    await stack[Symbol.asyncDispose]();
    first.write(512, 1024, noise(1024));
    expect(await contents(first, 512, 1024)).toEqual(noise(1024));
    expect(sha256(await contents(second))).toBe(sha256(original));
  });

  test("stores pages of zeros as zeroed entries, which hide the layers below", async () => {
    const path = scratch();
    await using disk = await Disk.open({ lowers: [vector("stack.0.lsmt")], upper: path("upper") });
    disk.write(0, 16 * KIB, noise(16 * KIB).fill(0, 4 * KIB, 12 * KIB));
    disk.writeZeroes(MIB, MIB);
    const layer = await disk.snapshot(path("layer"));
    expect([...((await layer?.extents()) ?? [])]).toEqual([
      { position: 0, length: 4 * KIB, zeroed: false },
      { position: 4 * KIB, length: 8 * KIB, zeroed: true },
      { position: 12 * KIB, length: 4 * KIB, zeroed: false },
      { position: MIB, length: MIB, zeroed: true },
    ]);
    expect(layer?.parentUuid).toBe(disk.lowers[0].uuid);
  });

  test("reaches the last sector of 2 TiB, in every form", async () => {
    const path = scratch();
    const size = 2048 * GIB;
    await using disk = await Disk.open({ upper: path("upper"), size });
    disk.discard(0, size);
    for (const position of [size - 4096, size / 2 - 512]) disk.write(position, 4096, noise(4096));
    expect(await contents(disk, size - 4096)).toEqual(noise(4096));
    await disk.snapshot(path("layer"));
    await mergeLayers([path("layer")], path("commit"));
    for (const name of ["layer", "commit"]) {
      await using stack = await Stack.open([path(name)]);
      expect(await contents(stack, size - 4096)).toEqual(noise(4096));
      expect(await contents(stack, size / 2 - 512, 4096)).toEqual(noise(4096));
      expect(await contents(stack, size)).toHaveLength(0);
    }
  });

  test("leaves a pair of files that reads as a hybrid layer", async () => {
    const path = scratch();
    const disk = await Disk.open({ upper: path(), size: MIB });
    disk.write(4096, 4096, noise(4096));
    disk.grow(2 * MIB);
    await disk.close();
    await using stack = await Stack.open([{ data: path("0.data"), index: path("0.index") }]);
    expect([stack.layers[0].kind, stack.size]).toEqual(["hybrid", 2 * MIB]);
    expect(await contents(stack, 4096, 4096)).toEqual(noise(4096));
  });

  test("closes every file, and keeps few while snapshots go unflushed", async () => {
    const path = scratch();
    const disk = await Disk.open({ upper: path("upper"), size: MIB });
    for (let i = 0; i < 20; i++) {
      disk.write(4096 * i, 4096, noise(4096, i));
      await disk.snapshot(path(`layer-${i}`));
      await mergeLayers(disk.lowers, path(`merged-${i}`), { sync: false });
      await disk.replaceLowers(0, disk.lowers.length, path(`merged-${i}`));
    }
    await expect.poll(() => existsSync(path("upper/0.data")), { timeout: 60_000 }).toBe(false);
    await disk.close();
    expect(readdirSync(path("upper")).sort()).toEqual(["20.data", "20.flushed", "20.index", "20.journal"]);
    expect(openDescriptors(path())).toEqual([]);
  });
});

describe("under live I/O", () => {
  test("each snapshot is one moment of a steady writer's work", async () => {
    const path = scratch();
    await using disk = await Disk.open({ upper: path("upper"), size: MIB });
    const round = (count: number): void => {
      for (const position of [0, MIB / 2]) disk.write(position, 4096, Buffer.alloc(4096, `${count},`));
    };
    let rounds = 0;
    const writer = setInterval(() => round(++rounds));
    const lowers: string[] = [];
    for (let i = 0; i < 10; i++) {
      round(++rounds);
      const first = rounds;
      lowers.push(path(`layer-${i}`));
      await Promise.all([disk.flush(), disk.snapshot(lowers[i]), disk.flush()]);
      await using stack = await Stack.open(lowers);
      expect(await contents(stack, 0, 4096)).toEqual(await contents(stack, MIB / 2, 4096));
      expect(Number.parseInt((await contents(stack, 0, 16)).toString(), 10)).toBeGreaterThanOrEqual(first);
    }
    clearInterval(writer);
    expect(await contents(disk, 0, 4096)).toEqual(Buffer.alloc(4096, `${rounds},`));
  });

  test("a slow read keeps the lowers that were replaced under it", async () => {
    const path = scratch();
    const source = new GatedSource(readFileSync(vector("single.lsmt")));
    await using disk = await Disk.open({ lowers: [source] });
    const expected = sha256(await contents(disk));
    await mergeLayers(disk.lowers, path("merged"));
    const release = source.hold();
    const reading = contents(disk);
    await disk.replaceLowers(0, 1, path("merged"));
    expect(sha256(await contents(disk))).toBe(expected);
    expect(source.disposals).toBe(0);
    release();
    expect(sha256(await reading)).toBe(expected);
    expect(source.disposals).toBe(1);
  });
});

describe("a disk refuses", () => {
  test("requests that are misaligned or out of range, and changes nothing", async () => {
    const path = scratch();
    await using disk = await Disk.open({ upper: path("upper"), size: MIB });
    const page = noise(4096);
    for (const [position, length] of [
      [MIB, 512],
      [-512, 512],
      [Number.NaN, 512],
      [0, 8192],
      [0.5, 512],
    ]) {
      expect(() => disk.write(position, length, page)).toThrow(expect.objectContaining(failure("OUT_OF_RANGE")));
      expect(disk.tryRead(position, length, page)).toBe(false);
      await expect(disk.read(position, length, page)).rejects.toMatchObject(failure("OUT_OF_RANGE"));
    }
    expect(() => disk.write(1, 512, page)).toThrow(/whole sectors/);
    expect(() => disk.discard(0, 100)).toThrow(/whole sectors/);
    expect(() => disk.grow(512)).toThrow(/cannot shrink/);
    expect(() => disk.grow(2049 * GIB)).toThrow(expect.objectContaining(failure("LIMIT")));
    await expect(disk.replaceLowers(0, 1, vector("single.lsmt"))).rejects.toMatchObject(failure("INVALID_ARGUMENT"));
    expect([...((await (await disk.snapshot(path("layer")))?.extents()) ?? [undefined])]).toEqual([]);
    expect(await disk.snapshot(path("nothing"))).toBeUndefined();
    expect(existsSync(path("nothing"))).toBe(false);
  });

  test("writes when it is read-only, and everything when it is closed", async () => {
    const disk = await Disk.open({ lowers: [vector("single.lsmt")] });
    expect(() => disk.discard(0, 512)).toThrow(expect.objectContaining(failure("READ_ONLY")));
    await disk.close();
    expect(disk.tryRead(0, 512, Buffer.alloc(512))).toBe(false);
    await expect(contents(disk)).rejects.toMatchObject(failure("CLOSED"));
    await expect(disk.flush()).rejects.toMatchObject(failure("CLOSED"));
  });

  test("a second opener, and a directory that cannot be made", async () => {
    const upper = scratch()("upper");
    await using _ = await Disk.open({ upper, size: MIB });
    await expect(Disk.open({ upper })).rejects.toMatchObject(failure("BUSY"));
    await expect(Disk.open({ upper: "/proc/none/upper", size: MIB })).rejects.toMatchObject(failure("IO", /ENOENT/));
  });

  test("a snapshot that cannot be placed, and goes on", async () => {
    const path = scratch();
    await using disk = await Disk.open({ upper: path("upper"), size: MIB });
    disk.write(0, 4096, noise(4096));
    writeFileSync(path("taken"), "mine");
    await expect(disk.snapshot(path("taken"))).rejects.toMatchObject(failure("INVALID_ARGUMENT", /exists/));
    await expect(disk.snapshot(path("missing/layer"))).rejects.toMatchObject(failure("IO", /ENOENT/));
    await expect(disk.snapshot(path("aborted"), AbortSignal.abort())).rejects.toMatchObject({ name: "AbortError" });
    expect(readFileSync(path("taken"), "utf8")).toBe("mine");
    expect(readdirSync(path("upper")).sort()).toEqual(["0.data", "0.index", "0.journal"]);
    disk.write(4096, 4096, noise(4096, 1));
    await disk.snapshot(path("layer"));
    await using stack = await Stack.open([path("layer")]);
    expect(await contents(stack, 0, 8192)).toEqual(Buffer.concat([noise(4096), noise(4096, 1)]));
  });

  test("a 256th layer", async () => {
    const path = scratch();
    const lowers = Array.from({ length: 255 }, () => vector("stack.0.lsmt"));
    await using disk = await Disk.open({ lowers, upper: path("upper") });
    disk.write(0, 512, noise(512));
    await expect(disk.snapshot(path("layer"))).rejects.toMatchObject(failure("LIMIT", /255/));
    await expect(Stack.open([...lowers, lowers[0]])).rejects.toMatchObject(failure("LIMIT", /255/));
  });
});

describe("an upper stays within a quarter more than its data", () => {
  const SIZE = 64 * MIB;
  const piece = noise(MIB);
  const allocated = (directory: string): number =>
    readdirSync(directory).reduce((sum, name) => sum + 512 * statSync(`${directory}/${name}`).blocks, 0);
  const fill = (disk: Disk, start: number, step: (i: number) => number): void => {
    for (let position = start, i = 0; position < start + SIZE; ) {
      const length = Math.min(step(i++), start + SIZE - position);
      disk.write(position, length, piece);
      position += length;
    }
  };
  const loops: Record<string, (disk: Disk, round: number) => void> = {
    "rewritten in pieces of changing sizes": (disk, round) => fill(disk, 0, (i) => ((i + round) % 2 ? 512 : 16 * KIB)),
    "discarded and rewritten": (disk) => {
      disk.discard(0, SIZE);
      fill(disk, 0, () => 64 * KIB);
    },
    "discarded and written elsewhere": (disk, round) => {
      disk.discard(0, disk.size);
      fill(disk, round * SIZE, () => MIB);
    },
  };

  test.each(Object.keys(loops))("%s", async (name) => {
    const upper = scratch()();
    for (let round = 0; round < 10; ) {
      const disk = await Disk.open({ upper, size: GIB });
      for (const end = round + 5; round < end; round++) loops[name](disk, round);
      await disk.close({ flush: false });
    }
    expect(allocated(upper)).toBeGreaterThanOrEqual(SIZE);
    expect(allocated(upper)).toBeLessThanOrEqual(1.25 * SIZE);
  });

  test("its logs are compacted too", async () => {
    const upper = scratch()();
    await using disk = await Disk.open({ upper, size: MIB });
    for (let i = 1; i <= 200_000; i++) {
      disk.write(0, 512, i % 2 ? piece : Buffer.alloc(512));
      if (i > 100_000 && i % 10_000 === 0) await disk.flush();
    }
    expect(allocated(upper)).toBeLessThan(MIB);
  });
});
