import { execFileSync } from "node:child_process";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { expect, test } from "vitest";
import {
  LayerWriter,
  type LayerWriterOptions,
  mergeLayers,
  type OutputOptions,
  Stack,
  verifyLayer,
} from "../src/index.ts";
import { contents, failure, KIB, MIB, noise, scratch, sha256, vector } from "./support.ts";

const SIZE = 24 * MIB;
const DATA = Buffer.concat([noise(MIB), Buffer.alloc(MIB), Buffer.alloc(9 * MIB, "text that shrinks ")]);

async function write(path: string, options: OutputOptions, pieceBytes = DATA.length) {
  await using writer = await LayerWriter.create(path, { size: SIZE, ...options });
  for (let at = 0; at < DATA.length; at += pieceBytes) await writer.write(MIB + at, DATA.subarray(at, at + pieceBytes));
  await writer.writeZeroes(13 * MIB, 10 * MIB);
  return await writer.finish();
}

test.each<OutputOptions>([
  {},
  { compression: false },
  { compression: false, tar: true },
  { compression: { algorithm: "lz4", blockSize: 32 * KIB }, tar: true },
  { compression: { level: 1, blockSize: 8 * KIB } },
])("a layer written with %j reads back, and has the digest given", async (options) => {
  const path = scratch()("layer");
  const written = await write(path, options);
  const file = readFileSync(path);
  expect(written).toEqual({ size: file.length, digest: `sha256:${sha256(file)}` });
  expect(await verifyLayer(path)).toEqual({ digest: written.digest, checksums: options.compression !== false });
  await using stack = await Stack.open([path]);
  expect(sha256(await contents(stack, MIB, DATA.length))).toBe(sha256(DATA));
  expect([...stack.extents()].map(({ position, length, zeroed }) => [position / MIB, length / MIB, zeroed])).toEqual([
    [1, 1, false],
    [2, 1, true],
    [3, 9, false],
    [13, 10, true],
  ]);
  if (options.tar) expect(execFileSync("tar", ["-tf", path], { encoding: "utf8" })).toBe("overlaybd.commit\n");
});

test("the bytes depend on neither the threads nor the size of the writes", async () => {
  const path = scratch();
  const one = await write(path("one"), { compression: { threads: 1 } });
  expect(await write(path("many"), { compression: { threads: 5 } }, 12 * KIB)).toEqual(one);
  expect(await mergeLayers([path("one")], path("commit"))).toEqual(one);
});

test("writeMany takes scattered pages from one buffer", async () => {
  const path = scratch()("layer");
  const pages = Buffer.concat([noise(4096, 1), Buffer.alloc(4096), noise(8192, 2)]);
  await using writer = await LayerWriter.create(path, { size: MIB, compression: false, digest: false, sync: false });
  await writer.writeMany(Float64Array.of(0, 4096, 8192, 8192, MIB - 4096, 4096), pages);
  expect(await writer.finish()).toEqual({ size: 6 * 4096, digest: "" });
  await using stack = await Stack.open([path]);
  const parts = [await contents(stack, 0, 4096), await contents(stack, 8192, 8192), await contents(stack, MIB - 4096)];
  expect(Buffer.concat(parts)).toEqual(pages);
});

test("a wrong call is refused and changes nothing", async () => {
  const path = scratch()("layer");
  await using writer = await LayerWriter.create(path, { size: MIB });
  const writing = writer.write(4096, noise(512));
  await expect(writer.finish()).rejects.toMatchObject(failure("INVALID_ARGUMENT", /Await/));
  await writing;
  await expect(writer.write(0, noise(512))).rejects.toMatchObject(failure("INVALID_ARGUMENT", /in order/));
  await expect(writer.write(8192, noise(100))).rejects.toMatchObject(failure("INVALID_ARGUMENT", /sectors/));
  await expect(writer.writeMany([8192, 1024], noise(512))).rejects.toMatchObject(failure("INVALID_ARGUMENT", /add up/));
  await expect(writer.writeZeroes(MIB, 512)).rejects.toMatchObject(failure("OUT_OF_RANGE"));
  await writer.finish();
  await expect(writer.finish()).rejects.toMatchObject(failure("CLOSED"));
  await using stack = await Stack.open([path]);
  expect([...stack.extents()]).toEqual([{ position: 4096, length: 512, zeroed: false }]);
});

test.each<[Partial<LayerWriterOptions>, RegExp]>([
  [{ size: 1000 }, /multiple of 512/],
  [{ size: 2 ** 42 }, /2 TiB/],
  [{ uuid: "abc" }, /not a UUID/],
  [{ userTag: "é".repeat(129) }, /256 bytes/],
  [{ compression: { blockSize: 64 * KIB } }, /32 KiB/],
  [{ compression: { level: 0 } }, /level/],
])("%j is refused before a file is made", async (options, message) => {
  const path = scratch();
  await expect(LayerWriter.create(path("layer"), { size: MIB, ...options })).rejects.toThrow(message);
  expect(readdirSync(path())).toEqual([]);
});

test("a layer of too many ranges is refused", async () => {
  await using writer = await LayerWriter.create(scratch()("layer"), { size: 2 ** 30 });
  const fill = async (): Promise<void> => {
    for (let i = 0; i < 1_000_000; i++) await writer.writeZeroes(i * 1024, 512);
  };
  await expect(fill()).rejects.toMatchObject(failure("LIMIT", /second layer/));
});

test("an aborted merge gives the reason, and leaves the old file and nothing else", async () => {
  const path = scratch();
  writeFileSync(path("out"), "old");
  const [controller, reason] = [new AbortController(), new Error("enough")];
  const options = { signal: controller.signal, onProgress: () => controller.abort(reason) };
  await expect(mergeLayers([vector("split-data.zfile")], path("out"), options)).rejects.toBe(reason);
  expect([readdirSync(path()), readFileSync(path("out"), "utf8")]).toEqual([["out"], "old"]);
});

test("a merged run keeps its zeros, its gaps and its place in the chain", async () => {
  const path = scratch()("merged");
  const [bottom, ...run] = [0, 1, 2].map((i) => vector(`stack.${i}.lsmt`));
  await mergeLayers(run, path);
  await using before = await Stack.open([bottom, ...run]);
  await using after = await Stack.open([bottom, path]);
  expect(sha256(await contents(after))).toBe(sha256(await contents(before)));
  expect(after.layers[1]).toMatchObject({ uuid: before.layers[2].uuid, parentUuid: before.layers[1].parentUuid });
});
