import type { IncomingMessage } from "node:http";
import { Readable } from "node:stream";
import { gzipSync } from "node:zlib";
import type { DescMethod } from "@bufbuild/protobuf";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { Codec, envelopeOf } from "../../src/envd/connect.ts";
import { Process } from "../../src/envd/gen/process_pb.ts";

function read(bytes: Buffer, cuts: readonly number[]): Promise<unknown[]> {
  const ends = [0, ...cuts.map((cut) => cut % (bytes.length + 1)).sort((a, b) => a - b), bytes.length];
  const chunks = ends.slice(1).map((end, index) => bytes.subarray(ends[index], end));
  const request = Object.assign(Readable.from(chunks), { headers: { "content-type": "application/connect+json" } });
  return Array.fromAsync(new Codec(request as IncomingMessage, Process.method.streamInput).readEach());
}

const frameOf = (tag: string): Buffer => envelopeOf(Buffer.from(JSON.stringify({ start: { process: { tag } } })));
const cuts = fc.array(fc.nat(), { maxLength: 30 });

test("frames are read alike however they are cut up, and a last one that is short is refused", async () => {
  const property = fc.asyncProperty(fc.array(fc.string(), { minLength: 1 }), cuts, async (tags, places) => {
    const bytes = Buffer.concat(tags.map(frameOf));
    const expected = tags.map((value) => ({ event: { value: { process: { selector: { value } } } } }));
    expect(await read(bytes, places)).toMatchObject(expected);
    await expect(read(bytes.subarray(0, -1), places)).rejects.toThrow("middle of a frame");
  });
  await fc.assert(property, { seed: 1 });
});

test("a frame that is too large is refused by its first bytes", async () => {
  await expect(read(Buffer.from([0, 255, 0, 0, 0]), [])).rejects.toThrow("may have 65 MiB");
});

function readGzip(method: DescMethod, format: string, body: Buffer): Promise<unknown> {
  const headers = { "content-type": `application/${format}`, "content-encoding": "GZIP" };
  return new Codec(Object.assign(Readable.from([body]), { headers }) as IncomingMessage, method).readOne();
}

test("an empty message is not decompressed", async () => {
  expect(await readGzip(Process.method.list, "proto", Buffer.alloc(0))).toMatchObject({
    $typeName: "process.Empty",
  });
});

test("only a command's input may be large", async () => {
  const { list, sendInput } = Process.method;
  const input = gzipSync(JSON.stringify({ input: { stdin: "A".repeat(12 << 20) } }));
  expect(await readGzip(sendInput, "json", input)).toHaveProperty("input.input.value.length", 9 << 20);
  await expect(readGzip(list, "json", input)).rejects.toThrow("List may have 8 MiB");
  const objects = gzipSync(`{"unknown":[${"{},".repeat(3 << 20)}{}]}`);
  await expect(readGzip(sendInput, "json", objects)).rejects.toThrow("large only in its input");
});
