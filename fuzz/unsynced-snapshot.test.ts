import assert from "node:assert/strict";
import { mkdtempDisposable, readFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { Disk, mergeLayers } from "../packages/overlaybd/src/index.ts";
import { snapshotSurvivedOn } from "../packages/overlaybd/src/upper/recovery.ts";
import { Random } from "./random.ts";
import { SimulatedMachine } from "./simulated-machine.ts";

const SIZE = 8192;

/** A flushed disk of `flushedByte`, overwritten with twos and sealed with no sync. */
async function sealedDisk(seed: number, flushedByte = 1) {
  const machine = new SimulatedMachine(new Random(seed));
  const open = async (...paths: string[]): Promise<Disk> => {
    const { files } = machine;
    const lowers = await Promise.all(paths.map(async (path) => (await files.open(path)) ?? assert.fail(path)));
    return machine.complete(Disk.open({ lowers, upper: "/upper", size: SIZE, fileSystem: files }));
  };
  const survived = () => machine.complete(snapshotSurvivedOn(machine.files, "/upper", "/layers/a"));
  const disk = await open();
  disk.write(0, SIZE, Buffer.alloc(SIZE, flushedByte));
  await machine.complete(disk.flush());
  disk.write(0, SIZE, Buffer.alloc(SIZE, 2));
  await machine.complete(disk.snapshot("/layers/a"));
  return { machine, disk, open, survived };
}

async function contents(disk: Disk): Promise<Buffer> {
  const bytes = Buffer.alloc(SIZE);
  await disk.read(0, SIZE, bytes);
  return bytes;
}

describe.each([1, 2, 3])("with seed %i", (seed) => {
  test("a snapshot that survived a kill survives a power loss", async () => {
    const { machine, open, survived } = await sealedDisk(seed);
    machine.restart(false);
    expect(await survived()).toBe(true);
    machine.restart(true);
    expect(await contents(await open("/layers/a"))).toEqual(Buffer.alloc(SIZE, 2));
  });

  test.each([
    { later: false, what: "a snapshot" },
    { later: true, what: "two snapshots" },
  ])("a kill undoes nothing in the merge of $what that outlasted a power loss", async ({ later }) => {
    // Zeros have no slot to overwrite, so the flushed index lacks the twos.
    const { machine, disk, open } = await sealedDisk(seed, 0);
    const paths = later ? ["/layers/a", "/layers/b"] : ["/layers/a"];
    if (later) {
      disk.write(0, SIZE, Buffer.alloc(SIZE, 3));
      await machine.complete(disk.snapshot("/layers/b"));
    }
    machine.restart(false);
    for (const path of paths)
      expect(await machine.complete(snapshotSurvivedOn(machine.files, "/upper", path))).toBe(true);
    machine.restart(true);
    await using scratch = await mkdtempDisposable(join(tmpdir(), "varve-fuzz-"));
    const merged = join(scratch.path, "merged");
    await mergeLayers((await open(...paths)).lowers, merged, { uuid: "139a74bd-37ee-4dc4-8ded-f4649631f780" });
    machine.install("/merged", await readFile(merged));
    machine.restart(false);
    expect(await contents(await open("/merged"))).toEqual(Buffer.alloc(SIZE, later ? 3 : 2));
  });

  test("a snapshot whose sync failed is refused, and the next flush is a true one", async () => {
    const { machine, disk, open, survived } = await sealedDisk(seed);
    machine.plan("EIO", 0);
    await expect(machine.complete(disk.flush())).rejects.toThrow(/may be lost/);
    machine.restart(false);
    await expect(open("/layers/a")).rejects.toThrow(/sync failed before \/layers\/a/);
    expect(await survived()).toBe(false);
    await machine.files.remove("/layers/a");
    const reopened = await open();
    await machine.complete(reopened.flush());
    const flushed = await contents(reopened);
    machine.restart(true);
    expect(await contents(await open())).toEqual(flushed);
  });
});
