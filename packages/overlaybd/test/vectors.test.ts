import { createHash } from "node:crypto";
import { closeSync, ftruncateSync, openSync, readFileSync, writeSync } from "node:fs";
import { describe, expect, test } from "vitest";
import { decoded, readEncodings } from "../src/blob.ts";
import { Disk, Layer, type LayerInput, mergeLayers, openFile, parseTrace, Stack, verifyLayer } from "../src/index.ts";
import { tarFooter, tarHeader } from "../src/tar.ts";
import { contents, MIB, scratch, sha256, vector } from "./support.ts";

interface Vector {
  name: string;
  kind: "image" | "zfile";
  files: string[];
  lowers: string[];
  upper?: { data: string; index?: string };
  virtualSize: number;
  sha256: string;
  uuid?: string;
  parentUuid?: string;
  userTag?: string;
  dataExtents?: [number, number][];
}

const manifest: { vectors: Vector[]; traces: { deviceReads: [number, number][]; records: number }[] } = JSON.parse(
  readFileSync(vector("manifest.json"), "utf8"),
);
const ofKind = (kind: string): [string, Vector][] =>
  manifest.vectors.filter((v) => v.kind === kind).map((v) => [v.name, v]);

function inputsOf({ lowers, upper }: Vector): LayerInput[] {
  const top = upper && (upper.index ? { data: vector(upper.data), index: vector(upper.index) } : vector(upper.data));
  return [...lowers.map(vector), ...(top ? [top] : [])];
}

async function streamedHash(stack: Stack): Promise<string> {
  const hash = createHash("sha256");
  const buffer = Buffer.alloc(4 * MIB);
  for (let position = 0; position < stack.size; position += buffer.length) {
    const length = Math.min(buffer.length, stack.size - position);
    await stack.read(position, length, buffer);
    hash.update(buffer.subarray(0, length));
  }
  return hash.digest("hex");
}

describe("what upstream wrote", () => {
  test.each(ofKind("image"))("%s", async (_, expected) => {
    await using stack = await Stack.open(inputsOf(expected));
    expect(stack.size).toBe(expected.virtualSize);
    expect(await streamedHash(stack)).toBe(expected.sha256);
    for (const layer of stack.layers) await verifyLayer(layer);
    for (const field of ["uuid", "parentUuid", "userTag"] as const) {
      if (expected[field]) expect(stack.layers.at(-1)?.[field]).toBe(expected[field]);
    }
  });

  test.each(ofKind("zfile"))("%s", async (_, expected) => {
    await using blob = await openFile(vector(expected.files[0]));
    const stream = decoded(blob, await readEncodings(blob));
    const whole = await contents(stream);
    expect(sha256(whole)).toBe(expected.sha256);
    for (const [position, length] of [
      [1, 4096],
      [4095, 2],
      [65000, 70000],
      [whole.length - 1, 1],
    ]) {
      const part = Buffer.alloc(length);
      expect(stream.tryRead(position, length, part, 0)).toBe(true);
      expect(part.equals(whole.subarray(position, position + length))).toBe(true);
    }
  });

  test("a sparse layer is silent where its file has holes", async () => {
    const path = scratch()("sparse.data");
    const original = readFileSync(vector("sparse.data"));
    const allocated = manifest.vectors.find((v) => v.name === "sparse-rw")?.dataExtents ?? [];
    const fd = openSync(path, "w");
    ftruncateSync(fd, original.length);
    for (const [position, length] of [[0, 4096], ...allocated]) writeSync(fd, original, position, length, position);
    closeSync(fd);
    await using sparse = await Layer.open(path);
    await using committed = await Layer.open(vector("sparse.committed.lsmt"));
    expect(sparse.kind).toBe("sparse");
    expect([...(await sparse.extents())]).toEqual([...(await committed.extents())]);
  });

  test("its trace covers what ours records for the same reads", async () => {
    const [{ deviceReads, records }] = manifest.traces;
    const theirs = parseTrace(readFileSync(vector("stack.trace")));
    expect(theirs).toHaveLength(records);
    await using disk = await Disk.open({ lowers: [0, 1, 2].map((i) => vector(`stack.${i}.lsmt`)) });
    disk.startTrace();
    for (const [position, length] of deviceReads) await contents(disk, position, length);
    const sectors = (trace: typeof theirs): string[] =>
      trace.flatMap(({ layer, offset, length }) =>
        Array.from({ length: length / 512 }, (_, i) => `${layer}:${offset + 512 * i}`),
      );
    const ours = sectors(parseTrace(disk.finishTrace()));
    expect(ours.length).toBeGreaterThan(0);
    expect(sectors(theirs).slice(-ours.length)).toEqual(ours);
  });
});

describe("what we write", () => {
  test("a commit has the very bytes of upstream's", async () => {
    const path = scratch()("commit");
    await mergeLayers([vector("split-data.zfile")], path, { compression: false });
    await using blob = await openFile(vector("split-data.zfile"));
    expect(sha256(readFileSync(path))).toBe(sha256(await contents(decoded(blob, await readEncodings(blob)))));
  });

  test("a tar wrapper has the very bytes of upstream's", async () => {
    const wrapped = readFileSync(vector("single.zfile.tar"));
    await using blob = await openFile(vector("single.zfile.tar"));
    const length = (await readEncodings(blob)).tar?.length ?? 0;
    expect(tarHeader(length)).toEqual(wrapped.subarray(0, 1536));
    expect(tarFooter(length)).toEqual(wrapped.subarray(1536 + length));
  });
});
