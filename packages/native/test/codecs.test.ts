import { randomBytes } from "node:crypto";
import { zstdCompressSync, zstdDecompressSync } from "node:zlib";
import { expect, test } from "vitest";
import { BlockCodec, crc32c } from "../src/index.ts";

const BLOCK = 4096;
const SETTINGS = { blockSize: BLOCK, level: 3, threads: 3 };
const plain = Buffer.concat([randomBytes(BLOCK), Buffer.alloc(BLOCK + 100, "varve ")]);

test.each(["zstd", "lz4"] as const)("%s blocks come back, each after its checksum is checked", async (algorithm) => {
  const codec = new BlockCodec(algorithm, 7);
  const stored = Buffer.alloc(3 * BlockCodec.storedSizeMax(BLOCK));
  const lengths = new Uint32Array(3);
  expect(await codec.compress(plain, stored, lengths, SETTINGS)).toBe(lengths[0] + lengths[1] + lengths[2]);
  expect(stored.readUInt32LE(lengths[0] - 4)).toBe(crc32c(7, stored, 0, lengths[0] - 4));
  const output = Buffer.alloc(plain.length);
  let at = 0;
  for (const [block, length] of lengths.entries()) {
    expect(codec.decompress(stored, at, length, output, block * BLOCK, block < 2 ? BLOCK : 100)).toBe("ok");
    at += length;
  }
  expect(output).toEqual(plain);
  for (const size of [BLOCK - 1, BLOCK + 1])
    expect(codec.decompress(stored, 0, lengths[0], output, 0, size)).toBe("bad data");
  stored[10] ^= 1;
  expect(codec.decompress(stored, 0, lengths[0], output, 0, BLOCK)).toBe("bad checksum");
});

test("zstd blocks are ordinary frames", async () => {
  const codec = new BlockCodec("zstd");
  const stored = Buffer.alloc(BlockCodec.storedSizeMax(plain.length));
  const length = await codec.compress(plain, stored, new Uint32Array(1), { ...SETTINGS, blockSize: plain.length });
  expect(zstdDecompressSync(stored.subarray(0, length))).toEqual(plain);
  const frame = zstdCompressSync(plain);
  expect(codec.decompress(frame, 0, frame.length, stored, 0, plain.length)).toBe("ok");
  expect(stored.subarray(0, plain.length)).toEqual(plain);
});

test("arrays too small for the result are refused", async () => {
  const codec = new BlockCodec("lz4");
  await expect(codec.compress(plain, Buffer.alloc(BLOCK), new Uint32Array(3), SETTINGS)).rejects.toThrow(RangeError);
  await expect(codec.compress(plain, Buffer.alloc(9 * BLOCK), new Uint32Array(2), SETTINGS)).rejects.toThrow(
    RangeError,
  );
});
