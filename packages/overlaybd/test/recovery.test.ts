import { execFileSync, spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import {
  appendFileSync,
  copyFileSync,
  mkdirSync,
  readFileSync,
  rmSync,
  statSync,
  truncateSync,
  writeFileSync,
} from "node:fs";
import { createInterface } from "node:readline";
import { describe, expect, test } from "vitest";
import { Disk, Stack, snapshotSurvived, verifyLayer } from "../src/index.ts";
import { contents, failure, MIB, nodeCommand, noise, scratch, sha256, vector } from "./support.ts";

test("every acknowledged write survives kill -9, through flushes and snapshots", async () => {
  const path = scratch();
  const script = `
    import { writeSync } from "node:fs";
    const disk = await engine.Disk.open({ upper: ${JSON.stringify(path("upper"))}, size: 2 ** 30 });
    for (let page = 0; page < 2 ** 18; page++) {
      disk.write(page * 4096, 4096, Buffer.alloc(4096, page + ","));
      writeSync(3, page + "\\n");
      if (page % 700 === 0) await disk.flush();
      if (page % 1000 === 999) await disk.snapshot(${JSON.stringify(path("layer-"))} + Math.floor(page / 1000));
    }`;
  const child = spawn(...nodeCommand(script), { stdio: ["ignore", "inherit", "inherit", "pipe"] });
  const exited = once(child, "exit");
  let pages = 0;
  for await (const _ of createInterface(child.stdio[3] as NodeJS.ReadableStream))
    if (++pages === 3500) child.kill("SIGKILL");
  expect(await exited).toEqual([null, "SIGKILL"]);
  const lowers: string[] = [];
  while (await snapshotSurvived(path("upper"), path(`layer-${lowers.length}`)))
    lowers.push(path(`layer-${lowers.length}`));
  expect(lowers.length).toBeGreaterThanOrEqual(3);
  await using disk = await Disk.open({ lowers, upper: path("upper") });
  const expected = Buffer.concat(Array.from({ length: pages }, (_, page) => Buffer.alloc(4096, `${page},`)));
  expect(sha256(await contents(disk, 0, expected.length))).toBe(sha256(expected));
});

describe("an upper that was left behind", () => {
  /** Page 0 is flushed. Page 1 is not, and hides the lower's data. */
  async function abandoned(upper: string): Promise<void> {
    const disk = await Disk.open({ lowers: [vector("stack.0.lsmt")], upper });
    disk.write(0, 4096, noise(4096, 0));
    await disk.flush();
    disk.write(4096, 4096, noise(4096, 1));
    await disk.close({ flush: false });
  }

  async function expectOnlyFlushed(upper: string): Promise<void> {
    await using lower = await Stack.open([vector("stack.0.lsmt")]);
    await using disk = await Disk.open({ lowers: lower, upper });
    expect(await contents(disk, 0, 8192)).toEqual(Buffer.concat([noise(4096, 0), await contents(lower, 4096, 4096)]));
  }

  test("drops an entry whose data never arrived", async () => {
    const path = scratch();
    await abandoned(path());
    truncateSync(path("0.data"), 8192);
    truncateSync(path("0.data"), 12288);
    await expectOnlyFlushed(path());
  });

  test("passes over another boot's journal and a torn index", async () => {
    const path = scratch();
    await abandoned(path());
    writeFileSync(path("0.journal"), readFileSync(path("0.journal")).fill("x", 16, 20));
    appendFileSync(path("0.index"), Buffer.alloc(16 + 9));
    await expectOnlyFlushed(path());
    // Upstream refuses blank entries, so the next flush leaves none.
    expect(statSync(path("0.index")).size).toBe(4096 + 16);
  });

  test("takes back a snapshot that its owner forgot, and leaves that file alone", async () => {
    const path = scratch();
    const first = await Disk.open({ upper: path("upper"), size: MIB });
    first.write(0, 8192, noise(8192));
    await first.snapshot(path("layer"));
    first.discard(0, 4096);
    await first.close({ flush: false });
    const sealed = readFileSync(path("layer"));
    await using second = await Disk.open({ upper: path("upper") });
    expect(await contents(second, 0, 8192)).toEqual(noise(8192).fill(0, 0, 4096));
    second.write(4096, 4096, noise(4096, 2));
    expect(readFileSync(path("layer"))).toEqual(sealed);
  });

  test("is read as a layer with its unflushed writes and growth, but never while a disk has it", async () => {
    const path = scratch();
    const pair = { data: path("0.data"), index: path("0.index") };
    const disk = await Disk.open({ upper: path(), size: 4096 });
    disk.write(0, 4096, noise(4096, 1));
    await disk.flush();
    disk.grow(8192);
    disk.write(0, 8192, noise(8192));
    await expect(Stack.open([pair])).rejects.toMatchObject(failure("BUSY"));
    await disk.close({ flush: false });
    await using stack = await Stack.open([pair]);
    expect(await contents(stack)).toEqual(noise(8192));
    await expect(Disk.open({ upper: path() })).rejects.toMatchObject(failure("BUSY"));
  });

  test("is refused as a layer if its data is cut short", async () => {
    const path = scratch();
    await abandoned(path());
    truncateSync(path("0.data"), 4096);
    const pair = { data: path("0.data"), index: path("0.index") };
    await expect(Stack.open([pair])).rejects.toMatchObject(failure("CORRUPT", /0\.data .* byte 4096/));
    await expect(verifyLayer(pair)).rejects.toMatchObject(failure("CORRUPT"));
  });

  test.each([true, false])("gives back the space of small zeroed runs, with flush: %s", async (flush) => {
    const path = scratch();
    for (let round = 0; round < 5; round++) {
      const disk = await Disk.open({ upper: path(), size: 2 * MIB });
      if (round > 0) expect(await contents(disk, MIB, 512)).toEqual(noise(512, round - 1));
      disk.write(0, MIB, noise(MIB));
      disk.write(MIB, 512, noise(512, round));
      for (let at = 0; at < MIB; at += 4096) disk.write(at, 4096, Buffer.alloc(4096));
      await disk.close({ flush });
    }
    expect(statSync(path("0.data")).blocks * 512).toBeLessThan(1.25 * MIB);
  });

  test("is refused if flushed data is gone, or a later release made it", async () => {
    const path = scratch();
    await abandoned(path());
    const data = readFileSync(path("0.data"));
    truncateSync(path("0.data"), 5000);
    await expect(Disk.open({ upper: path() })).rejects.toMatchObject(failure("CORRUPT", /0\.data .* flushed/));
    writeFileSync(path("0.data"), data.toString("latin1").replace("varve upper 1", "varve upper 2"), "latin1");
    await expect(Disk.open({ upper: path() })).rejects.toMatchObject(failure("UNSUPPORTED", /later release/));
    rmSync(path("0.data"));
    await expect(Disk.open({ upper: path() })).rejects.toMatchObject(failure("CORRUPT", /missing/));
  });
});

test("upstream's writable layer is read past a torn log tail and entries without data", async () => {
  const path = scratch();
  const pair = { data: path("data"), index: path("index") };
  copyFileSync(vector("pair.data"), pair.data);
  const beyondData = Buffer.from("0000000000002000ffff000000000000", "hex");
  writeFileSync(pair.index, Buffer.concat([readFileSync(vector("pair.index")), beyondData, Buffer.alloc(7, 1)]));
  await using recovered = await Stack.open([pair]);
  await expect(verifyLayer(pair)).rejects.toMatchObject(failure("CORRUPT", /ends before data/));
  await using committed = await Stack.open([vector("single.lsmt")]);
  expect(sha256(await contents(recovered))).toBe(sha256(await contents(committed)));
});

const UNSHARE = ["--map-root-user", "--mount"];
const canMount = spawnSync("unshare", [...UNSHARE, "true"]).status === 0;

test("a full disk fails each request with a code, and all goes on once there is room", ({ skip }) => {
  skip(!canMount && process.env.CI !== "true", "it needs a mount namespace, for a small file system");
  const directory = scratch()("small");
  mkdirSync(directory);
  const [node, args] = nodeCommand(`
    import assert from "node:assert/strict";
    import { readdirSync, rmSync, writeFileSync } from "node:fs";
    const full = { code: "OVERLAYBD_NO_SPACE" };
    const page = (i) => Buffer.alloc(4096, i + ",");
    writeFileSync("ballast", Buffer.alloc(2 ** 20));
    const disk = await engine.Disk.open({ upper: "upper", size: 2 ** 30 });
    let pages = 0;
    assert.throws(() => { for (;; pages++) disk.write(pages * 8192, 4096, page(pages)); }, full);
    // Now the journal's mapping meets the full disk.
    assert.throws(() => { for (let i = 0; ; i++) disk.discard(2 ** 29 + i * 1024, 512); }, full);
    await assert.rejects(disk.flush(), full);
    await assert.rejects(disk.snapshot("layer"), full);
    await assert.rejects(engine.packRawImage("ballast", "packed"), full);
    disk.write(0, 4096, page(0));
    rmSync("ballast");
    await disk.snapshot("layer");
    await disk.close();
    await using stack = await engine.Stack.open(["layer"]);
    const actual = Buffer.alloc(4096);
    for (let i = 0; i <= pages; i++) {
      await stack.read(i * 8192, 4096, actual);
      assert.deepEqual(actual, i < pages ? page(i) : Buffer.alloc(4096));
    }
    console.log(readdirSync(".").sort().join(), pages > 100);`);
  const shell = 'mount -t tmpfs -o size=2m none "$0" && cd "$0" && exec "$@"';
  const output = execFileSync("unshare", [...UNSHARE, "sh", "-c", shell, directory, node, ...args], {
    encoding: "utf8",
  });
  expect(output).toBe("layer,upper true\n");
});
