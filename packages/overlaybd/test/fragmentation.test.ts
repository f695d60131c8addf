import { expect, test } from "vitest";
import { Disk, Layer, LayerWriter, mergeLayers, Stack, verifyLayer } from "../src/index.ts";
import { failure, MIB, scratch } from "./support.ts";

const EXTENTS = 1_010_000;
const SIZE = EXTENTS * 1024;

/** Sets every second sector apart, mostly with zeroed entries, which keeps the files small. */
const holdsData = (extent: number): boolean => extent % 64 === 0;

async function writeBase(path: string): Promise<void> {
  await using writer = await LayerWriter.create(path, { size: SIZE, sync: false, digest: false });
  for (let position = 0; position < SIZE; position += 16 * MIB) await writer.write(position, Buffer.alloc(MIB, 0xbb));
  await writer.finish();
}

function scatter(disk: Disk, first: number, end: number): void {
  const sector = Buffer.alloc(512, 0xaa);
  for (let extent = first; extent < end; extent++) {
    if (holdsData(extent)) disk.write(extent * 1024, 512, sector);
    else disk.discard(extent * 1024, 512);
  }
}

async function expectScattered(stack: Stack, changed = -1): Promise<void> {
  const actual = Buffer.alloc(MIB);
  const expected = Buffer.alloc(MIB);
  for (let position = 0; position < SIZE; position += MIB) {
    const length = Math.min(MIB, SIZE - position);
    expected.fill(position % (16 * MIB) === 0 ? 0xbb : 0);
    for (let at = 0; at < length; at += 1024) expected.fill(holdsData((position + at) / 1024) ? 0xaa : 0, at, at + 512);
    if (changed >= position && changed < position + MIB)
      expected.fill(0xcc, changed - position, changed - position + 512);
    await stack.read(position, length, actual);
    expect(actual.compare(expected, 0, length, 0, length), `the MiB at ${position}`).toBe(0);
  }
}

test("an upper of over a million extents seals into one valid layer, while writes go on", async () => {
  const path = scratch();
  await writeBase(path("base"));
  const disk = await Disk.open({ lowers: [path("base")], upper: path("upper") });
  scatter(disk, 0, EXTENTS);
  const sealing = disk.snapshot(path("layer"));
  setImmediate(() => disk.write(32 * MIB + 512, 512, Buffer.alloc(512, 0xcc)));
  await sealing;
  await disk.close({ flush: false });
  await verifyLayer(path("layer"));
  await using layer = await Layer.open(path("layer"));
  expect(layer.share().header.entries).toBeLessThanOrEqual(1_000_000);
  await using stack = await Stack.open([path("base"), layer]);
  await expectScattered(stack, 32 * MIB + 512);
});

test("a merge of over a million extents fills gaps from below, or is refused", async () => {
  const path = scratch();
  await writeBase(path("base"));
  const disk = await Disk.open({ lowers: [path("base")], upper: path("upper") });
  scatter(disk, 0, EXTENTS / 2);
  await disk.snapshot(path("first"));
  scatter(disk, EXTENTS / 2, EXTENTS);
  await disk.snapshot(path("second"));
  await disk.close({ flush: false });
  const run = [path("first"), path("second")];
  await expect(mergeLayers(run, path("merged"))).rejects.toMatchObject(failure("LIMIT", /layers below/));
  await mergeLayers(run, path("merged"), { below: [path("base")], sync: false, compression: { algorithm: "lz4" } });
  await using stack = await Stack.open([path("base"), path("merged")]);
  await expectScattered(stack);
});
