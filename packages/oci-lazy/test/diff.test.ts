import { mkdirSync, writeFileSync } from "node:fs";
import { LayerWriter, packRawImage } from "@varve/overlaybd";
import { describe, expect, test } from "vitest";
import { diffStacks, exportImage, type LayerLocation, LayerOpener, prepareImage } from "../src/index.ts";
import { failure, MIB, noise, scratch } from "./support/files.ts";
import { run } from "./support/programs.ts";
import { CountingStore } from "./support/stores.ts";
import { directory, type Entry, file, hardlink, symlink } from "./support/tar.ts";
import { cannotMount, layoutOf, withMounted } from "./support/trees.ts";

async function stackOf(...layers: Entry[][]): Promise<LayerLocation[]> {
  const image = await prepareImage(`oci:${await layoutOf(...layers)}`, { store: new CountingStore() });
  return image.layers.map(({ location }) => location);
}

async function diff(before: LayerLocation[], after: LayerLocation[], opener?: LayerOpener): Promise<string[]> {
  const changes = await Array.fromAsync(diffStacks(before, after, { opener }));
  return changes.map(({ change, type, path, aspects }) => [change, type, path, ...aspects].join(" "));
}

async function layerOver(size: number, position: number, bytes: Buffer): Promise<LayerLocation> {
  const path = scratch()("layer");
  await using writer = await LayerWriter.create(path, { size });
  await writer.write(position, bytes);
  await writer.finish();
  return { type: "file", path };
}

async function packed(disk: string): Promise<LayerLocation[]> {
  await packRawImage(disk, `${disk}.layer`);
  return [{ type: "file", path: `${disk}.layer` }];
}

test("lists what was added, changed and removed, and how", async () => {
  const names = ["same", "rewritten", "content", "mode", "owner", "time", "attributes", "type", "gone/deep/file"];
  const stack = await stackOf(
    [...names.map((name) => file(name)), symlink("link", "a"), { path: "device", type: "character", device: [1, 3] }],
    [
      file("rewritten"),
      file("content", "CONTENT"),
      { ...file("mode"), mode: 0o4755 },
      { ...file("owner"), pax: { gid: "70000" } },
      { ...file("time"), pax: { mtime: "1500000000.5" } },
      { ...file("attributes"), pax: { "SCHILY.xattr.user.a": "1" } },
      directory("type"),
      file("type/caf\xc3\xa9"),
      file("type/caf\xe9"),
      hardlink("second-name", "same"),
      file(".wh.gone", ""),
      symlink("link", "b"),
      { path: "device", type: "character", device: [1, 5] },
    ],
  );
  expect(await diff(stack.slice(0, 1), stack)).toEqual([
    "changed file /attributes attributes",
    "changed file /content content",
    "changed character /device content",
    "removed directory /gone",
    "removed directory /gone/deep",
    "removed file /gone/deep/file",
    "changed symlink /link content",
    "changed file /mode mode",
    "changed file /owner owner",
    "added file /second-name",
    "changed file /time time",
    "changed directory /type type",
    "added file /type/café",
    "added file /type/caf\\xe9",
  ]);
  expect(await diff(stack, stack)).toEqual([]);
});

test("finds a block that changed under an untouched inode, and reads no shared data", async () => {
  const data = noise(4096, 1);
  const stack = await stackOf([file("small", data), file("large", noise(16 * MIB))]);
  let bytesRead = 0;
  class CountingOpener extends LayerOpener {
    override async openStack(lowers: LayerLocation[]) {
      const opened = await super.openStack(lowers);
      const read = opened.read.bind(opened);
      opened.read = (position, length, ...rest) => {
        bytesRead += length;
        return read(position, length, ...rest);
      };
      return opened;
    }
  }
  await using device = await new LayerOpener().openStack(stack);
  const bytes = Buffer.alloc(120 * MIB);
  await device.read(0, bytes.length, bytes);
  const changed = [...stack, await layerOver(device.size, bytes.indexOf(data), noise(512, 2))];
  expect(await diff(stack, changed, new CountingOpener())).toEqual(["changed file /small content"]);
  expect(bytesRead).toBeLessThan(MIB);
});

test("names a disk that is no file system, or a damaged one", async () => {
  const stack = await stackOf([file("a/b")]);
  const blank = [await layerOver(MIB, 0, noise(4096))];
  await expect(diff(stack, blank)).rejects.toMatchObject(failure("IMAGE_INVALID", /second disk holds no sound ext4/));
  await using device = await new LayerOpener().openStack(stack);
  // The first inode table follows the bitmaps of 16 groups.
  const damaged = [...stack, await layerOver(device.size, 34 * 4096, noise(4096))];
  await expect(diff(stack, damaged)).rejects.toMatchObject(failure("IMAGE_INVALID", /Cannot compare/));
});

describe.skipIf(cannotMount())("on disks that others wrote", () => {
  test("shows what Linux did", async () => {
    const disk = scratch()("disk.raw");
    const layers = [file("etc/a"), file("etc/b"), file("data", noise(MIB))];
    await exportImage(`oci:${await layoutOf(layers)}`, disk);
    await withMounted(
      disk,
      "rw",
      'cd "$1"; cat etc/a; mv etc/b etc/c; echo x >>data; fallocate -l 1M new; touch -m -r etc/a data',
    );
    expect(await diff(await stackOf(layers), await packed(disk))).toEqual([
      "changed file /data content",
      "removed file /etc/b",
      "added file /etc/c",
      "added file /new",
    ]);
  });

  test("reads other layouts of ext2 and ext4, and refuses a loop of directories", async () => {
    const path = scratch();
    mkdirSync(path("root/d"), { recursive: true });
    const make = async (name: string, options: string): Promise<LayerLocation[]> => {
      await run("sh", ["-ec", `find root -exec touch -d @1500000000 {} +; mke2fs -q ${options} -d root ${name} 16M`], {
        cwd: path(),
      });
      return packed(path(name));
    };
    writeFileSync(path("root/d/large"), noise(100_000));
    writeFileSync(path("root/small"), "one");
    const before = await make("old", "-t ext2 -b 1024");
    writeFileSync(path("root/small"), "two");
    expect(await diff(before, await make("new", "-t ext4 -b 4096 -O inline_data"))).toEqual([
      "changed file /small content",
    ]);
    await run("debugfs", ["-w", "-R", "ln d d/loop", path("old")]);
    await run("mv", [path("old"), path("loop")]);
    await expect(diff(before, await packed(path("loop")))).rejects.toMatchObject(failure("IMAGE_INVALID", /two names/));
  });
});
