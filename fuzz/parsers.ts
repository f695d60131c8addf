// Damages sound files at random, and gives them to every parser.
import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { mkdtempDisposable, readdir, readFile, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { crc32c } from "@varve/native";
import * as fc from "fast-check";
import {
  type ByteSource,
  Disk,
  type LayerSource,
  mergeLayers,
  OverlaybdError,
  parseTrace,
  readImageConfig,
  Stack,
  verifyLayer,
} from "../packages/overlaybd/src/index.ts";
import { Random } from "./random.ts";

const VECTORS = join(import.meta.dirname, "../packages/overlaybd/test/fixtures/upstream");
const LAYERS = readdirSync(VECTORS).filter(
  (name) => /\.(lsmt|zfile|zfile\.tar|ustar\.tar)$/.test(name) && !/^(plain|split-data)/.test(name),
);
const READ_BYTES_MAX = 4 * 1024 * 1024;
const EDGES = [
  0,
  1,
  7,
  8,
  9,
  255,
  512,
  4095,
  4096,
  16383,
  65536,
  1_000_001,
  2 ** 31,
  2 ** 32 - 1,
  2 ** 32,
  2 ** 41,
  2 ** 53,
];

const vector = (name: string): Buffer => readFileSync(join(VECTORS, name));

function memorySource(bytes: Buffer): ByteSource {
  const copy = (position: number, length: number, target: Uint8Array, offset: number): void => {
    assert(position >= 0 && position + length <= bytes.length, "a parser read outside its source");
    target.set(bytes.subarray(position, position + length), offset);
  };
  return {
    name: "mutant",
    size: bytes.length,
    tryRead(position, length, target, offset) {
      copy(position, length, target, offset);
      return true;
    },
    read: async (position, length, target, offset) => copy(position, length, target, offset),
    [Symbol.asyncDispose]: async () => {},
  };
}

/** Headers, trailers and indexes are a small part of a file, so most damage is aimed at them. */
function place(random: Random, size: number): number {
  const landmark = random.pick([
    0,
    512,
    1024,
    1536,
    4096,
    size - 512,
    size - 1536,
    size - 4096,
    size - 8192,
    random.below(size + 1),
  ]);
  return Math.min(Math.max(landmark + random.below(160) - 16, 0), Math.max(size - 1, 0));
}

function mutate(original: Buffer, random: Random): Buffer {
  let bytes = Buffer.from(original);
  for (let count = 1 + random.below(3); count > 0 && bytes.length > 0; count--) {
    const at = place(random, bytes.length);
    const edge = Buffer.alloc(8);
    edge.writeBigUInt64LE(random.below(8) === 0 ? 2n ** 64n - 1n : BigInt(random.pick([...EDGES, bytes.length])));
    const kind = random.below(10);
    if (kind < 4) bytes[at] ^= 1 << random.below(8);
    else if (kind < 7) edge.copy(bytes, at - (at % 4), 0, random.pick([4, 8]));
    else if (kind === 7) random.bytes(1 + random.below(32)).copy(bytes, at);
    else if (kind === 8) bytes = bytes.subarray(0, at);
    else bytes = Buffer.concat([bytes.subarray(0, at), bytes.subarray(place(random, bytes.length))]);
  }
  return bytes;
}

/** Makes a damaged ZFile lie: its checksums of the header, trailer and table are right again. */
function forgeChecksums(bytes: Buffer): Buffer {
  for (
    let at = bytes.indexOf("ZFile\0\x01\0");
    at >= 0 && at + 512 <= bytes.length;
    at = bytes.indexOf("ZFile\0\x01\0", at + 1)
  ) {
    const block = bytes.subarray(at, at + 512);
    const table = bytes.indexOf("ZFile") + block.readUInt32LE(40);
    block.writeUInt32LE(crc32c(0, bytes.subarray(table, table + 4 * block.readUInt32LE(48))), 64);
    block.writeUInt32LE(crc32c(0, block.fill(0, 28, 32)), 28);
  }
  return bytes;
}

/** Gives `undefined` for a refusal, which must be coded and name the file. */
async function unlessRefused<T>(name: string, work: () => Promise<T> | T): Promise<T | undefined> {
  try {
    return await work();
  } catch (error) {
    if (!(error instanceof OverlaybdError && error.message.includes(name))) throw error;
    return undefined;
  }
}

async function readStack(source: LayerSource): Promise<{ size: number; start: Buffer }> {
  await using stack = await Stack.open([source]);
  const start = Buffer.alloc(Math.min(stack.size, READ_BYTES_MAX));
  await stack.read(0, start.length, start);
  const sector = Buffer.alloc(512);
  for (const { position, length } of stack.extents()) await stack.read(position + length - 512, 512, sector);
  return { size: stack.size, start };
}

async function damageLayer(random: Random, directory: string): Promise<void> {
  const name = random.pick(LAYERS);
  const forged = random.below(3) === 0;
  const damaged = mutate(vector(name), random);
  const source = (): ByteSource => memorySource(damaged);
  if (forged) forgeChecksums(damaged);
  const read = await unlessRefused("mutant", () => readStack(source()));
  const verified = await unlessRefused("mutant", () => verifyLayer(source()));
  assert(read || !verified, "a layer that cannot be read passed verification");
  if (read && !forged && name.includes("zfile") && !name.includes("nocrc")) {
    const sound = await readStack(join(VECTORS, name));
    assert(read.size === sound.size && read.start.equals(sound.start), "wrong bytes got past the checksums");
  }
  if (!verified || !read) return;
  await mergeLayers([source()], join(directory, "commit"), { compression: false, sync: false, digest: false });
  assert((await readStack(join(directory, "commit"))).start.equals(read.start), "a commit changed the content");
}

async function damagePair(random: Random): Promise<void> {
  const name = random.pick(["pair", "upper"]);
  const files = [vector(`${name}.data`), vector(`${name}.index`)];
  const which = random.below(4) === 0 ? 0 : 1;
  files[which] = mutate(files[which], random);
  await unlessRefused("mutant", () => readStack({ data: memorySource(files[0]), index: memorySource(files[1]) }));
}

async function damageUpper(random: Random, directory: string): Promise<void> {
  const upper = join(directory, "upper");
  const disk = await Disk.open({ upper, size: 2 ** 20 });
  for (let i = 0; i < 12; i++) {
    disk.write(512 * random.below(2000), 4096, random.bytes(4096));
    disk.discard(512 * random.below(2000), 1024);
    if (i === 4 && random.below(2) === 0) await disk.flush();
    if (i === 8 && random.below(2) === 0) await disk.snapshot(join(directory, "layer"));
  }
  await disk.close({ flush: false });
  const path = join(upper, random.pick((await readdir(upper)).sort()));
  await writeFile(path, mutate(await readFile(path), random));
  await unlessRefused(upper, async () => {
    await using cleanup = new AsyncDisposableStack();
    const reopened = await Disk.open({ upper, size: 2 ** 20 });
    cleanup.defer(() => reopened.close({ flush: false }));
    await reopened.read(0, 2 ** 20, Buffer.alloc(2 ** 20));
    reopened.write(0, 2 ** 16, random.bytes(2 ** 16));
  });
}

async function damageTrace(random: Random): Promise<void> {
  const damaged = mutate(vector("stack.trace"), random);
  const forged = random.below(2) === 0 && damaged.length >= 24;
  if (forged) damaged.writeUInt32LE(crc32c(0, damaged, 24), 16);
  const records = await unlessRefused("mutant", () => parseTrace(damaged, "mutant"));
  if (records && !forged) assert.deepEqual(records, parseTrace(vector("stack.trace")));
}

async function damageConfig(random: Random, directory: string): Promise<void> {
  const odd = (value: unknown): unknown =>
    random.below(8) === 0 ? random.pick([null, 0, -1, "", "\0", [], [[]], {}, true, 1e99]) : value;
  const lower = () => odd({ file: odd("a"), dir: odd("."), digest: odd("sha256:00"), size: odd(1) });
  const config = {
    repoBlobUrl: odd("https://registry.example/"),
    lowers: odd([lower(), lower()]),
    upper: odd({ data: odd("d"), index: odd("i") }),
    accelerationLayer: odd(false),
  };
  const text = Buffer.from(JSON.stringify(odd(config)));
  const path = join(directory, "config.v1.json");
  await writeFile(path, random.below(3) === 0 ? mutate(text, random) : text);
  await unlessRefused(path, () => readImageConfig(path));
}

const TARGETS = [
  ...Array.from({ length: 8 }, () => damageLayer),
  damagePair,
  damagePair,
  damageUpper,
  damageTrace,
  damageConfig,
];

export const parserProperty = fc.asyncProperty(fc.noShrink(fc.noBias(fc.nat())), async (seed) => {
  const random = new Random(seed);
  await using directory = await mkdtempDisposable(join(tmpdir(), "varve-fuzz-"));
  await random.pick(TARGETS)(random, directory.path);
});
