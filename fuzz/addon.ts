// Calls the addon's own exports with hostile arguments and damaged blocks. It finds most under AddressSanitizer.
import assert from "node:assert/strict";
import { closeSync, ftruncateSync, openSync } from "node:fs";
import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { BlockCodec, readAt, readCached, writeFully } from "@varve/native";
import * as fc from "fast-check";
import { addon } from "../packages/native/src/addon.ts";
import { Random } from "./random.ts";

const functions = addon as Record<string, (...values: unknown[]) => unknown>;
// One ring serves every case, because only the garbage collector closes one.
const reader = functions.readerOpen(16);
const READ_TARGET = new Uint8Array(64);
const NUMBERS = [
  0,
  0,
  1,
  1,
  2,
  3,
  7,
  64,
  4096,
  -1,
  0.5,
  2 ** 31,
  2 ** 32,
  2 ** 53,
  2 ** 64,
  Number.NaN,
  Number.POSITIVE_INFINITY,
];
const STRANGERS = [
  undefined,
  null,
  "1",
  true,
  1n,
  {},
  [],
  new ArrayBuffer(8),
  new DataView(new ArrayBuffer(8)),
  Symbol(),
  () => {},
];

/**
 * The arguments of each function: a number, an array, a range of one, or something that must stay ours. Calls that reach
 * beyond this process, such as those that signal or mount, are left out.
 */
const SIGNATURES: Record<string, string> = {
  alignmentGap: "array number",
  alignmentPreferHugePages: "array",
  codecCompressBlocks: "small number small small number array array array",
  codecDecompressBlock: "small number range range",
  crc32cUpdate: "number range",
  crc32cUpdatePortable: "number range",
  fileSeek: "descriptor number number",
  readerDescriptor: "reader",
  readerReap: "reader array",
  transferBind: "array stranger",
  watchKeepAlive: "watch boolean",
  windowWrite: "window number array",
  zerosOnly: "range",
  zerosRun: "range number number",
};

/** Each is an allocation of its own, so that the sanitizer sees one byte too many. */
function array(random: Random): Uint8Array | Uint32Array | Float64Array {
  const memory = new ArrayBuffer(8 * random.pick([0, 1, 5, 9, 64, 600, random.below(2000)]));
  if (random.below(3) > 0) new Uint8Array(memory).set(random.bytes(memory.byteLength));
  const view = new (random.pick([Uint8Array, Uint8Array, Uint32Array, Float64Array]))(memory);
  if (random.below(20) === 0) memory.transfer();
  return view;
}

function range(random: Random): [Uint8Array, number, number] {
  const bytes = array(random);
  const offset = random.below(bytes.byteLength + 2);
  const length = random.pick([bytes.byteLength - offset, bytes.byteLength - offset + 1, random.pick(NUMBERS)]);
  return [bytes as Uint8Array, random.below(10) === 0 ? random.pick(NUMBERS) : offset, length];
}

async function refusingOnly(work: () => unknown): Promise<void> {
  try {
    await work();
  } catch (error) {
    if (!(error instanceof Error && "code" in error)) throw error;
  }
}

async function callAtRandom(random: Random, fd: number, handles: Record<string, unknown>): Promise<void> {
  const name = random.pick(Object.keys(SIGNATURES));
  const values = SIGNATURES[name].split(" ").flatMap((kind): unknown[] => {
    if (kind === "descriptor") return [fd];
    if (kind === "stranger" || random.below(30) === 0) return [random.pick(STRANGERS)];
    if (kind === "range") return range(random);
    if (kind in handles) return [random.below(10) === 0 ? random.pick(Object.values(handles)) : handles[kind]];
    if (kind === "array") return [array(random)];
    if (kind === "boolean") return [random.below(2) === 0];
    return [kind === "small" ? 1 + random.below(2) : random.pick(NUMBERS)];
  });
  await refusingOnly(() => functions[name](...values));
  const [bytes, offset, length] = range(random);
  const position = random.pick([0, 100, 8000, -1, Number.NaN, 2 ** 64]);
  await refusingOnly(() => random.pick([readCached, writeFully, readAt])(fd, position, length, bytes, offset));
}

async function damageBlocks(random: Random): Promise<void> {
  const checksummed = random.below(2) === 0;
  const codec = new BlockCodec(random.pick(["zstd", "lz4"] as const), checksummed ? random.below(2 ** 32) : undefined);
  const size = random.pick([1, 100, 4096, 65536, 1 + random.below(9000)]);
  const plain = Buffer.alloc(size, random.bytes(1 + random.below(size)));
  const stored = new Uint8Array(BlockCodec.storedSizeMax(size));
  const length = await codec.compress(plain, stored, new Uint32Array(1), {
    blockSize: size,
    level: 1 + random.below(5),
    threads: 2,
  });
  const output = new Uint8Array(size);
  assert.equal(codec.decompress(stored, 0, length, output, 0, size), "ok");
  assert(plain.equals(output));
  for (let round = 0; round < 20; round++) {
    const damaged = stored.slice(0, random.pick([length, length, 1 + random.below(length)]));
    damaged[random.below(damaged.length)] ^= 1 + random.below(255);
    const target = new Uint8Array(random.pick([size, size, random.below(size + 1)]));
    const result = codec.decompress(damaged, 0, damaged.length, target, 0, target.length);
    if (checksummed) assert.equal(result, "bad checksum");
  }
}

export const addonProperty = fc.asyncProperty(fc.noShrink(fc.noBias(fc.nat())), async (seed) => {
  const random = new Random(seed);
  await using directory = await mkdtempDisposable(join(tmpdir(), "varve-fuzz-"));
  using cleanup = new DisposableStack();
  const fd = cleanup.adopt(openSync(join(directory.path, "file"), "w+"), closeSync);
  // The mapping's second page lies past the end of the file, and faults.
  ftruncateSync(fd, 4096);
  const window = cleanup.adopt(functions.windowOpen(fd, 8192), functions.windowClose);
  // Where io_uring is refused these are error numbers, which the calls must refuse too.
  const watch =
    typeof reader === "number"
      ? reader
      : cleanup.adopt(
          functions.watchStart(functions.readerDescriptor(reader), () => {}),
          functions.watchStop,
        );
  for (let call = 0; call < 50; call++) {
    // This gives `readerReap` results to copy. The ring refuses more than it holds.
    await refusingOnly(() => {
      functions.readerQueue(reader, call, fd, 0, READ_TARGET, 0, READ_TARGET.length);
      functions.readerSubmit(reader);
    });
    await callAtRandom(random, fd, { window, reader, watch });
  }
  await damageBlocks(random);
});
